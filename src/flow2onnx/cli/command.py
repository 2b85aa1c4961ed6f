"""Running a command: from the words that were typed to the summary and the exit code."""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from flow2onnx.cli import terminal
from flow2onnx.cli.flags import Parser
from flow2onnx.cli.summary import note_lines, summary_lines, verdict_lines
from flow2onnx.pipeline import outcome
from flow2onnx.pipeline.outcome import Exit
from flow2onnx.pipeline.report_data import report_as_data
from flow2onnx.readers.frameworks import skip_optional_packages

if TYPE_CHECKING:
    from flow2onnx.options import Progress
    from flow2onnx.pipeline.report import Report


class Command(NamedTuple):
    """One command: its flags, its work, and how its result is shown."""

    parser: Callable[[], Parser]
    action: Callable[[Namespace, Progress], Any]  # does the work, and returns a `Report` unless `show` is set
    # Shows a result of another kind, and returns the exit code if that may be other than 0.
    show: Callable[[Any, Namespace], int | None] | None = None

    def main(self, words: Sequence[str] | None = None) -> NoReturn:
        """Run the command as the whole process, and exit. `words` default to the process's arguments."""
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would write over our own
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting its threads slows NumPy's import
        terminal.prepare_streams()
        _unwind_on_signals()
        skip_optional_packages()
        gc.set_threshold(200_000, 20, 20)  # nearly all that a run makes lives to its end, so seldom collect
        code = self.run(sys.argv[1:] if words is None else words)
        gc.freeze()  # so that the interpreter does not search the graphs for garbage as it exits
        sys.exit(code)

    def run(self, words: Sequence[str]) -> int:
        """Run the command, show its result or its error, and return the exit code."""
        start = time.perf_counter()
        args = Namespace(verbose=None, report=None)  # what `_fail` needs if even the flags are wrong
        try:
            args = self.parser().parse(words)
            if args.report and not self.show:
                outcome.check_report_path(args.report)
            with terminal.progress() as progress:
                result = self.action(args, progress)
            if self.show:
                return self.show(result, args) or Exit.DONE
            return _finish(result, args, time.perf_counter() - start)
        except (Exception, KeyboardInterrupt) as error:
            return _fail(error, args, time.perf_counter() - start)


def _unwind_on_signals() -> None:
    """Make a request to terminate raise an exception, so that the run cleans up as it ends.

    That removes unfinished output files and stops child processes. A signal that the parent has set to be
    ignored, as `nohup` does, stays so. Windows has no SIGHUP.
    """

    def unwind(number: int, _: object) -> NoReturn:
        raise outcome.Signalled(number)

    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, unwind)


def _finish(report: Report, args: Namespace, seconds: float) -> int:
    """Write the report if it is asked for, show the summary, and return the exit code of the verdict."""
    code = outcome.exit_code(report, is_required=args.require_verified)
    if args.report:
        written = report.result.files if report.result else ()
        outcome.write_report(args.report, report_as_data(code, seconds, report), written)
    verbose = bool(args.verbose)
    # A report on standard output is read by a program, so nothing else may stand there.
    stream = sys.stderr if args.report == outcome.STANDARD_OUTPUT else sys.stdout
    for part in report.signatures.values() or [report]:
        terminal.show(summary_lines(part, seconds, verbose=verbose), stream)
        terminal.show(verdict_lines(part, verbose=verbose), stream if code == Exit.DONE else sys.stderr)
    if report.signatures:
        terminal.show(note_lines(report), stream)
    if code == Exit.NOT_VERIFIED:
        terminal.show_error("--require-verified was given")
    return code


def _fail(error: BaseException, args: Namespace, seconds: float) -> int:
    """Show an error as one message, record it in the report if one is asked for, and return the exit code."""
    code, message = outcome.code_and_message(error)
    if args.verbose:
        import traceback

        lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
        terminal.show((terminal.Line(f"  {line}") for line in lines), sys.stderr)
    elif code == Exit.FAULT:
        message += "\n--verbose shows where it happened"
    terminal.show_error(message)
    if args.report:
        outcome.write_failure_report(args.report, error, seconds)
    return code
