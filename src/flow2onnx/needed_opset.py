"""Raising the opset where the user gave none, and the model needs a later one."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from flow2onnx.errors import Flow2OnnxError, OpsetError
from flow2onnx.options import OPSETS, Options

_Result = TypeVar("_Result")


def at_needed_opset(options: Options, attempt: Callable[[Options], _Result]) -> _Result:
    """An op may hide others that need a still later opset, so this can take several attempts."""
    while True:
        try:
            return attempt(options)
        except Flow2OnnxError as error:
            raised = with_raised_opset(options, error)
            if raised is None:
                raise
        options = raised


def with_raised_opset(options: Options, error: Flow2OnnxError) -> Options | None:
    """None if no later opset would help with `error`, or if the user chose the opset."""
    causes = [(each.error, f"{each.op}: ") for each in getattr(error, "obstacles", ())] or [(error, "")]
    needs = [(cause.needed, op + cause.what) for cause, op in causes if isinstance(cause, OpsetError)]
    opset, what = max(needs, default=(0, ""))
    if options.is_opset_given or opset <= options.opset or opset not in OPSETS:
        return None
    return replace(options, opset=opset, opset_raised_for=what.removesuffix(": it"))
