"""All that reaches the terminal passes through here, so that text from a model stays text."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TextIO

from flow2onnx.errors import printable
from flow2onnx.options import Progress, no_progress


class Line(NamedTuple):
    head: str  # in `style`, at a terminal
    rest: str = ""
    style: str = "dim"


def show(lines: Iterable[Line], stream: TextIO) -> None:
    safe = [Line(printable(head), printable(rest), style) for head, rest, style in lines]
    if stream.isatty():
        from rich.console import Console
        from rich.text import Text

        console = Console(file=stream, soft_wrap=True)
        for head, rest, style in safe:
            console.print(Text.assemble((head, style), rest))
    else:
        stream.writelines(f"{head}{rest}\n" for head, rest, _ in safe)
    stream.flush()


def drop_output() -> None:
    """After a broken pipe, as under `| head`: the work is done, and the flush at exit must not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_error(message: str) -> None:
    """Further lines are indented, so that none can pass for a line of ours."""
    first, *others = message.split("\n")
    lines = [Line("", f"  {line.removeprefix('  ')}") for line in others]
    show([Line("error: ", first, "bold red"), *lines], sys.stderr)


@contextmanager
def progress() -> Iterator[Progress]:
    """Gives a function to tell each stage to. A terminal shows the stage and the time, until the end."""
    if not sys.stdout.isatty():
        yield no_progress
        return
    from flow2onnx.cli.progress_bar import progress_bar

    with progress_bar() as show_stage:
        yield show_stage
