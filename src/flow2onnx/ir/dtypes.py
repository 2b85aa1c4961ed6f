"""Element types. They are NumPy's; a string tensor is an object array of `str`."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from flow2onnx.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(bool)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)
# Of a value that is no tensor, such as a sequence, or that an unknown op made.
UNKNOWN: DType = np.dtype([("unknown", "u1")])

# In the order of ONNX's TensorProto.DataType.
_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 "
    "complex64 complex128 bfloat16"
).split()
_CODES = {name: code for code, name in enumerate(_NAMES)}
_SCHEMA_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_NUMPY_NAMES = {schema: name for name, schema in _SCHEMA_NAMES.items()}


@cache  # NumPy is slow to give a name
def onnx_code(dtype: DType) -> int:
    if dtype.name in _CODES:
        return _CODES[dtype.name]
    from onnx.helper import np_dtype_to_tensor_dtype

    try:
        return int(np_dtype_to_tensor_dtype(dtype))
    except ValueError:
        raise UnsupportedError(f"ONNX has no tensors of type {dtype}") from None


def from_onnx_code(code: int) -> DType:
    if code < _CODES["bfloat16"]:
        return np.dtype(_NAMES[code]) if code else UNKNOWN
    from onnx.helper import tensor_dtype_to_np_dtype

    return np.dtype(tensor_dtype_to_np_dtype(code))


@cache
def schema_name(dtype: DType) -> str:
    """The name that ONNX's op schemas use."""
    name = dtype.name
    return _SCHEMA_NAMES.get(name, name)


@cache
def from_schema_name(name: str) -> DType:
    return np.dtype(_NUMPY_NAMES.get(name, name))


@cache
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"
