"""Holding a tensor of a narrow type, such as bfloat16 or int4, in a wide one, and rounding it there."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import (
    FLOAT32,
    INT32,
    Array,
    DType,
    bit_width,
    is_narrow,
    narrow_limits,
    wide_array,
    wide_type,
)

_LOWEST_EXPONENT = -126  # of a normal float32. Many runtimes take smaller numbers for 0.


def widened(b: Builder, x: Value) -> Value:
    """Return `x` in its wide type. A weight becomes a lazy constant, which rules fold like any other."""
    if not is_narrow(x.dtype):
        return x
    b.model.narrow_types.add(x.dtype)
    wide = wide_type(x.dtype)
    return b.computed(wide_array, [x], wide, x.shape) if x.is_const else b.cast(x, wide)


def rounded_to(b: Builder, x: Value, narrow: DType) -> Value:
    """Return what a cast to `narrow` and back makes of `x`, which has the wide type of `narrow`.

    A float is rounded to the nearest one, and a tie to the even one. An integer wraps around.
    """
    if x.is_const:
        return b.computed(_rounded_array, [x], x.dtype, x.shape, narrow)
    if wide_type(narrow) != FLOAT32:
        lowest = int(narrow_limits(narrow).min)
        return b.cast((b.cast(x, INT32) - lowest) % 2 ** bit_width(narrow) + lowest, x.dtype)
    # onnxruntime's Cast to 8 bits is wrong for some numbers that are out of range.
    largest = float(narrow_limits(narrow).max)
    is_in_range = bit_width(narrow) > 8 or _is_clipped(x, largest)
    if is_in_range and b.supports("Cast", narrow):
        return b.cast(b.cast(x, narrow), FLOAT32)
    result = _rounded_by_arithmetic(b, x, narrow)
    if is_in_range:
        return result
    # A number that is out of range becomes what infinity does in the narrow type: infinite, or NaN in a type
    # without infinity, or the largest number in a type that has neither.
    with np.errstate(all="ignore"):
        beyond = _rounded_array(np.array(np.inf, FLOAT32), narrow)
    return b.where(b.op("Abs", result) > largest, b.op("Sign", x) * beyond, result)


def _is_clipped(x: Value, limit: float) -> bool:
    """Tell whether `x` comes from a Clip, or from a Min and a Max, whose bounds are within `limit` of 0."""
    bounds: list[Value | None] = []
    if clip := x.made_by("Clip"):
        bounds = [clip.optional(1), clip.optional(2)]
    elif (outer := x.made_by("Max", "Min")) and (inner := outer[0].made_by("Max", "Min")):
        bounds = [*outer.inputs[1:], *inner.inputs[1:]] if inner.op != outer.op else []
    return bool(bounds) and all(
        each and each.is_const and (abs(each.array()) <= limit).all() for each in bounds
    )


def _rounded_array(array: Array, narrow: DType) -> Array:
    return array.astype(narrow).astype(array.dtype)


def _rounded_by_arithmetic(b: Builder, x: Value, narrow: DType) -> Value:
    """Round floats with ops that every opset and runtime has, as if the type had no largest number.

    The narrow floats near x lie 2^(exponent of x - fraction bits) apart. The logarithm may put a number that
    is next to a power of two on the wrong side of it. That does no harm: either spacing gives that power.
    """
    limits = narrow_limits(narrow)
    powers = range(max(limits.minexp - limits.nmant, _LOWEST_EXPONENT), limits.maxexp - limits.nmant)
    exponent = b.op("Floor", b.op("Log", b.op("Abs", x)) * (1 / np.log(2))) - limits.nmant
    spacing = b.op("Pow", np.float32(2), b.op("Clip", exponent, powers[0], powers[-1]))
    return b.op("Round", x / spacing) * spacing
