"""The errors that flow2onnx raises on purpose, and how to print text that came from a model.

Each message names the cause and the way out. The class tells a calling program whether the options, the
model or the converter is at fault.
"""

from typing import Any


class Flow2OnnxError(Exception):
    """The base of all our errors. The command line prints one as a message, with no traceback."""


class UsageError(Flow2OnnxError):
    """An option is wrong, or needs a package that is not installed."""


class ModelError(Flow2OnnxError):
    """The source model is missing, damaged, inconsistent or past a limit."""


class WeightsOnlyError(ModelError):
    """The source holds weights but no model. The further lines of the message are code that converts it."""

    def __init__(self, what: str, code: str) -> None:
        super().__init__(f"{printable(what)}. Load them into the model, and export that:\n{code}")


class ShapeError(ModelError):
    """Shapes cannot fit together, as in a reshape to another number of elements."""


class UnsupportedError(Flow2OnnxError):
    """The model is sound, but the result that was asked for cannot express it."""


class OpsetError(UnsupportedError):
    """An op or a feature, which `what` names, needs a higher opset than the one in force.

    `needed` is that opset, so that a conversion which was given no opset can try again with it.
    """

    def __init__(self, what: str, needed: int) -> None:
        super().__init__(f"{what} needs opset {needed}: pass --opset {needed} or higher")
        self.what = what
        self.needed = needed


class InternalError(Flow2OnnxError):
    """The converter itself is at fault, as when a handler or a pass fails. The message names the part."""


class WriteError(Flow2OnnxError):
    """A file cannot be written, as on a full disk. An earlier file of that name is as it was."""


class VerificationError(Flow2OnnxError):
    """The result differs from its source, or had to be verified and was not. `verdict` has the details."""

    def __init__(self, message: str, verdict: object = None) -> None:
        super().__init__(message)
        self.verdict: Any = verdict
        self.report: Any = None  # what `flow2onnx.export` would have returned


def printable(text: str) -> str:
    """Return `text` on one line, with escape codes and other invisible characters spelled out.

    Names come from the model, and must not be able to move the cursor or forge a line of our output.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
