"""Constants and casts for all element types of a source model, including the complex ones.

The Builder's own `const` and `cast` know only the types that ONNX computes with. NumPy dtypes with named
fields stand for TensorFlow's quantized and opaque types, which are refused here.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.complex_values import Complex, as_complex, equals_zero
from flow2onnx.formulas.rounding import widened
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import BOOL, Array, DType


def source_constant(b: Builder, array: Array) -> Value | Complex:
    """Add a constant of the source model. A real one is named after the source node that holds it."""
    if array.dtype.names:
        raise UnsupportedError("a constant that is no plain tensor is not supported")
    if array.dtype.kind == "c":
        return Complex(b.const(array.real.copy()), b.const(array.imag.copy()), is_real=not array.imag.any())
    return widened(b, b.const(array, name=b.origin.name))


def cast_real(b: Builder, x: Value, dtype: DType) -> Value | Complex:
    """Cast a real tensor to a real or a complex type."""
    if dtype.kind == "c":
        return as_complex(b, b.cast(x, _part_type(dtype)))
    if dtype.names:
        raise UnsupportedError("a cast to a quantized or opaque type is not supported")
    return b.cast(x, dtype)


def cast_complex(b: Builder, z: Complex, dtype: DType) -> Value | Complex:
    """Cast a complex tensor. A real number drops the imaginary part; a boolean is true unless both are 0."""
    if dtype.kind == "c":
        return z.map(lambda part: b.cast(part, _part_type(dtype)))
    if dtype == BOOL:
        return ~equals_zero(b, z)
    return b.cast(z.real, dtype)


def _part_type(dtype: DType) -> DType:
    """Return the type of each part of a complex type: float32 for complex64."""
    return np.finfo(dtype).dtype
