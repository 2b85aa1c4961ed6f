"""All that reaches the terminal passes through here, so that text from a model stays text."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TextIO

from flow2onnx.errors import printable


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


def show_error(message: str) -> None:
    """Further lines are indented, so that none can pass for a line of ours."""
    first, *others = message.split("\n")
    lines = [Line("", f"  {line.removeprefix('  ')}") for line in others]
    show([Line("error: ", first, "bold red"), *lines], sys.stderr)


@contextmanager
def progress() -> Iterator[Callable[[str], object]]:
    """Gives a function to tell each stage to. A terminal shows the stage and the time, until the end."""
    if not sys.stdout.isatty():
        yield str
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, transient=True, redirect_stdout=False, redirect_stderr=False) as display:
        task = display.add_task("reading", total=None)
        yield lambda stage: display.update(task, description=stage, refresh=True)
