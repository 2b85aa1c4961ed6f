"""A session of TensorFlow through its C API, which loads in a sixth of the time of `import tensorflow`."""

import ctypes
import importlib
import importlib.util
import math
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.verify.runners import Array, Arrays
from flow2onnx.verify.runners.child_process import Missing, RunError

_STRING_SIZE = 24  # of a TF_TString
_CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "object": 7, "complex64": 8,
    "int64": 9, "bool": 10, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip
_QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
_DTYPES = {code: name for name, code in _CODES.items()} | _QUANTIZED

# A ConfigProto with allow_soft_placement, and with graph_options that inline functions but turn off every
# optimizer: those take longer than our few runs, and the reference should be the graph as it stands.
_CONFIG = bytes.fromhex("3801 5214 1a0d 18ffffffffffffffffff01 2001 5203 980101")

_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "NewStatus": (_P,),
    "GetCode": (c_int, _P),
    "Message": (c_char_p, _P),
    "LoadLibrary": (_P, c_char_p, _P),
    "NewSessionOptions": (_P,),
    "SetConfig": (None, _P, c_char_p, c_size_t, _P),
    "NewDeprecatedSession": (_P, _P, _P),
    "ExtendGraph": (None, _P, c_char_p, c_size_t, _P),
    "Run": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "DeleteTensor": (None, _P),
    "TensorData": (_P, _P),
    "TensorType": (c_int, _P),
    "NumDims": (c_int, _P),
    "Dim": (c_int64, _P, c_int),
    "StringInit": (None, _P),
    "StringCopy": (None, _P, c_char_p, c_size_t),
    "StringGetDataPointer": (_P, _P),
    "StringGetSize": (c_size_t, _P),
}


@dataclass(frozen=True)
class Program:
    """A GraphDef and how to run it. Tensors are spelled `node:0`."""

    graph_def: bytes
    inputs: Mapping[str, str]  # the tensor of each name
    outputs: Mapping[str, str]
    steps: Sequence[Sequence[str]] = ()  # nodes to run once, one group after the other
    paths: Mapping[str, str] | None = None  # the file names that some tensors are fed


@cache
def library() -> ctypes.CDLL:
    package = importlib.util.find_spec("tensorflow")
    if package is None or not package.submodule_search_locations:
        raise Missing("TensorFlow is not installed: pip install tensorflow")
    files = sorted(Path(package.submodule_search_locations[0]).glob("libtensorflow_cc.*"))
    # Where there is no such file, the package's own extension module leads to the same functions.
    path = (
        files[0]
        if files
        else importlib.import_module("tensorflow.python._pywrap_tensorflow_internal").__file__
    )
    loaded = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, f"TF_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


class TensorFlowRunner:
    def __init__(self, program: Program, op_libraries: Sequence[str] = ()) -> None:
        tf = library()
        self._inputs, self._outputs = program.inputs, program.outputs
        self._status = tf.TF_NewStatus()
        for path in op_libraries:
            self._checked(tf.TF_LoadLibrary, path.encode())
        options = tf.TF_NewSessionOptions()
        self._checked(tf.TF_SetConfig, options, _CONFIG, len(_CONFIG))
        self._session = self._checked(tf.TF_NewDeprecatedSession, options)
        self._checked(tf.TF_ExtendGraph, self._session, program.graph_def, len(program.graph_def))
        self._paths = {tensor: np.array(path, object) for tensor, path in (program.paths or {}).items()}
        for targets in program.steps:
            self.evaluate({}, [], targets)

    def run(self, feed: Arrays) -> Arrays:
        tensors = {self._inputs[name]: array for name, array in feed.items()}
        results = self.evaluate(tensors, list(dict.fromkeys(self._outputs.values())))
        return {name: results[tensor] for name, tensor in self._outputs.items()}

    def evaluate(self, feed: Arrays, fetches: Sequence[str], targets: Sequence[str] = ()) -> Arrays:
        """Any tensors of the graph, given any others."""
        tf, feed = library(), self._paths | feed
        inputs = (c_void_p * len(feed))(*map(_to_tensor, feed.values()))
        outputs = (c_void_p * len(fetches))()
        try:
            self._checked(
                tf.TF_Run, self._session, None,
                _texts(list(feed)), inputs, len(feed),
                _texts(fetches), outputs, len(fetches),
                _texts(targets), len(targets), None,
            )  # fmt: skip
            return dict(zip(fetches, map(_to_array, outputs)))
        finally:
            for tensor in filter(None, [*inputs, *outputs]):
                tf.TF_DeleteTensor(tensor)

    def _checked(self, function: Any, *arguments: object) -> Any:
        result = function(*arguments, self._status)
        if library().TF_GetCode(self._status):
            raise RuntimeError(library().TF_Message(self._status).decode(errors="replace"))
        return result


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _texts(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*map(_encoded, texts))


def _to_tensor(array: Array) -> int:
    tf, is_text = library(), array.dtype.hasobject
    size = array.size * _STRING_SIZE if is_text else array.nbytes
    dims = (c_int64 * array.ndim)(*array.shape)
    tensor: int = tf.TF_AllocateTensor(_CODES[array.dtype.name], dims, array.ndim, size)
    data = tf.TF_TensorData(tensor)
    if is_text:
        for n, text in enumerate(map(_encoded, array.flat)):
            tf.TF_StringInit(data + n * _STRING_SIZE)
            tf.TF_StringCopy(data + n * _STRING_SIZE, text, len(text))
    elif size:
        ctypes.memmove(data, array.tobytes(), size)
    return tensor


def _to_array(tensor: int) -> Array:
    tf = library()
    if tf.TF_TensorType(tensor) not in _DTYPES:
        raise RunError("it returns a type of tensor that NumPy lacks")
    shape = [tf.TF_Dim(tensor, axis) for axis in range(tf.TF_NumDims(tensor))]
    array, data = np.empty(shape, _DTYPES[tf.TF_TensorType(tensor)]), tf.TF_TensorData(tensor)
    if array.dtype.hasobject:
        for n in range(math.prod(shape)):
            string = data + n * _STRING_SIZE
            content = ctypes.string_at(tf.TF_StringGetDataPointer(string), tf.TF_StringGetSize(string))
            array.flat[n] = content.decode(errors="surrogateescape")
    elif array.size:
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
    return array
