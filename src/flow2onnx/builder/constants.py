"""The arrays of constants: making them from literals, measuring them, and finding equal ones.

The Builder stores equal constants once. Hashing every weight for that would read the whole model, so arrays
are first grouped by a cheap fingerprint, and only those with the same fingerprint are compared in full.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType, bit_width

_SAMPLED_ELEMENTS = 64  # the fingerprint of a large array holds this many from each end
_MOST_ELEMENTS_IN_FINGERPRINT = 256  # up to this size it holds the whole array
_COMPARED_ELEMENTS = 2**20  # large arrays are compared in blocks of about this size, to bound the copies


def as_array(literal: Any, dtype: DType | None) -> Array:
    """Return a literal as an array of `dtype`. Raise `TypeError` if an integer type cannot hold it.

    Without a `dtype`, Python's floats become float32, and its ints and an empty list int64. NumPy's arrays
    and scalars keep their type, and text becomes a string tensor.
    """
    array = np.asarray(literal)
    if array.dtype.kind == "U":
        array = np.array(literal, STRING)
    if dtype is None:
        is_python_float = array.dtype == np.float64 and not isinstance(literal, np.ndarray | np.generic)
        if not is_python_float:
            return array
        dtype = FLOAT32 if array.size else INT64  # NumPy takes an empty list for floats
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(result, array):
        raise TypeError(f"the literal {literal} does not fit {dtype}")
    return result


def element_count(value: Value) -> int:
    """Return the number of elements of a value whose shape is static, as a constant's is, and else 1."""
    return math.prod(value.static_shape or ())


def byte_size(value: Value) -> int:
    """Return the bytes that the elements of `value` take up in a file, counted as `element_count` does."""
    return -(-element_count(value) * bit_width(value.dtype) // 8)


def fingerprint(array: Array) -> Hashable:
    """Return a key that is equal for equal arrays: their type, their shape, and some of their elements.

    The key holds all elements of a small array, and just the two ends of a large one.
    """
    sample = array
    if array.size > _MOST_ELEMENTS_IN_FINGERPRINT:
        sample = np.concatenate([array.flat[:_SAMPLED_ELEMENTS], array.flat[-_SAMPLED_ELEMENTS:]])
    content = tuple(sample.flat) if array.dtype == STRING else sample.tobytes()
    return array.dtype, array.shape, content


def same_elements(a: Array, b: Array) -> bool:
    """Tell whether two arrays with the same fingerprint are equal, bit for bit."""
    if a.size <= _MOST_ELEMENTS_IN_FINGERPRINT:
        return True
    if a.__array_interface__ == b.__array_interface__:  # both are views of the same memory
        return True
    if a.dtype == STRING:
        return bool((a == b).all())
    rows = max(1, _COMPARED_ELEMENTS // math.prod(a.shape[1:]))
    return all(a[i : i + rows].tobytes() == b[i : i + rows].tobytes() for i in range(0, len(a), rows))
