"""Keeping a model's weights ready for its many variants, without holding them in memory.

A variant is a copy of the model with some layers in a lower precision. A large weight from constant folding
is lazy: it is computed whenever it is read, and so anew for each variant. Here it is computed once. In a
large model the results go to a temporary file that is mapped into memory, as the source's own weights are.
They then take memory only while this process runs the model. `release_pages` frees that memory before a child
process needs it.
"""

from functools import partial

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.constants import byte_size
from flow2onnx.files import map_content
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, Array
from flow2onnx.onnx_file.streams import ExternalData

LARGE_MODEL_BYTES = 2**27  # from this size of the weights on, saving memory is worth some extra time
_SMALL_CONSTANT_BYTES = 2**16


def weight_bytes(b: Builder) -> int:
    """Return the size of all the model's constants."""
    return sum(map(byte_size, b.model.graph.constants()))


def make_weights_ready(b: Builder) -> None:
    """Compute each constant once, so that reading it later gives a contiguous array without any work."""
    is_large = weight_bytes(b) >= LARGE_MODEL_BYTES
    data, offsets = ExternalData(""), {}
    for constant in b.model.graph.constants():
        if is_large and _is_worth_mapping(constant):
            offsets[constant] = data.offset_of(constant)
        else:
            constant.load = partial(np.asarray, np.asarray(constant.array(), order="C"))
    if offsets:
        mapped = map_content(data.content.chunks())
        for constant, offset in offsets.items():
            array: Array = np.ndarray(constant.static_shape or (), constant.dtype, mapped, offset)
            constant.load = partial(np.asarray, array)


def _is_worth_mapping(constant: Value) -> bool:
    """Tell whether a constant is large, and would have to be computed or copied to be ready."""
    if byte_size(constant) <= _SMALL_CONSTANT_BYTES or constant.dtype not in (FLOAT32, FLOAT16):
        return False
    array = constant.array()  # a lazy constant gives a new array on each call
    return not (array.flags.c_contiguous and np.may_share_memory(array, constant.array()))
