"""Element types, and the codes and names that ONNX has for them.

In memory an element type is a NumPy dtype, and a string tensor is an object array of `str`. The common types
are listed here, so that a conversion need not import `onnx`. Several functions are cached, because NumPy is
slow to give a dtype's name.
"""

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
# The type of a value that is no tensor, such as a sequence, or that an unknown op made.
UNKNOWN: DType = np.dtype([("unknown", "u1")])

# The position of a name is its code in ONNX's TensorProto.DataType.
_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 "
    "complex64 complex128 bfloat16"
).split()
_CODES = {name: code for code, name in enumerate(_NAMES)}
# The types that ONNX's op schemas name differently from NumPy.
_SCHEMA_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_NUMPY_NAMES = {schema: name for name, schema in _SCHEMA_NAMES.items()}


@cache
def onnx_code(dtype: DType) -> int:
    """Return the code of `dtype` in TensorProto.DataType, or refuse a type that ONNX lacks."""
    if dtype.name in _CODES:
        return _CODES[dtype.name]
    from onnx.helper import np_dtype_to_tensor_dtype

    try:
        return int(np_dtype_to_tensor_dtype(dtype))
    except ValueError:
        raise UnsupportedError(f"ONNX has no tensors of type {dtype}") from None


def from_onnx_code(code: int) -> DType:
    """Return the dtype for a code of TensorProto.DataType. NumPy itself has none from bfloat16 on."""
    if code == _CODES["undefined"]:
        return UNKNOWN
    if code < _CODES["bfloat16"]:
        return np.dtype(_NAMES[code])
    from onnx.helper import tensor_dtype_to_np_dtype

    return np.dtype(tensor_dtype_to_np_dtype(code))


@cache
def schema_name(dtype: DType) -> str:
    """Return the name that ONNX's op schemas use for `dtype`, such as "double" for float64."""
    name = dtype.name.replace("_", "")  # as in float8_e5m2
    return _SCHEMA_NAMES.get(name, name)


@cache
def from_schema_name(name: str) -> DType:
    """Return the dtype that ONNX's op schemas call `name`."""
    return np.dtype(_NUMPY_NAMES.get(name, name))


@cache
def is_float(dtype: DType) -> bool:
    """Tell whether `dtype` is one of NumPy's float types, or bfloat16, which NumPy does not count as one."""
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_packed(dtype: DType) -> bool:
    """Tell whether an ONNX file packs the elements of this type into less than a byte each."""
    return is_narrow(dtype) and dtype.name.startswith(("int4", "uint4", "float4", "int2", "uint2", "float6"))


def is_narrow(dtype: DType) -> bool:
    """Tell whether `dtype` is bfloat16, a float of 8 bits or fewer, or an integer of less than a byte.

    NumPy itself has none of these. The package ml_dtypes adds them.
    """
    return dtype.type.__module__.startswith("ml_dtypes")


def narrow_type(name: str) -> DType:
    """Return a narrow type by its name. Its package is slow to import, so that happens only here."""
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def wide_type(dtype: DType) -> DType:
    """Return the type that computes in place of a narrow one: float32, int8 or uint8. Any other stays."""
    if not is_narrow(dtype):
        return dtype
    if "float" in dtype.name:
        return FLOAT32
    return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)


def wide_array(array: Array) -> Array:
    """Return an array of a narrow type in its wide type. Any other array stays as it is."""
    return array.astype(wide_type(array.dtype)) if is_narrow(array.dtype) else array


def narrow_limits(dtype: DType) -> Any:
    """Return what `numpy.finfo` or `numpy.iinfo` would, for a narrow type."""
    import ml_dtypes

    limits: Any = ml_dtypes.finfo if wide_type(dtype) == FLOAT32 else ml_dtypes.iinfo
    return limits(dtype)


@cache
def bit_width(dtype: DType) -> int:
    """Return how many bits an element takes in an ONNX file."""
    return int(narrow_limits(dtype).bits) if is_packed(dtype) else 8 * dtype.itemsize
