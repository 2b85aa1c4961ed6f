"""Bit operations, shifts, and reading the bits of one type as another."""

import functools
from collections.abc import Callable

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.math.common import cases, equal, has_sign_bit
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT64, INT64, Array, DType, is_float
from flow2onnx.translate.registry import tf_op

UINT64: DType = np.dtype(np.uint64)
_TWO = np.float64(2)
# Each operation, from the two operands and the bits that they share.
_FROM_SHARED: dict[str, Callable[[Value, Value, Value], Value]] = {
    "BitwiseAnd": lambda x, y, shared: shared,
    "BitwiseOr": lambda x, y, shared: x + y - shared,
    "BitwiseXor": lambda x, y, shared: x + y - shared - shared,
}


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _place_values(dtype: DType, width: int) -> Array:
    return np.array([2**place for place in range(0, 8 * dtype.itemsize, width)], UINT64)


def digits(b: Builder, x: Value, width: int) -> Value:
    """The digits of `width` bits along a new last axis, lowest first, as uint64."""
    return b.unsqueeze(b.cast(x, UINT64), [-1]) / _place_values(x.dtype, width) % (1 << width)


def bitwise(op: str, b: Builder, x: Value, y: Value) -> Value:
    if op == "BitwiseAnd" and x.dtype.kind == "i" and y is b.const(np.iinfo(x.dtype).min, x.dtype):
        return b.where(x < 0, y, 0)
    if b.supports(op):
        return b.op(op, x, y)
    shared = (digits(b, x, 1) * digits(b, y, 1)) @ _place_values(x.dtype, 1)
    return _FROM_SHARED[op](x, y, b.cast(shared, x.dtype))


for _op in _FROM_SHARED:
    tf_op(_op)(functools.partial(bitwise, _op))


@tf_op("Invert")
def invert(b: Builder, x: Value) -> Value:
    return b.op("BitwiseNot", x) if b.supports("BitwiseNot") else np.invert(x.dtype.type(0)) - x


@tf_op("PopulationCount")
def population_count(b: Builder, x: Value) -> Value:
    ones = np.array([byte.bit_count() for byte in range(256)], np.int32)
    return b.reduce("Sum", b.gather(ones, b.cast(digits(b, x, 8), INT64)), [-1])


@tf_op("LeftShift")
def left_shift(b: Builder, x: Value, count: Value) -> Value:
    return _shifted(b, x, count, "LEFT")


@tf_op("RightShift")
def right_shift(b: Builder, x: Value, count: Value) -> Value:
    """A negative number is filled up with ones."""
    if x.dtype.kind == "u":
        return _shifted(b, x, count, "RIGHT")
    inverted = invert(b, x)
    shifted = _shifted(b, b.op("Max", x, inverted), count, "RIGHT")
    return b.where(x < 0, invert(b, shifted), shifted)


def _shifted(b: Builder, x: Value, count: Value, direction: str) -> Value:
    count = b.op("Min", b.op("Max", count, 0), 8 * x.dtype.itemsize - 1)
    operands = (b.cast(value, _unsigned(x.dtype)) for value in (x, count))
    return b.cast(b.op("BitShift", *operands, direction=direction), x.dtype)


@tf_op("Bitcast")
def bitcast(b: Builder, x: Value, *, type: DType) -> Value:
    """A wider type is split along a new last axis, and a narrower one is joined along its last."""
    if not all(is_float(dtype) or dtype.kind in "iu" for dtype in (x.dtype, type)):
        raise UnsupportedError(f"it is supported between real numbers only, not from {x.dtype} to {type}")
    if x.dtype == type:
        return x
    bits = _to_bits(b, x)
    if type.itemsize < x.dtype.itemsize:
        bits = digits(b, bits, 8 * type.itemsize)
    elif type.itemsize > x.dtype.itemsize:
        bits = b.cast(b.cast(bits, _unsigned(x.dtype)), UINT64) @ _place_values(type, 8 * x.dtype.itemsize)
    return _from_bits(b, bits, type) if is_float(type) else b.cast(bits, type)


@tf_op("NextAfter")
def next_after(b: Builder, x: Value, towards: Value) -> Value:
    bits = _to_bits(b, x)
    grows = equal(b, towards > x, x > 0)
    neighbour = _from_bits(b, b.where(grows, bits + 1, bits - 1), x.dtype)
    return cases(
        b,
        (b.op("IsNaN", x) | b.op("IsNaN", towards), np.nan),
        (equal(b, x, towards), towards),
        (equal(b, x, 0), b.op("Sign", towards) * np.finfo(x.dtype).smallest_subnormal),
        otherwise=neighbour,
    )


def float_layout(dtype: DType) -> tuple[int, int]:
    """The number of bits of a float's fraction, and the bias of its exponent."""
    fraction = int(np.finfo(dtype).nmant) if dtype.kind == "f" else 7
    return fraction, 2 ** (8 * dtype.itemsize - fraction - 2) - 1


def _reinterpreted(b: Builder, x: Value, dtype: DType) -> Value | None:
    if not is_float(x.dtype) and not is_float(dtype):
        return b.cast(x, dtype)
    if x.is_const:
        return b.const(x.array().view(dtype))
    return b.op("BitCast", x, to=dtype) if b.supports("BitCast") else None


def _to_bits(b: Builder, x: Value) -> Value:
    """As a signed integer. By arithmetic, every NaN comes out as the usual one."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    if direct := _reinterpreted(b, x, signed):
        return direct
    fraction, bias = float_layout(x.dtype)
    wide = b.cast(x, FLOAT64)
    size = b.op("Abs", wide)
    # Rounding the logarithm gives the exponent or the one above it.
    guess = b.op("Clip", b.op("Round", b.op("Log", size) / np.log(2)), 1 - bias, bias)
    exponent = b.op("Max", guess - b.cast(size < b.op("Pow", _TWO, guess), FLOAT64), 1 - bias)
    significand = b.cast(size / b.op("Pow", _TWO, exponent) * 2.0**fraction, INT64)
    finite = (b.cast(exponent, INT64) + (bias - 1)) * 2**fraction + significand
    infinity = (2 * bias + 1) * 2**fraction
    bits = cases(
        b,
        (b.op("IsNaN", size), infinity + 2 ** (fraction - 1)),
        (b.op("IsInf", size), infinity),
        otherwise=finite,
    )
    bits = b.cast(bits, signed)
    # Min and Max change nothing. They show the optimizer the sign, which is often all that is read.
    return b.where(has_sign_bit(b, x), b.op("Min", bits + np.iinfo(signed).min, -1), b.op("Max", bits, 0))


def _from_bits(b: Builder, bits: Value, dtype: DType) -> Value:
    bits = b.cast(bits, _unsigned(dtype))
    if direct := _reinterpreted(b, bits, dtype):
        return direct
    fraction, bias = float_layout(dtype)
    bits = b.cast(bits, UINT64)
    tail = b.cast(bits % 2**fraction, FLOAT64) * 0.5**fraction
    exponent = b.cast(bits / 2**fraction % (2 * bias + 2), FLOAT64)
    finite = (tail + b.op("Min", exponent, 1)) * b.op("Pow", _TWO, b.op("Max", exponent, 1) - bias)
    special = b.where(tail > 0, b.const(np.nan, FLOAT64), np.inf)
    sign = 1 - 2 * b.cast(bits / 2 ** (8 * dtype.itemsize - 1), FLOAT64)
    return b.cast(sign * b.where(exponent > 2 * bias, special, finite), dtype)
