"""Small formulas that both handlers and lowering rules build."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from flow2onnx.builder.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, is_float

_Number = TypeVar("_Number")


def widened(b: Builder, x: Value) -> Value:
    """A 16-bit float as float32, and anything else as it is."""
    return b.cast(x, FLOAT32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def log1p(b: Builder, x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x."""
    wide = widened(b, x)
    total = wide + 1
    result = b.op("Log", total) * (wide / (total - 1))
    return b.cast(b.where(b.op("Equal", total, 1) | b.op("Equal", total, np.inf), wide, result), x.dtype)


def whole_power(x: _Number, exponent: int, multiply: Callable[[_Number, _Number], _Number]) -> _Number:
    """`exponent` is at least 1."""
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, x) if bit == "1" else result
    return result
