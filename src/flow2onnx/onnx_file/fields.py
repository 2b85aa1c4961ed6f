"""The fields of `onnx.proto` that we write, each of which encodes its values in protobuf's wire format.

Writing the format ourselves lets a file be streamed, so that weights are never copied whole.
"""

import struct

_ONE_BYTE = [bytes([value]) for value in range(128)]
_VARINT, _LENGTH_DELIMITED, _FIXED_32 = 0, 2, 5  # the wire types


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return _ONE_BYTE[value]
    value &= 2**64 - 1
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


class IntField:
    def __init__(self, number: int) -> None:
        self.tag = varint(number << 3 | _VARINT)

    def __call__(self, value: int) -> bytes:
        return self.tag + varint(value)


class FloatField:
    def __init__(self, number: int) -> None:
        self.tag = varint(number << 3 | _FIXED_32)

    def __call__(self, value: float) -> bytes:
        return self.tag + struct.pack("<f", value)


class BytesField:
    """Holds text, bytes or an encoded message."""

    def __init__(self, number: int) -> None:
        self.tag = varint(number << 3 | _LENGTH_DELIMITED)

    def __call__(self, value: str | bytes) -> bytes:
        encoded = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
        return self.header(len(encoded)) + encoded

    def header(self, size: int) -> bytes:
        """What stands before `size` bytes of content."""
        return self.tag + varint(size)


class ModelProto:
    ir_version, producer_name, graph, opset_import = IntField(1), BytesField(2), BytesField(7), BytesField(8)


class OperatorSetIdProto:
    domain, version = BytesField(1), IntField(2)


class GraphProto:
    node, name, initializer, sparse_initializer = BytesField(1), BytesField(2), BytesField(5), BytesField(15)
    input, output, value_info = BytesField(11), BytesField(12), BytesField(13)


class NodeProto:
    input, output, name = BytesField(1), BytesField(2), BytesField(3)
    op_type, attribute, domain = BytesField(4), BytesField(5), BytesField(7)


class AttributeProto:
    name, type, t, g = BytesField(1), IntField(20), BytesField(5), BytesField(6)
    f, i, s = FloatField(2), IntField(3), BytesField(4)
    floats, ints, strings = FloatField(7), IntField(8), BytesField(9)


class TensorProto:
    dims, data_type, name = IntField(1), IntField(2), BytesField(8)
    string_data, raw_data = BytesField(6), BytesField(9)
    external_data, data_location = BytesField(13), IntField(14)


class SparseTensorProto:
    values = BytesField(1)


class StringStringEntryProto:
    key, value = BytesField(1), BytesField(2)


class ValueInfoProto:
    name, type = BytesField(1), BytesField(2)


class TypeProto:
    tensor_type = BytesField(1)

    class Tensor:
        elem_type, shape = IntField(1), BytesField(2)


class TensorShapeProto:
    dim = BytesField(1)

    class Dimension:
        dim_value, dim_param = IntField(1), BytesField(2)
