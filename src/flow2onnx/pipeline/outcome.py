"""How a run ends, for the command line and `flow2onnx.export` alike: its exit code and its report file."""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

from flow2onnx.errors import Flow2OnnxError, InternalError, UsageError, WeightsOnlyError, printable
from flow2onnx.pipeline.report_data import REPORT_START, failure_as_data

if TYPE_CHECKING:
    from flow2onnx.pipeline.report import Report

STANDARD_OUTPUT = Path("-")  # as the path of a report


class Exit(IntEnum):
    """The exit codes. A run that a signal ends has 128 plus the signal's number."""

    DONE = 0
    REFUSED = 1
    USAGE = 2
    MISMATCH = 3
    NOT_VERIFIED = 4  # only under --require-verified
    FAULT = 5  # in flow2onnx or in a plug-in


class Signalled(KeyboardInterrupt):
    """A signal that unwinds the run as Ctrl-C does. Its argument is the signal's number."""


def exit_code(report: Report, *, is_required: bool) -> Exit:
    """Return the exit code of a run that ended without an error. `is_required` is `--require-verified`."""
    status = report.verdict.status if report.verdict else None
    if status == "mismatch":
        return Exit.MISMATCH
    return Exit.NOT_VERIFIED if is_required and status != "verified" else Exit.DONE


def code_and_message(error: BaseException) -> tuple[int, str]:
    """Return the exit code and the message for an error. The message is safe to print."""
    code, message = _classify(error)
    # Only these errors have several lines, so any other line break is text from the model.
    has_lines = getattr(error, "obstacles", ()) or isinstance(error, WeightsOnlyError)
    return code, message if has_lines else printable(message)


def _classify(error: BaseException) -> tuple[int, str]:
    """Return the exit code and the message for an error. One that we did not raise on purpose is a fault."""
    if isinstance(error, KeyboardInterrupt):
        number = error.args[0] if isinstance(error, Signalled) else signal.SIGINT
        return 128 + number, "interrupted"
    if isinstance(error, UsageError):
        return Exit.USAGE, str(error)
    if isinstance(error, InternalError):
        return Exit.FAULT, str(error)
    if isinstance(error, Flow2OnnxError | OSError):
        return Exit.REFUSED, str(error)
    if isinstance(error, MemoryError):
        return Exit.REFUSED, "out of memory: the model is damaged, or too large for this machine"
    return Exit.FAULT, f"a fault in flow2onnx: {type(error).__name__}: {error}"


def check_report_path(path: Path) -> None:
    """Refuse a report that cannot be written, before the work whose outcome it would lose."""
    from flow2onnx.writer.atomic_files import check_writable

    if path != STANDARD_OUTPUT:
        check_writable(path)


def write_report(path: Path, data: Mapping[str, object], protected: Sequence[Path] = ()) -> None:
    """Write a report as JSON, to a file that is none of `protected`, or to standard output."""
    from flow2onnx.writer.atomic_files import write_file

    text = json.dumps(data, indent=2) + "\n"
    if path == STANDARD_OUTPUT:
        with suppress(BrokenPipeError):  # nobody reads it any more, which is no fault
            print(text, end="", file=sys.stdout, flush=True)
    else:
        write_file(path, text.encode(), protected)


def may_hold_report(path: Path) -> bool:
    """Tell whether nothing would be lost at `path`: there is no file, an empty one, or an earlier report."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(len(REPORT_START)) in (b"", REPORT_START)


def write_failure_report(path: Path, error: BaseException, seconds: float) -> None:
    """Write the report of a failed run, but only over an earlier report or an empty file.

    The run may have failed before it knew the model's files, so `path` could be one of them. A report that
    cannot be written is left out in silence, as a second error would bury the first.
    """
    with suppress(Flow2OnnxError, OSError):
        if path != STANDARD_OUTPUT and not may_hold_report(path):
            return
        code, message = code_and_message(error)
        write_report(path, failure_as_data(code, seconds, message, getattr(error, "obstacles", ())))
