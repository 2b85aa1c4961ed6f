"""Translating ops on *narrow* types: bfloat16, the 8-bit floats and the integers of less than a byte.

No CPU runtime computes in them, so the graph holds each such tensor in its *wide* type, which is float32 or
an integer of 8 bits. A handler sees only wide types, in its inputs and in its attributes. This module adds
the rounding that the narrow type stands for:

- The *coarse* types, which are all but bfloat16, are always rounded to, since that is part of the model.
- bfloat16 is a way to train faster, so its arithmetic is done in float32 without rounding. The result of a
  cast to it is still rounded for each consumer that casts it again, compares it, rounds it to a whole number
  or reads its bits, since the rounding decides the result there. Other consumers read it unrounded.
- A constant is rounded in any case. That costs nothing at run time, and `targets/narrow_weights.py` can then
  store it in the narrow type.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.formulas.rounding import rounded_to, widened
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, DType, is_narrow, narrow_limits, narrow_type, wide_type
from flow2onnx.readers.signatures import signature_of
from flow2onnx.source.calls import BRANCHES, CALLS, LOOPS, Frame, Producer
from flow2onnx.source.graph import SourceNode
from flow2onnx.translate.values import Outcome

# Runs a node's handler on these inputs.
Translate = Callable[[SourceNode, Sequence[Outcome]], list[Outcome]]


def _ops(tensorflow: str, stablehlo: str) -> frozenset[str]:
    return frozenset([*tensorflow.split(), *(f"stablehlo.{op}" for op in stablehlo.split())])


_CASTS = _ops("Cast", "convert")
# These make no new numbers, so their results need no rounding.
MOVES = _ops(
    "BroadcastTo Const ExpandDims GatherV2 Identity IdentityN ReadVariableOp Reshape ResourceGather Slice "
    "Squeeze StopGradient StridedSlice Transpose VarHandleOp",
    "broadcast_in_dim dynamic_broadcast_in_dim dynamic_reshape reshape slice transpose",
)
# These ops are step functions, so rounding an input can change their result by a whole step.
_STEP_FUNCTIONS = _CASTS | _ops(
    "ArgMax ArgMin Ceil Equal Floor Greater GreaterEqual Less LessEqual NotEqual Rint Round TopKV2",
    "ceil compare floor round_nearest_afz round_nearest_even",
)
# The result of these depends on how many bits the type has.
_ON_BITS = {"chlo.next_after"} | _ops(
    "Bitcast NextAfter",
    "bitcast_convert count_leading_zeros popcnt shift_right_arithmetic shift_right_logical",
)
_MOST_MOVES = 16  # The search from an op back to a cast passes at most so many of `MOVES`.


def as_narrow_input(b: Builder, x: Value, dtype: DType) -> Value:
    """Round an input of the file if `dtype`, its type in the source, is coarse. Record any narrow type."""
    if not is_narrow(dtype):
        return x
    b.model.narrow_types.add(dtype)
    return rounded_to(b, x, dtype) if _is_coarse(dtype) else x


def translate_widely(
    b: Builder, frame: Frame, node: SourceNode, inputs: Sequence[Outcome], translate: Translate
) -> list[Outcome]:
    """Translate a node with wide types in place of its narrow ones, and round where the source does."""
    narrow = [value for value in node.attrs.values() if _names_narrow_type(value)]
    if narrow and node.op in _ON_BITS:
        return _translate_on_bits(b, node, inputs, translate)
    if b.model.narrow_types and (shown := casts_shown_by(frame, node)):
        inputs = [_as_bfloat16(b, x) if position in shown else x for position, x in enumerate(inputs)]
    if not narrow:
        return translate(node, inputs)

    dtypes = _output_dtypes(node)
    b.model.narrow_types.update(filter(is_narrow, dtypes))
    if node.op == "stablehlo.convert":
        inputs = [_saturated(b, inputs[0], dtypes[0])]
    attrs = {name: _with_wide_types(value) for name, value in node.attrs.items()}
    outputs = translate(replace(node, attrs=attrs), inputs)
    if node.op not in MOVES and node.op not in (*CALLS, *BRANCHES, *LOOPS):
        for index, (output, dtype) in enumerate(zip(outputs, dtypes)):
            if isinstance(output, Value) and _needs_rounding(output, dtype):
                outputs[index] = rounded_to(b, output, dtype)
    return outputs


def _names_narrow_type(attribute: object) -> bool:
    """Tell whether an attribute is a narrow type, or a list of types with one in it."""
    if type(attribute) is list:
        return bool(attribute) and isinstance(attribute[0], np.dtype) and any(map(is_narrow, attribute))
    return isinstance(attribute, np.dtype) and is_narrow(attribute)


def _with_wide_types(attribute: Any) -> Any:
    if not _names_narrow_type(attribute):
        return attribute
    return list(map(wide_type, attribute)) if isinstance(attribute, list) else wide_type(attribute)


def _output_dtypes(node: SourceNode) -> Sequence[DType]:
    """Return the source's types of a node's outputs. An op of StableHLO states only that of its first."""
    if signature := signature_of(node.op):
        return signature.output_dtypes(node.attrs)
    return [node.attrs["T"]] if isinstance(node.attrs.get("T"), np.dtype) else []


def rounds_coarsely(node: SourceNode) -> bool:
    """Tell whether a node rounds its result to a narrow type of 8 bits or fewer."""
    if node.op in MOVES or not any(map(_names_narrow_type, node.attrs.values())):
        return False
    return any(is_narrow(dtype) and _is_coarse(dtype) for dtype in _output_dtypes(node))


def _is_coarse(narrow: DType) -> bool:
    return narrow.itemsize == 1


def _needs_rounding(output: Value, dtype: DType) -> bool:
    """Tell whether to round a node's output, whose type in the source is `dtype`."""
    if not is_narrow(dtype) or output.dtype != wide_type(dtype):
        return False
    return output.is_const or _is_coarse(dtype)


def _saturated(b: Builder, x: Outcome, dtype: DType) -> Outcome:
    """Clip floats to the range of the narrow integers that they are cast to, as XLA does."""
    if not isinstance(x, Value) or x.dtype.kind != "f" or wide_type(dtype) == FLOAT32:
        return x
    limits = narrow_limits(dtype)
    return b.op("Clip", x, int(limits.min), int(limits.max))


def casts_shown_by(frame: Frame, node: SourceNode) -> dict[int, Producer]:
    """Return the casts to bfloat16 that feed a step function such as Less or ArgMax, by input position.

    Such a node *shows* the rounding of the cast, so that input must be rounded. Ops that only move elements
    may lie in between. For any other node, the result is empty.
    """
    casts = {}
    for position in range(len(node.inputs) if node.op in _STEP_FUNCTIONS else 0):
        with suppress(ModelError):  # The search has ended at a model input, a constant or a variable.
            producer = frame.producer(node, position)
            for _ in range(_MOST_MOVES):
                if producer.node.op in MOVES:
                    producer = producer.frame.producer(producer.node, 0)
            if producer.node.op in _CASTS and _output_dtypes(producer.node)[0].name == "bfloat16":
                casts[position] = producer
    return casts


def _as_bfloat16(b: Builder, x: Outcome) -> Outcome:
    """Round the result of a cast to bfloat16. A constant has been rounded already."""
    return rounded_to(b, x, narrow_type("bfloat16")) if isinstance(x, Value) and not x.is_const else x


def _translate_on_bits(
    b: Builder, node: SourceNode, inputs: Sequence[Outcome], translate: Translate
) -> list[Outcome]:
    """Translate an op whose result depends on the bit layout, such as Bitcast, in its narrow types.

    The inputs are cast to the narrow type, and the outputs are widened again. This works only for bfloat16,
    so a coarse type is refused.
    """
    attrs = dict(node.attrs)
    given = attrs.pop("operand_dtype", attrs["T"])
    for dtype in (given, *_output_dtypes(node)):
        if is_narrow(dtype) and _is_coarse(dtype):
            raise UnsupportedError(f"it is not supported on {dtype}; cast to a wider type first")
    if is_narrow(given):
        inputs = [_narrowed(b, x, given) if isinstance(x, Value) else x for x in inputs]
    outputs = translate(replace(node, attrs=attrs), inputs)
    return [widened(b, each) if isinstance(each, Value) else each for each in outputs]


def _narrowed(b: Builder, x: Value, dtype: DType) -> Value:
    return b.computed(np.asarray, [x], dtype, x.shape, dtype) if x.is_const else b.cast(x, dtype)
