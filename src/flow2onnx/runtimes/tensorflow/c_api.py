"""A session through TensorFlow's C API, which loads much faster than its Python package.

We call the shared library of the installed wheel with ctypes. The functions and constants here are those of
its headers c_api.h, tf_tensor.h and tf_tstring.h. Tensors are copied in and out, so that NumPy and
TensorFlow each free only their own memory.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from flow2onnx.runtimes import Array, Arrays

_STRING_SIZE = 24  # the bytes of a TF_TString
_CODES = {  # the TF_DataType of each NumPy type; "object" stands for strings
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "object": 7, "complex64": 8,
    "int64": 9, "bool": 10, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23,
    "bfloat16": 14, "float8_e5m2": 24, "float8_e4m3fn": 25, "int4": 29, "uint4": 30,
}  # fmt: skip
# Quantized types, such as qint8, come back as the plain integers that they store.
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
_DTYPES = {code: name for name, code in _CODES.items()} | _QUANTIZED

_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "TF_NewStatus": (_P,),
    "TF_GetCode": (c_int, _P),
    "TF_Message": (c_char_p, _P),
    "TF_LoadLibrary": (_P, c_char_p, _P),
    "TF_NewSessionOptions": (_P,),
    "TF_SetConfig": (None, _P, c_char_p, c_size_t, _P),
    "TF_NewDeprecatedSession": (_P, _P, _P),  # this kind takes a GraphDef without inferring its shapes
    "TF_DeleteDeprecatedSession": (None, _P, _P),
    "TF_ExtendGraph": (None, _P, c_char_p, c_size_t, _P),
    "TF_Run": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "TF_AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "TF_DeleteTensor": (None, _P),
    "TF_TensorData": (_P, _P),
    "TF_TensorType": (c_int, _P),
    "TF_NumDims": (c_int, _P),
    "TF_Dim": (c_int64, _P, c_int),
    "TF_StringInit": (None, _P),
    "TF_StringCopy": (None, _P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (_P, _P),
    "TF_StringGetSize": (c_size_t, _P),
}


def load(path: str) -> ctypes.CDLL:
    """Load TensorFlow's shared library, and declare the types of the functions that we call."""
    tf = ctypes.CDLL(path)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(tf, name)
        function.restype = result
        function.argtypes = arguments
    return tf


class Session:
    """A GraphDef in a session of the C API. `op_libraries` are the paths of libraries with custom ops."""

    def __init__(self, tf: ctypes.CDLL, graph_def: bytes, config: bytes, op_libraries: Sequence[str]) -> None:
        self._tf = tf
        self._status = tf.TF_NewStatus()
        for path in op_libraries:
            self._checked(tf.TF_LoadLibrary, os.fsencode(path))
        options = tf.TF_NewSessionOptions()
        self._checked(tf.TF_SetConfig, options, config, len(config))
        self._session = self._checked(tf.TF_NewDeprecatedSession, options)
        # TensorFlow holds the graph and its weights until it is told to delete them.
        weakref.finalize(self, tf.TF_DeleteDeprecatedSession, self._session, self._status).atexit = False
        self._checked(tf.TF_ExtendGraph, self._session, graph_def, len(graph_def))

    def run(self, feed: Arrays, fetches: Sequence[str], targets: Sequence[str]) -> list[Array]:
        """Compute the tensors `fetches`, and run the nodes `targets`. Strings are `bytes`."""
        inputs = (c_void_p * len(feed))(*map(self._to_tensor, feed.values()))
        outputs = (c_void_p * len(fetches))()
        try:
            self._checked(
                self._tf.TF_Run, self._session, None,  # no RunOptions
                _c_strings(list(feed)), inputs, len(feed),
                _c_strings(fetches), outputs, len(fetches),
                _c_strings(targets), len(targets), None,  # no RunMetadata
            )  # fmt: skip
            return [self._to_array(tensor) for tensor in filter(None, outputs)]
        finally:
            for tensor in filter(None, [*inputs, *outputs]):
                self._tf.TF_DeleteTensor(tensor)

    def _checked(self, function: Any, *arguments: object) -> Any:
        """Call a function whose last argument is a TF_Status, and raise the error that it reports there."""
        result = function(*arguments, self._status)
        if self._tf.TF_GetCode(self._status):
            raise RuntimeError(self._tf.TF_Message(self._status).decode(errors="replace"))
        return result

    def _to_tensor(self, array: Array) -> int:
        """Copy an array into a new TF_Tensor, which the caller must delete."""
        tf = self._tf
        is_text = array.dtype.hasobject
        size = array.size * _STRING_SIZE if is_text else array.nbytes
        dims = (c_int64 * array.ndim)(*array.shape)
        tensor: int = tf.TF_AllocateTensor(_CODES[array.dtype.name], dims, array.ndim, size)
        data = tf.TF_TensorData(tensor)
        if is_text:
            for n, text in enumerate(array.flat):
                tf.TF_StringInit(data + n * _STRING_SIZE)
                tf.TF_StringCopy(data + n * _STRING_SIZE, text, len(text))
        elif size:
            contiguous = np.ascontiguousarray(array)
            ctypes.memmove(data, contiguous.ctypes.data, size)
        return tensor

    def _to_array(self, tensor: int) -> Array:
        """Copy a TF_Tensor into a new array."""
        tf = self._tf
        if tf.TF_TensorType(tensor) not in _DTYPES:
            raise TypeError("it returns a type of tensor that NumPy lacks")
        shape = [tf.TF_Dim(tensor, axis) for axis in range(tf.TF_NumDims(tensor))]
        name = _DTYPES[tf.TF_TensorType(tensor)]
        if name not in np.sctypeDict:
            import ml_dtypes  # noqa: F401 (it teaches NumPy the narrow types)
        array = np.empty(shape, name)
        data = tf.TF_TensorData(tensor)
        if array.dtype.hasobject:
            for n in range(array.size):
                text = data + n * _STRING_SIZE
                array.flat[n] = ctypes.string_at(tf.TF_StringGetDataPointer(text), tf.TF_StringGetSize(text))
        elif array.size:
            ctypes.memmove(array.ctypes.data, data, array.nbytes)
        return array


def _c_strings(names: Sequence[str]) -> Any:
    """Return the names as a C array of strings."""
    return (c_char_p * len(names))(*(name.encode() for name in names))
