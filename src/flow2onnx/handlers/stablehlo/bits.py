"""StableHLO's logical and bitwise ops, shifts, and counts of bits.

`formulas.bits` builds the bit operations for any opset. The handlers here add what is particular to
StableHLO: one op serves booleans and integers, and a shift by too many bits has a defined result.
"""

import functools

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.bits import (
    bitcast,
    bitwise,
    invert,
    left_shift,
    population_count,
    right_shift,
    signed_type,
    unsigned_type,
)
from flow2onnx.formulas.complex_values import Complex
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import BOOL, INT32, DType
from flow2onnx.translate.registry import tf_op


def _logical_or_bitwise(op: str, b: Builder, x: Value, y: Value) -> Value:
    """Apply And, Or or Xor to booleans, and its bitwise form to integers."""
    return b.op(op, x, y) if x.dtype == BOOL else bitwise(f"Bitwise{op}", b, x, y)


for _op in ("And", "Or", "Xor"):
    tf_op(f"stablehlo.{_op.lower()}")(functools.partial(_logical_or_bitwise, _op))


@tf_op("stablehlo.not")
def not_(b: Builder, x: Value) -> Value:
    return ~x if x.dtype == BOOL else invert(b, x)


def _unsigned(b: Builder, x: Value) -> Value:
    """Read integers as unsigned ones of the same width: the int8 -1 becomes 255."""
    return b.cast(x, unsigned_type(x.dtype))


def _unless_shifted_out(b: Builder, count: Value, shifted: Value) -> Value:
    """Return `shifted`, but 0 where the count is negative or at least the type's width.

    In StableHLO such a shift leaves no bit, whereas the shifts of `formulas.bits` clamp the count. Read as
    unsigned, a negative count is a large one, so a single comparison finds both.
    """
    fits = _unsigned(b, count) < 8 * count.dtype.itemsize
    if fits.is_const and fits.array().all():
        return shifted
    return b.where(fits, shifted, 0)


@tf_op("stablehlo.shift_left")
def shift_left(b: Builder, x: Value, count: Value) -> Value:
    return _unless_shifted_out(b, count, left_shift(b, x, count))


@tf_op("stablehlo.shift_right_logical")
def shift_right_logical(b: Builder, x: Value, count: Value) -> Value:
    """Shift right and fill up with zeros, in a signed type too: the int8 -1, shifted by 1, is 127."""
    shifted = right_shift(b, _unsigned(b, x), _unsigned(b, count))
    return _unless_shifted_out(b, count, b.cast(shifted, x.dtype))


@tf_op("stablehlo.shift_right_arithmetic")
def shift_right_arithmetic(b: Builder, x: Value, count: Value) -> Value:
    """Shift right and fill up with the top bit, in an unsigned type too: the uint8 128, shifted by 1, is 192.

    A count that is negative or too large leaves only copies of the top bit, as the largest valid count does.
    """
    signed = signed_type(x.dtype)
    count = b.op("Min", _unsigned(b, count), 8 * x.dtype.itemsize - 1)
    return b.cast(right_shift(b, b.cast(x, signed), b.cast(count, signed)), x.dtype)


@tf_op("stablehlo.popcnt")
def count_ones(b: Builder, x: Value) -> Value:
    return b.cast(population_count(b, x), x.dtype)


@tf_op("stablehlo.count_leading_zeros")
def count_leading_zeros(b: Builder, x: Value) -> Value:
    """Count the zero bits above the highest set bit, as the powers of two that exceed the number.

    For example, the uint8 5 is below the five powers 8, 16, 32, 64 and 128, and is 00000101 in binary.
    """
    number = b.unsqueeze(_unsigned(b, x), [-1])
    powers = np.array([2**place for place in range(8 * x.dtype.itemsize)], number.dtype)
    return b.cast(b.reduce("Sum", b.cast(number < powers, INT32), [-1]), x.dtype)


@tf_op("stablehlo.bitcast_convert")
def bitcast_convert(b: Builder, x: Value, *, T: DType) -> Value:
    return bitcast(b, x, T)


@tf_op("stablehlo.bitcast_convert", on=Complex)
def bitcast_complex(b: Builder, z: Complex, *, T: DType) -> Complex:
    """Return a complex tensor as it is. StableHLO can read its bits only as another complex type."""
    if T.itemsize != 2 * z.real.dtype.itemsize:
        raise UnsupportedError("it is not supported between complex types of different widths")
    return z
