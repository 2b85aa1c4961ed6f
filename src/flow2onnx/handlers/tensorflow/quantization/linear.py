"""QuantizeLinear and DequantizeLinear at any opset, and the arithmetic that all quantizing ops share."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.quantization import dequantize_in_floats, quantize_in_floats
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import Array, DType


def quantize(b: Builder, x: Value, scale: Array, zero_point: Array, axis: int) -> Value:
    """A vector of scales runs along `axis`. The result has the type of `zero_point`."""
    if not _has_op(b, scale, zero_point.dtype):
        return quantize_in_floats(b, x, scale, zero_point, axis)
    return b.op("QuantizeLinear", x, scale, zero_point, axis=axis if scale.ndim else None)


def dequantize(b: Builder, q: Value, scale: Array, zero_point: Array | None, axis: int) -> Value:
    if not _has_op(b, scale, q.dtype):
        return dequantize_in_floats(b, q, scale, zero_point, axis)
    return b.op("DequantizeLinear", q, scale, zero_point, axis=axis if scale.ndim else None)


def _has_op(b: Builder, scale: Array, dtype: DType) -> bool:
    needed, what = (21, "to 16 bits") if dtype.itemsize == 2 else (13, "per channel")
    if b.opset >= needed or (needed == 13 and not scale.ndim):
        return True
    b.note(f"quantization {what} is spelled out in floats: --opset {needed} has ops for it")
    return False


def clamp(b: Builder, x: Value, low: Value, high: Value) -> Value:
    if low.known_shape == high.known_shape == ():
        return b.op("Clip", x, low, high)
    return b.op("Max", b.op("Min", x, high), low)


def round_half_away(b: Builder, x: Value) -> Value:
    nearest = b.op("Round", x)
    return b.where(b.op("Equal", b.op("Abs", x - nearest), 0.5), x + b.op("Sign", x) * 0.5, nearest)


def steps_per_unit(b: Builder, end: Value, steps: Value | int) -> Value:
    """The scale that takes one `end` of a range to `steps`; the largest there is if their signs differ."""
    return b.where(end * steps > 0, steps / end, np.finfo(end.dtype).max)
