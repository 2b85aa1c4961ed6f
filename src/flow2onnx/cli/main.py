"""The `flow2onnx` command: a conversion, unless its first word is `inspect`."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from flow2onnx.cli import convert, flags
from flow2onnx.errors import UsageError


def main() -> NoReturn:
    if not asks_to_inspect(sys.argv[1:]):
        convert.COMMAND.main()
    from flow2onnx.cli import inspect

    del sys.argv[1]
    inspect.COMMAND.main()


def asks_to_inspect(words: Sequence[str]) -> bool:
    """The word is the model's path if there is such a model, and the other words name none."""
    if not words or words[0] != "inspect":
        return False
    if not any(map(os.path.exists, ("inspect", "inspect.meta"))):  # a checkpoint goes by its files' prefix
        return True
    try:
        flags.source_of(convert.make_parser().parse(words))
    except UsageError:
        return True
    return False
