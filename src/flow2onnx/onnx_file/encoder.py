"""A lowered model as the bytes of an ONNX file. The numbers are the fields of `onnx.proto`."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from flow2onnx.builder.schemas import Schema, schema_at
from flow2onnx.files import release_pages
from flow2onnx.ir import Graph, Model, Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import STRING, UNKNOWN, Array, DType, onnx_code
from flow2onnx.ir.graph import RawAttribute
from flow2onnx.ir.names import OMITTED, Names, dim_name
from flow2onnx.onnx_file import wire

_CHUNK_BYTES = 2**22
_SMALL_BYTES = 1024  # shape inference reads small constants, so they always stay in the file
_RELEASED_BYTES = 2**18  # after a weight of this size, its source leaves memory
_PAGE = 4096
# The lowest IR version that each opset may come with.
_IR_VERSIONS = {11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13}
_FLOAT, _INT, _TEXT, _TENSOR, _GRAPH, _FLOATS, _INTS, _TEXTS = range(1, 9)
# A foreign node of the standard domain that no rule may touch has that domain's other name in memory.
CARRIED_DOMAIN = "ai.onnx"
# A carried node that stands for one. Its `extra` is the SparseTensorProto.
SPARSE_INITIALIZER = "SparseInitializer"


@dataclass(frozen=True)
class External:
    """Weights go to a file of this name beside the model."""

    location: str


# "inputs" declares the weights as inputs instead: a skeleton that is quick to load.
Placement: TypeAlias = External | Literal["inputs"] | None


@dataclass
class Stream:
    """The bytes of a file. A weight is read, or computed, only while it is being written."""

    parts: list[bytes | Value] = field(default_factory=list)
    size: int = 0

    def append(self, part: bytes | Value) -> None:
        self.parts.append(part)
        self.size += len(part) if isinstance(part, bytes) else _byte_count(part)

    def chunks(self) -> Iterator[bytes | memoryview]:
        for part in self.parts:
            if isinstance(part, bytes):
                yield part
            else:
                yield from _array_chunks(part.array())
                if _byte_count(part) > _RELEASED_BYTES:
                    release_pages()

    def __bytes__(self) -> bytes:
        return b"".join(self.chunks())


@dataclass
class Encoded(Stream):
    external: Stream = field(default_factory=Stream)  # the content of the `External` file


def encode(model: Model, placement: Placement = None) -> Encoded:
    names, result, body = Names(model), Encoded(), Stream()
    body.append(_encode_graph(model, model.graph, names))
    weights = [(names.values[value], value) for value in model.graph.constants()]
    for name, value in weights + [(input.name, default) for input, default in model.input_defaults.items()]:
        head, size = (
            _tensor_head(value.dtype, value.static_shape or ()) + wire.text(8, name),
            _byte_count(value),
        )
        if size <= _SMALL_BYTES or value.dtype == STRING or is_packed(value.dtype):
            body.append(wire.message(5, encode_tensor(value.array()) + wire.text(8, name)))
        elif placement is None:
            head += wire.header(9, size)
            body.append(wire.header(5, len(head) + size) + head)
            body.append(value)
        elif isinstance(placement, External):
            result.external.append(bytes(-result.external.size % _PAGE))  # so that a runtime can map it
            entries = {"location": placement.location, "offset": result.external.size, "length": size}
            head += b"".join(
                wire.message(13, wire.text(1, k) + wire.text(2, str(v))) for k, v in entries.items()
            )
            body.append(wire.message(5, head + wire.integer(14, 1)))
            result.external.append(value)
        elif value in names.values and names.values[value] == name:
            body.append(wire.message(11, _value_info(name, value)))

    domains = {"": model.opset} | model.domains
    needed = max(version for opset, version in _IR_VERSIONS.items() if opset <= max(model.opset, 11))
    result.append(wire.integer(1, max(model.ir_version or needed, 4)))
    result.append(model.extra if model.is_foreign else wire.text(2, "flow2onnx"))
    result.append(b"".join(wire.message(8, wire.text(1, d) + wire.integer(2, v)) for d, v in domains.items()))
    result.append(wire.header(7, body.size))
    for part in body.parts:
        result.append(part)
    return result


def encode_tensor(array: Array) -> bytes:
    if is_packed(array.dtype):
        from onnx.numpy_helper import from_array

        return from_array(array).SerializeToString()
    head = _tensor_head(array.dtype, array.shape)
    if array.dtype == STRING:
        return head + b"".join(wire.text(6, item) for item in array.flat)
    return head + wire.message(9, array.tobytes())


def encode_tensor_type(value: Value, name_of: Callable[[Dim], str] | None = None, tensor: str = "") -> bytes:
    """A TypeProto. A symbolic dim is named by `name_of`, or else after `tensor`, or else not at all."""
    encoded = wire.integer(1, onnx_code(value.dtype))
    if value.known_shape is not None:
        dims = []
        for axis, dim in enumerate(value.shape):
            name = name_of(dim) if name_of else tensor and dim_name(dim, tensor, axis)
            dims.append(wire.integer(1, dim) if isinstance(dim, int) else wire.text(2, name) if name else b"")
        encoded += wire.message(2, b"".join(wire.message(1, dim) for dim in dims))
    return wire.message(1, encoded)


def encode_plain_node(node: Node, names: Mapping[Value, str], schema: Schema | None) -> bytes:
    """A NodeProto, but for its name and its subgraphs."""
    parts = [wire.text(1, names[value] if value else "") for value in node.inputs]
    parts += [wire.text(2, "" if v.name is OMITTED else names[v]) for v in node.outputs]
    parts += [
        wire.text(4, node.op),
        b"" if node.domain in ("", CARRIED_DOMAIN) else wire.text(7, node.domain),
    ]
    parts.append(node.extra)
    for name, value in sorted(node.attrs.items()):
        if isinstance(value, RawAttribute):
            parts.append(wire.message(5, value.encoded))
        elif not isinstance(value, Graph):
            kind = (schema and schema.attributes.get(name)) or _attribute_kind(value)
            parts.append(_attribute(name, kind, _attribute_body(kind, value)))
    return b"".join(parts)


def _encode_graph(model: Model, graph: Graph, names: Names) -> bytes:
    parts = []
    for node in graph.nodes:
        if (node.domain, node.op) == (CARRIED_DOMAIN, SPARSE_INITIALIZER):
            renaming = wire.message(1, wire.text(8, names.values[node.output]))
            parts.append(wire.message(15, node.extra + renaming))
            continue
        version = model.domains.get(node.domain, 0) if node.domain else model.opset
        encoded = encode_plain_node(node, names.values, schema_at(node.op, node.domain, version))
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                encoded += _attribute(name, _GRAPH, wire.message(6, _encode_graph(model, value, names)))
        parts.append(wire.message(1, encoded + wire.text(3, names.nodes[node])))
    is_main = graph is model.graph
    parts += [wire.text(2, "main" if is_main else "body"), graph.extra]
    for number, values in ((11, graph.inputs), (12, graph.outputs)):
        for value in values:
            name = names.values[value]
            declared = model.output_declarations.get(name, value) if is_main and number == 12 else value
            parts.append(wire.message(number, _value_info(name, declared, names_dims=is_main)))
    # No inference can find the types that a custom op gives.
    for value in (output for node in graph.nodes if _is_custom(node) for output in node.outputs):
        declared = model.output_declarations.get(value.name, value) if is_main else value
        if (declared.dtype is not UNKNOWN or declared.type_proto) and graph.sink not in value.consumers:
            parts.append(wire.message(13, _value_info(names.values[value], declared)))
    return b"".join(parts)


def _is_custom(node: Node) -> bool:
    domain = "" if node.domain == CARRIED_DOMAIN else node.domain
    return node.op != SPARSE_INITIALIZER and not schema_at(node.op, domain, 2**31)


def _value_info(name: str, value: Value, *, names_dims: bool = False) -> bytes:
    encoded = value.type_proto
    if not encoded and value.dtype is not UNKNOWN:
        encoded = encode_tensor_type(value, tensor=name if names_dims else "")
    return wire.text(1, name) + (wire.message(2, encoded) if encoded else b"") + value.extra


def _attribute(name: str, kind: int, body: bytes) -> bytes:
    return wire.message(5, wire.text(1, name) + body + wire.integer(20, kind))


def _attribute_kind(value: Any) -> int:
    if isinstance(value, tuple):
        return (
            max((_attribute_kind(item) for item in value), key=[_INT, _FLOAT, _TEXT].index, default=_INT) + 5
        )
    if isinstance(value, np.ndarray):
        return _TENSOR
    return _TEXT if isinstance(value, str | bytes) else _FLOAT if isinstance(value, float) else _INT


def _attribute_body(kind: int, value: Any) -> bytes:
    if kind == _TENSOR:
        return wire.message(5, encode_tensor(value))
    if isinstance(value, np.dtype):
        value = onnx_code(value)
    write: Any = {_FLOAT: wire.real, _INT: wire.integer, _TEXT: wire.text}[kind % 5]
    return b"".join(write(kind + 1, item) for item in (value if kind >= _FLOATS else [value]))


def _tensor_head(dtype: DType, shape: tuple[int, ...]) -> bytes:
    return b"".join(wire.integer(1, dim) for dim in shape) + wire.integer(2, onnx_code(dtype))


def is_packed(dtype: DType) -> bool:
    """Whether the file holds several elements in a byte."""
    return dtype.name.startswith(("int4", "uint4", "float4", "int2", "uint2", "float6"))


def _byte_count(value: Value) -> int:
    return math.prod(value.static_shape or ()) * value.dtype.itemsize


def _array_chunks(array: Array) -> Iterator[memoryview]:
    if array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from _array_chunks(array[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _array_chunks(array[start : start + rows])
