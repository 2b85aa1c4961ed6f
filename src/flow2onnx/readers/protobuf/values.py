"""Decoding TensorFlow's element types, shapes, tensors and attributes from their protobuf messages.

The results are what the source graph holds: NumPy's types and arrays, tuples for shapes, and plain Python
values. Sizes in a file are checked before they are used, so damage gives a clear error. The readers of other
formats share the helpers for strings, shapes and varints.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.readers.filled_constants import FilledConstants
from flow2onnx.readers.protobuf.schema import DATA_TYPES, NARROW_DATA_TYPES, REFERENCE, Message
from flow2onnx.source.graph import RESOURCE, VARIANT, DType, FunctionRef, SourceShape

MAX_RANK = 32
_MAX_ELEMENTS = 2**48

# NumPy's names for the types that TensorFlow calls otherwise.
_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16", "STRING": "object"}
# The field of a TensorProto that lists the values of each type. The narrower integers all use `int_val`.
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "object": "string_val",
}


def _make_dtype(name: str) -> DType:
    """Return NumPy's type for one of TensorFlow's, given by its name in `DATA_TYPES`."""
    if name == "RESOURCE":
        return RESOURCE
    if name == "VARIANT":
        return VARIANT
    if name.startswith("Q"):
        # A quantized type such as QINT8 equals the plain integer type. The mark lets us write it back.
        return np.dtype(name[1:].lower(), metadata={"quantized": True})
    return np.dtype(_NUMPY_NAMES.get(name, name.lower()))


# The types that the package ml_dtypes adds to NumPy, by their numbers.
_ADDED_TYPES = {DATA_TYPES.index(name): name.lower() for name in ("BFLOAT16", *NARROW_DATA_TYPES)}
_DTYPES = {
    number: _make_dtype(name)
    for number, name in enumerate(DATA_TYPES)
    if name not in ("INVALID", "BFLOAT16", *NARROW_DATA_TYPES)
}


def decode_dtype(number: int) -> DType:
    """Return NumPy's type for TensorFlow's number of a type. A reference type counts as the type itself.

    bfloat16 and narrower types are not in the table, since their package is imported only on use.
    """
    base = number - REFERENCE if number > REFERENCE else number
    if base in _DTYPES:
        return _DTYPES[base]
    if base in _ADDED_TYPES:
        import ml_dtypes

        if scalar_type := getattr(ml_dtypes, _ADDED_TYPES[base], None):
            added: DType = np.dtype(scalar_type)
            return added
    if base == 0:
        raise ModelError("a dtype is missing: the model is damaged, so export it again")
    if 0 < base < len(DATA_TYPES):
        name = DATA_TYPES[base].lower()
        raise UnsupportedError(f"the dtype {name} is not supported: export the model with a wider one")
    raise UnsupportedError(
        f"the dtype number {number} is unknown, so the model is damaged or from a newer TensorFlow:"
        " export it again with a common dtype"
    )


def dtype_number(dtype: DType) -> int:
    """Return TensorFlow's number for a type. This is the inverse of `decode_dtype`."""
    for number, name in _ADDED_TYPES.items():
        if dtype.name == name:
            return number
    for number, known in _DTYPES.items():
        if known == dtype and known.metadata == dtype.metadata:
            return number
    raise UnsupportedError(f"TensorFlow has no dtype {dtype}")


def decode_text(data: bytes) -> str:
    """Return one of TensorFlow's strings as text. It may hold any bytes, and none are lost."""
    return data.decode("utf-8", "surrogateescape")


def decode_shape(shape: Message) -> SourceShape:
    """Return a TensorShapeProto as a tuple with None for each dynamic dim, or None for an unknown rank."""
    return None if shape.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def stored_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    """Return the shape of a tensor that has values. Refuse a negative dim, and an absurd rank or size."""
    shape = tuple(sizes)
    # Dims of 0 are left out of the product, so that they cannot hide absurd ones.
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ModelError(f"a tensor has the impossible shape {list(shape[:MAX_RANK])}: the model is damaged")
    return shape


def string_array(items: Iterable[bytes]) -> np.ndarray:
    """Return a vector of strings as the source graph holds it: an object array of `str`."""
    return np.array([decode_text(item) for item in items], object)


def read_only(array: np.ndarray) -> np.ndarray:
    """Protect an array against writes, and return it. All stages share a model's weights."""
    array.flags.writeable = False
    return array


def decode_tensor(tensor: Message, filled: FilledConstants | None = None) -> np.ndarray:
    """Return the values of a TensorProto as a read-only array.

    They are stored either as raw bytes, or in a list. The list may be short: its last value repeats to fill
    the shape, and an empty list stands for zeros. So [1, 2] with the shape [4] is [1, 2, 2, 2]. `filled`
    limits the total size of such tensors in one file.
    """
    dtype = decode_dtype(tensor.dtype)
    shape = stored_shape(dim.size for dim in tensor.tensor_shape.dim)
    size = math.prod(shape)
    content = tensor.tensor_content
    if dtype.names:  # a resource or a variant, whose content only TensorFlow understands
        values = np.zeros(1, dtype)
    elif not content:
        values = _listed_values(tensor, dtype)
    elif dtype.hasobject:
        values = _packed_strings(content, size)
    elif len(content) == size * dtype.itemsize:
        values = np.frombuffer(content, dtype)
    else:
        raise ModelError(f"a {dtype} tensor of shape {list(shape)} holds {len(content)} bytes: it is damaged")
    if len(values) >= size:
        return read_only(values[:size].reshape(shape))
    (filled or FilledConstants()).add(shape, dtype, "make it with tf.fill, or store it in a variable")
    if len(values) > 1:
        return read_only(np.pad(values, (0, size - len(values)), "edge").reshape(shape))
    fill = values if len(values) else np.full(1, "" if dtype.hasobject else 0, dtype)
    return np.broadcast_to(fill.reshape(()), shape)


def _listed_values(tensor: Message, dtype: DType) -> np.ndarray:
    """Return the values that a TensorProto lists in the field for its type, as a vector."""
    if dtype.name.startswith(("float8", "float4")):  # It lists a byte for each float.
        return np.frombuffer(tensor.float8_val, dtype)
    field = _VALUE_FIELDS.get(dtype.name, "int_val")
    listed = getattr(tensor, field)
    if dtype.hasobject:
        return string_array(listed)
    if field == "half_val":  # It lists the bits of each float as an integer.
        return np.array(listed, np.int32).astype(np.uint16).view(dtype)
    if dtype.kind == "c":  # The real and the imaginary parts alternate.
        return np.array(listed[: len(listed) // 2 * 2], np.finfo(dtype).dtype).view(dtype)
    return np.array(listed, np.int32).astype(dtype) if field == "int_val" else np.array(listed, dtype)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """Return the varint at `position`, and the position after it.

    A varint holds seven bits in each byte, the lowest first, and a byte's top bit says that another follows.
    So the bytes AC 02 are 0x2C + (2 << 7) = 300.
    """
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return number, position + count + 1
    raise ModelError("a number is cut short: the model is damaged, so download or export it again")


def read_lengths(data: bytes | memoryview, count: int) -> tuple[list[int], int]:
    """Return the `count` varints at the start of `data`, and the position after them."""
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(data, position)
        lengths.append(length)
    return lengths, position


def split_strings(data: bytes, lengths: list[int]) -> np.ndarray:
    """Cut `data` into a vector of strings that have these lengths in bytes."""
    if sum(lengths) != len(data):
        raise ModelError("a string tensor disagrees with its own lengths: the model is damaged")
    ends = np.cumsum(lengths).tolist()
    return string_array(data[end - length : end] for end, length in zip(ends, lengths))


def _packed_strings(content: bytes, count: int) -> np.ndarray:
    """Decode the raw content of a string tensor, which is all the lengths and then all the text."""
    lengths, start = read_lengths(content, count)
    return split_strings(content[start:], lengths)


# How to decode each field of an AttrValue. Its list has fields of the same names.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "i": int,
    "s": decode_text,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "tensor": decode_tensor,
    "func": lambda function: FunctionRef(function.name),
}
# The field for each type that an op's signature may declare, where the two names differ.
_FIELD_OF_TYPE = {"int": "i", "string": "s", "float": "f", "bool": "b"}


def decode_attribute(attribute: Message, declared: str = "", filled: FilledConstants | None = None) -> Any:
    """Return the value of an AttrValue, which is one item or a list of them.

    `declared` is the attribute's type in the op's signature, such as "list(int)", if that is known. A value
    of another type is refused here, so that handlers can rely on the types of their attributes.
    """
    kind = attribute.WhichOneof("kind")
    if declared and kind != "placeholder" and not _has_type(attribute, kind, declared):
        raise ModelError(f"an attribute is no {declared}: the model is damaged, so export it again")
    if kind in _DECODERS:
        return _decode_item(kind, getattr(attribute, kind), filled)
    if kind == "placeholder":
        raise UnsupportedError("a function is a template over its attributes: export the model again")
    return [
        _decode_item(field.name, item, filled)
        for field, items in attribute.list.ListFields()
        for item in items
    ]


def _has_type(attribute: Message, kind: str | None, declared: str) -> bool:
    """Tell whether an AttrValue, whose field `kind` is set, has the declared type. An empty list fits any."""
    item_type = declared.removeprefix("list(").removesuffix(")")
    expected = _FIELD_OF_TYPE.get(item_type, item_type)
    if item_type == declared:
        return kind == expected
    is_single_item = kind in _DECODERS
    return not is_single_item and all(field.name == expected for field, _ in attribute.list.ListFields())


def _decode_item(kind: str, item: Any, filled: FilledConstants | None) -> Any:
    """Decode an attribute's value, or one item of its list, from the field `kind`."""
    return decode_tensor(item, filled) if kind == "tensor" else _DECODERS[kind](item)
