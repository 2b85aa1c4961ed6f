"""Small pieces that the mathematical handlers share."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import BOOL, FLOAT64
from flow2onnx.ir.graph import Operand
from flow2onnx.translate.registry import tf_op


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
