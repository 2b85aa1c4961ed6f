"""QuantizeLinear and DequantizeLinear, spelled out in float arithmetic."""

import numpy as np

from flow2onnx.builder.builder import Builder
from flow2onnx.builder.canonical_forms import normalize_axis
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array


def quantize_in_floats(b: Builder, x: Value, scale: Array, zero_point: Array, axis: int) -> Value:
    step, zero = (along(b, b.const(array.astype(FLOAT32)), x, axis) for array in (scale, zero_point))
    limits = np.iinfo(zero_point.dtype)
    return b.cast(b.op("Clip", b.op("Round", x / step) + zero, limits.min, limits.max), zero_point.dtype)


def dequantize_in_floats(b: Builder, q: Value, scale: Array, zero_point: Array | None, axis: int) -> Value:
    steps = b.cast(q, FLOAT32)
    if zero_point is not None and zero_point.any():
        steps -= along(b, b.const(zero_point.astype(FLOAT32)), q, axis)
    return steps * along(b, b.const(scale), q, axis)


def along(b: Builder, vector: Value, x: Value, axis: int) -> Value:
    """A vector, shaped to run along `axis` of `x`. A scalar stays as it is."""
    if vector.known_shape == () or axis == -1:
        return vector
    return b.reshape(vector, [-1, *[1] * (x.rank - 1 - normalize_axis(axis, x.rank))])
