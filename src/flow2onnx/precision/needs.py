"""A table of how the values of `--precision` differ in their checks, their samples and their weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.options import AUTO
from flow2onnx.precision.int4 import block_forms_of
from flow2onnx.targets import Target


class Needs(NamedTuple):
    """The needs of one precision."""

    # Refuses a model whose opset or target lacks the ops that the precision writes.
    check: Callable[[Builder, Target], None] = lambda *_: None
    # If the user gives at least this many batches of samples, the precision is calibrated on some of them and
    # its error is measured on the others. With fewer, the same batches do both.
    fewest_to_hold_out: float = math.inf
    # Whether it computes in float16. onnxruntime's CPU provider skips some roundings, so it is then also
    # measured with each node's result rounded. And weights that the source stores in float16 need no change.
    is_float16: bool = False
    # Whether a weight that several signatures share is quantized once for all of them (`shared_weights.py`).
    shares_int8_weights: bool = False
    multiplies_int8: bool = False  # whether such a weight has to suit an integer kernel


def _check_scales_per_channel(b: Builder, target: Target) -> None:
    b.require(13, "int8 with a scale per channel")


def _check_quantizing_at_run_time(b: Builder, target: Target) -> None:
    if target.symmetric_int8:
        raise UnsupportedError(
            "the target cannot quantize as it runs: choose --precision int8 or int8-weights"
        )


def _check_blocks(b: Builder, target: Target) -> None:
    block_forms_of(target).check(b)


_NEEDS = {
    "float16": Needs(is_float16=True),
    "int8": Needs(_check_scales_per_channel, 0, shares_int8_weights=True, multiplies_int8=True),
    "int8-dynamic": Needs(_check_quantizing_at_run_time, 16, shares_int8_weights=True, multiplies_int8=True),
    "int8-weights": Needs(shares_int8_weights=True),
    "int4-weights": Needs(_check_blocks, 16),
    AUTO: Needs(fewest_to_hold_out=16),
}


def needs_of(name: str) -> Needs:
    """Return the needs of a precision. A file from another converter names none of ours, and has no needs."""
    return _NEEDS.get(name, Needs())
