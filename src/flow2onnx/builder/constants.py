"""Constants, each stored once, and literals turned into arrays."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from flow2onnx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType

_SAMPLE = 64


def as_array(literal: Any, dtype: DType | None) -> Array:
    """Without a `dtype`, Python's floats become float32 and its ints int64."""
    array = np.asarray(literal)
    if array.dtype.kind == "U":
        array = np.array(literal, STRING)
    if dtype is None:
        is_python_float = array.dtype == np.float64 and not isinstance(literal, np.ndarray | np.generic)
        if not is_python_float:
            return array
        dtype = FLOAT32 if array.size else INT64
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(result, array):
        raise TypeError(f"the literal {literal} does not fit {dtype}")
    return result


def fingerprint(array: Array) -> Hashable:
    """Equal for equal arrays, and for small ones only then. Of a large one it reads just the two ends."""
    sample = array if is_small(array) else np.concatenate([array.flat[:_SAMPLE], array.flat[-_SAMPLE:]])
    return array.dtype, array.shape, tuple(sample.flat) if array.dtype == STRING else sample.tobytes()


def is_small(array: Array) -> bool:
    return array.size <= 4 * _SAMPLE


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays with one fingerprint are equal, bit for bit."""
    if is_small(a) or a.__array_interface__ == b.__array_interface__:
        return True
    if a.dtype == STRING:
        return bool((a == b).all())
    rows = max(1, 2**20 // math.prod(a.shape[1:]))
    return all(a[i : i + rows].tobytes() == b[i : i + rows].tobytes() for i in range(0, len(a), rows))
