"""Small pieces that the mathematical handlers share."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import BOOL, FLOAT32, FLOAT64, is_float
from flow2onnx.ir.graph import Operand
from flow2onnx.translate.registry import tf_op

_LAYERS = frozenset({"Conv", "ConvTranspose", "DFT", "Gemm", "MatMul"})
_NEAR = 200  # how many nodes back a layer is looked for


def register_as_one_op(ops: Mapping[str, str]) -> None:
    """Register TensorFlow ops that are exactly one ONNX op each."""
    for name, op in ops.items():
        tf_op(name)(functools.partial(_one_op, op))


def _one_op(op: str, b: Builder, *inputs: Value) -> Value:
    return b.op(op, *inputs)


def in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    """Make a handler compute in float64, and round once."""

    @functools.wraps(function)
    def handler(b: Builder, *inputs: Value, **attrs: object) -> Value:
        return b.cast(function(b, *(b.cast(x, FLOAT64) for x in inputs), **attrs), inputs[0].dtype)

    return handler


def widened(b: Builder, x: Value) -> Value:
    """A 16-bit float as float32, and anything else as it is."""
    return b.cast(x, FLOAT32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def equal(b: Builder, x: Operand, y: Operand) -> Value:
    return b.op("Equal", x, y)


def cases(b: Builder, *choices: tuple[Value, Operand], otherwise: Value) -> Value:
    """Element by element, the value of the first condition that holds."""
    for condition, value in reversed(choices):
        otherwise = b.where(condition, value, otherwise)
    return otherwise


def filled_like(b: Builder, x: Value, number: float) -> Value:
    return b.expand(b.const(number, x.dtype), b.shape(x))


def broadcast(b: Builder, *values: Value) -> list[Value]:
    shape = b.shape(functools.reduce(lambda x, y: b.expand(x, b.shape(y)), values))
    return [b.expand(value, shape) for value in values]


def any_of(b: Builder, condition: Value, axes: Sequence[int] | None = None) -> Value:
    return b.cast(b.reduce("Max", b.cast(condition, np.uint8), axes), BOOL)


def has_sign_bit(b: Builder, x: Value) -> Value:
    """True for -0 too."""
    return (x < 0) | (b.op("Reciprocal", x) < 0)


def is_whole(b: Builder, x: Value) -> Value:
    return equal(b, b.op("Floor", x), x)


def only_nans(b: Builder, x: Value) -> Value:
    """0 in place of every number. Sums of this tell where a NaN was."""
    return b.where(b.op("IsNaN", x), x, 0)


def ancestors(x: Value, stop_at: frozenset[str] = frozenset()) -> Iterator[Node]:
    """The nodes whose elements `x` is computed from, nearest first."""
    pending, seen = deque([x]), set()
    while pending:
        node = pending.popleft().node
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if node.op not in stop_at and node.op not in ("Shape", "Size"):
                pending += node.operands


def is_activation(x: Value) -> bool:
    """Whether `x` comes out of a layer of a network. Its reductions go unguarded, to keep networks lean.

    A NaN that enters a layer fills all of its channels, and onnxruntime is right on such a row.
    """
    near = zip(range(_NEAR), ancestors(x, stop_at=frozenset({"Log", "Sqrt"})))
    return any(node.op in _LAYERS for _, node in near)


def may_hide_nan(x: Value) -> bool:
    """Whether a NaN in `x` needs care: onnxruntime's extremes see one only if it comes first."""
    if not is_float(x.dtype) or x.is_const:
        return is_float(x.dtype) and bool(np.isnan(x.array()).any())
    cast = x.made_by("Cast")
    return not is_activation(x) and not (cast and cast[0].dtype.kind in "biu")
