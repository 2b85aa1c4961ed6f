"""Bit operations at any opset: and, or, xor, shifts, and reading the bits of one type as another.

ONNX has bitwise ops only from opset 18, shifts only unsigned integers, and got BitCast later still. What the
opset lacks is computed by arithmetic: integers are taken apart by Div and Mod, and floats by Log and Pow.
"""

from collections.abc import Callable

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.numpy_kernels import KERNELS
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.elementwise import cases, has_sign_bit
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT64, INT64, Array, DType, is_float

UINT64: DType = np.dtype(np.uint64)
_TWO = np.float64(2)
_BFLOAT16_FRACTION_BITS = 7
# Each op in terms of its operands and `shared`, their bitwise and. The sum counts the shared bits twice.
_FROM_SHARED: dict[str, Callable[[Value, Value, Value], Value]] = {
    "BitwiseAnd": lambda x, y, shared: shared,
    "BitwiseOr": lambda x, y, shared: x + y - shared,
    "BitwiseXor": lambda x, y, shared: x + y - shared - shared,
}


def unsigned_type(dtype: DType) -> DType:
    """Return the unsigned integer type that is as wide as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")


def signed_type(dtype: DType) -> DType:
    """Return the signed integer type that is as wide as `dtype`."""
    return np.dtype(f"i{dtype.itemsize}")


def _place_values(dtype: DType, width: int) -> Array:
    """Return what each digit of `width` bits is worth in this type: [1, 256] for the bytes of an int16."""
    return np.array([2**place for place in range(0, 8 * dtype.itemsize, width)], UINT64)


def digits(b: Builder, x: Value, width: int) -> Value:
    """Split integers into digits of `width` bits, as uint64 along a new last axis, the lowest digit first.

    With a width of 8, the int16 0x1234 gives [0x34, 0x12].
    """
    return b.unsqueeze(b.cast(x, UINT64), [-1]) / _place_values(x.dtype, width) % (1 << width)


def bitwise(op: str, b: Builder, x: Value, y: Value) -> Value:
    """Apply BitwiseAnd, BitwiseOr or BitwiseXor to integers.

    Where that op is not available, the operands are split into single bits, whose products are the bits that
    both have set. All three results follow from those.
    """
    if x.is_const and y.is_const:
        return _of_constants(b, KERNELS[op], x, y)
    if op == "BitwiseAnd" and x.dtype.kind == "i" and y is b.const(np.iinfo(x.dtype).min, x.dtype):
        # The mask is the sign bit alone, so a comparison is enough.
        return b.where(x < 0, y, 0)
    if b.supports(op):
        return b.op(op, x, y)
    shared = (digits(b, x, 1) * digits(b, y, 1)) @ _place_values(x.dtype, 1)
    return _FROM_SHARED[op](x, y, b.cast(shared, x.dtype))


def _of_constants(b: Builder, function: Callable[..., Array], x: Value, y: Value) -> Value:
    """Apply a function of NumPy to two constants. Keras unpacks its 4-bit weights with bit operations."""
    shape = np.broadcast_shapes(x.static_shape or (), y.static_shape or ())
    return b.computed(function, [x, y], x.dtype, shape)


def invert(b: Builder, x: Value) -> Value:
    """Flip every bit. Without BitwiseNot, that is a subtraction from the number that has all bits set."""
    if b.supports("BitwiseNot"):
        return b.op("BitwiseNot", x)
    all_bits_set: np.generic = np.invert(x.dtype.type(0))
    return b.op("Sub", all_bits_set, x)


def population_count(b: Builder, x: Value) -> Value:
    """Count the set bits of each integer, as int32, by looking each of its bytes up in a table."""
    ones_in_byte = np.array([byte.bit_count() for byte in range(256)], np.int32)
    return b.reduce("Sum", b.gather(ones_in_byte, b.cast(digits(b, x, 8), INT64)), [-1])


def left_shift(b: Builder, x: Value, count: Value) -> Value:
    """Shift left by `count` bits, which is clamped to the range from 0 to the type's width minus 1."""
    return _shifted(b, x, count, "LEFT")


def right_shift(b: Builder, x: Value, count: Value) -> Value:
    """Shift right by `count` bits, clamped as in `left_shift`.

    A negative number stays negative: -8 >> 1 = -4.

    BitShift always fills up with zeros. So a negative number is inverted, shifted, and inverted again.
    """
    if x.is_const and count.is_const:
        return _of_constants(b, np.right_shift, x, b.const(count.array().clip(0, 8 * x.dtype.itemsize - 1)))
    if x.dtype.kind == "u":
        return _shifted(b, x, count, "RIGHT")
    not_negative = b.op("Max", x, invert(b, x))
    shifted = _shifted(b, not_negative, count, "RIGHT")
    return b.where(x < 0, invert(b, shifted), shifted)


def _shifted(b: Builder, x: Value, count: Value, direction: str) -> Value:
    """Apply BitShift with a clamped count, through the unsigned type that the op requires."""
    count = b.op("Min", b.op("Max", count, 0), 8 * x.dtype.itemsize - 1)
    unsigned = unsigned_type(x.dtype)
    shifted = b.op("BitShift", b.cast(x, unsigned), b.cast(count, unsigned), direction=direction)
    return b.cast(shifted, x.dtype)


def bitcast(b: Builder, x: Value, dtype: DType) -> Value:
    """Read the bits of `x` as another element type, in little-endian order.

    A cast to a narrower type adds a last axis: float32 [n] becomes uint8 [n, 4]. A cast to a wider type
    takes that axis away again.
    """
    if x.dtype == dtype:
        return x
    if not all(is_float(each) or each.kind in "iu" for each in (x.dtype, dtype)):
        raise UnsupportedError(f"it is supported between real numbers only, not from {x.dtype} to {dtype}")
    bits = to_bits(b, x)
    if dtype.itemsize < x.dtype.itemsize:
        bits = digits(b, bits, 8 * dtype.itemsize)
    elif dtype.itemsize > x.dtype.itemsize:
        pieces = b.cast(b.cast(bits, unsigned_type(x.dtype)), UINT64)
        bits = pieces @ _place_values(dtype, 8 * x.dtype.itemsize)
    return from_bits(b, bits, dtype) if is_float(dtype) else b.cast(bits, dtype)


def float_layout(dtype: DType) -> tuple[int, int]:
    """Return the number of fraction bits of a float type, and its exponent's bias: (23, 127) for float32."""
    fraction_bits = int(np.finfo(dtype).nmant) if dtype.kind == "f" else _BFLOAT16_FRACTION_BITS
    exponent_bits = 8 * dtype.itemsize - fraction_bits - 1
    return fraction_bits, 2 ** (exponent_bits - 1) - 1


def binary_exponent(b: Builder, magnitude: Value, bias: int) -> Value:
    """Return floor(log2(magnitude)) of a float64, within the exponents of a float type that has this bias.

    A logarithm may be off in its last digit, so its floor could be wrong next to a power of two. Rounding it
    gives the exponent or the one above, and an exact comparison then tells which. Zero and subnormal numbers
    get the lowest exponent, 1 - bias.
    """
    guess = b.op("Clip", b.op("Round", b.op("Log", magnitude) / np.log(2)), 1 - bias, bias)
    is_too_high = magnitude < b.op("Pow", _TWO, guess)
    return b.op("Max", guess - b.cast(is_too_high, FLOAT64), 1 - bias)


def _reinterpreted(b: Builder, x: Value, dtype: DType) -> Value | None:
    """Read `x` as a type of the same width if that takes at most one node, and otherwise return None."""
    if not is_float(x.dtype) and not is_float(dtype):
        return b.cast(x, dtype)
    if x.is_const:
        return b.const(x.array().view(dtype))
    return b.op("BitCast", x, to=dtype) if b.supports("BitCast") else None


def to_bits(b: Builder, x: Value) -> Value:
    """Return the bits of each number as a signed integer of the same width.

    Without BitCast, a float's fields are computed in float64. For example, the float32 6.0 is 1.5 * 2^2, so
    its bits are (2 + 127) * 2^23 + 0.5 * 2^23. Arithmetic cannot tell NaNs apart, so each gives the bits of
    the usual quiet NaN.
    """
    signed = signed_type(x.dtype)
    if direct := _reinterpreted(b, x, signed):
        return direct
    fraction_bits, bias = float_layout(x.dtype)
    magnitude = b.op("Abs", b.cast(x, FLOAT64))
    exponent = binary_exponent(b, magnitude, bias)
    significand = b.cast(magnitude / b.op("Pow", _TWO, exponent) * 2.0**fraction_bits, INT64)
    # The significand's leading 1 carries into the exponent field, hence `bias - 1`. A subnormal number has
    # no leading 1, and so gets the field 0.
    finite = (b.cast(exponent, INT64) + (bias - 1)) * 2**fraction_bits + significand
    infinity = (2 * bias + 1) * 2**fraction_bits
    bits = cases(
        b,
        (b.op("IsNaN", magnitude), infinity + 2 ** (fraction_bits - 1)),
        (b.op("IsInf", magnitude), infinity),
        otherwise=finite,
    )
    bits = b.cast(bits, signed)
    # Min and Max change nothing. They show the optimizer the sign, which is often all that a model reads.
    return b.where(has_sign_bit(b, x), b.op("Min", bits + np.iinfo(signed).min, -1), b.op("Max", bits, 0))


def from_bits(b: Builder, bits: Value, dtype: DType) -> Value:
    """Return the floats of type `dtype` that have these bits. This is the inverse of `to_bits`."""
    bits = b.cast(bits, unsigned_type(dtype))
    if direct := _reinterpreted(b, bits, dtype):
        return direct
    fraction_bits, bias = float_layout(dtype)
    bits = b.cast(bits, UINT64)
    fraction = b.cast(bits % 2**fraction_bits, FLOAT64) * 0.5**fraction_bits
    exponent_field = b.cast(bits / 2**fraction_bits % (2 * bias + 2), FLOAT64)
    # A field of 0 marks a subnormal number, which has no leading 1 and the same exponent as a field of 1.
    significand = fraction + b.op("Min", exponent_field, 1)
    finite = significand * b.op("Pow", _TWO, b.op("Max", exponent_field, 1) - bias)
    # The highest field marks a NaN or an infinity.
    not_finite = b.where(fraction > 0, b.const(np.nan, FLOAT64), np.inf)
    sign = 1 - 2 * b.cast(bits / 2 ** (8 * dtype.itemsize - 1), FLOAT64)
    return b.cast(sign * b.where(exponent_field > 2 * bias, not_finite, finite), dtype)
