"""Encoding a lowered model as the bytes of an ONNX file.

`encode` is the entry point, and each function below it returns one encoded message or some of its fields.
`fields.py` explains how those are put together. Nodes are written just as they are, so the model must be
lowered: `targets.lower` must have rewritten it into the ops and forms that its opset has. What the importer
carried along in the `extra` of a model, graph, node or value is written back.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from flow2onnx.builder.constants import byte_size
from flow2onnx.builder.schemas import schema_at, versions
from flow2onnx.ir import Graph, Model, Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import STRING, UNKNOWN, Array, DType, onnx_code
from flow2onnx.ir.graph import RawAttribute
from flow2onnx.ir.names import OMITTED, UniqueNames, dim_name
from flow2onnx.onnx_file.fields import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    StringStringEntryProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)
from flow2onnx.onnx_file.streams import ByteStream, ExternalData, packed
from flow2onnx.version import __version__

# An imported node that no rule may touch gets this domain, which is ONNX's other name for the standard one.
CARRIED_DOMAIN = "ai.onnx"
# An imported sparse initializer is kept as a node of this op. Its `extra` is the SparseTensorProto.
SPARSE_INITIALIZER = "SparseInitializer"

_SMALL_BYTES = 1024  # shape inference reads small constants, so they always stay in the file
# The lowest IR version that a file may have, from each opset on.
_IR_VERSIONS = {11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13}
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input too
_SCALAR_FIELDS: dict[int, Callable[[Any], bytes]] = {
    AttributeProto.FLOAT: AttributeProto.f,
    AttributeProto.INT: AttributeProto.i,
    AttributeProto.STRING: AttributeProto.s,
}
_LIST_FIELDS: dict[int, Callable[[Any], bytes]] = {
    AttributeProto.FLOATS: AttributeProto.floats,
    AttributeProto.INTS: AttributeProto.ints,
    AttributeProto.STRINGS: AttributeProto.strings,
}


def encode(model: Model, placement: ExternalData | Literal["inputs"] | None = None) -> ByteStream:
    """Return the content of the model's ONNX file. `placement` says where the large weights go.

    By default they are in the file. With an `ExternalData` they are appended to that. With "inputs" they are
    left out and declared as inputs, which gives a skeleton of the model that is quick to load.
    """
    graph = _main_graph(model, placement)
    result = ByteStream()
    result.append(ModelProto.ir_version(_ir_version(model)))
    producer = ModelProto.producer_name("flow2onnx") + ModelProto.producer_version(__version__)
    result.append(model.extra if model.is_imported else producer)
    for key, text in model.metadata.items():
        result.append(
            ModelProto.metadata_props(StringStringEntryProto.key(key) + StringStringEntryProto.value(text))
        )
    for domain, version in ({"": model.opset} | model.domains).items():
        opset = OperatorSetIdProto.domain(domain) + OperatorSetIdProto.version(version)
        result.append(ModelProto.opset_import(opset))
    result.append(ModelProto.graph.header(graph.size))
    for part in graph.parts:
        result.append(part)
    return result


def _ir_version(model: Model) -> int:
    """Return an imported model's own IR version, or else the lowest that the opset allows.

    A runtime rejects a file whose IR version is newer than it knows, so the lowest is the most portable.
    """
    if model.ir_version:
        return max(model.ir_version, _OLDEST_IR_VERSION)
    allowed = [version for opset, version in _IR_VERSIONS.items() if opset <= model.opset]
    return max(allowed, default=min(_IR_VERSIONS.values()))


def _main_graph(model: Model, placement: ExternalData | Literal["inputs"] | None) -> ByteStream:
    """Return the main GraphProto. It holds the constants of all graphs, since a subgraph can read them."""
    names = UniqueNames(model)
    graph = ByteStream()
    graph.append(_graph(model, model.graph, names))
    constants = [(names.values[value], value) for value in model.graph.constants()]
    defaults = [(value.name, default) for value, default in model.input_defaults.items()]
    for name, value in constants + defaults:
        name_and_metadata = TensorProto.name(name) + _metadata(value)
        head = _tensor_head(value.dtype, value.static_shape or ()) + name_and_metadata
        size = byte_size(value)
        if size <= _SMALL_BYTES or value.dtype == STRING:
            graph.append(GraphProto.initializer(_tensor(value.array()) + name_and_metadata))
        elif placement is None:
            head += TensorProto.raw_data.header(size)
            graph.append(GraphProto.initializer.header(len(head) + size) + head)
            graph.append(value)  # the stream reads the weight only when the file is written
        elif isinstance(placement, ExternalData):
            reference = _reference(placement.location, placement.offset_of(value), size)
            graph.append(GraphProto.initializer(head + reference))
        elif names.values.get(value) == name:
            # The placement is "inputs". The test skips an input's default, as that input is declared already.
            graph.append(GraphProto.input(_value_info(name, value)))
    return graph


def _metadata(constant: Value) -> bytes:
    """Return the encoded doc string and metadata of the imported initializer that `constant` stands for.

    A folded weight has the name of the largest constant that it is computed from, and takes its metadata too.
    """
    if constant.extra or constant.folded_from is None:
        return constant.extra
    return _metadata(max(constant.folded_from.operands, key=byte_size))


def _graph(model: Model, graph: Graph, names: UniqueNames) -> bytes:
    """Return a GraphProto without its initializers. Only the main graph names its dynamic dims."""
    is_main = graph is model.graph
    declarations = model.output_declarations if is_main else {}
    dim_labels = model.dim_labels if is_main else None
    parts = [_node_field(model, node, names) for node in graph.nodes]
    parts += [GraphProto.name(model.name if is_main else "body"), graph.extra]
    for value in graph.inputs:
        parts.append(GraphProto.input(_value_info(names.values[value], value, dim_labels=dim_labels)))
    for value in graph.outputs:
        name = names.values[value]
        declared = declarations.get(name, value)
        parts.append(GraphProto.output(_value_info(name, declared, dim_labels=dim_labels)))
    for value, declared in _inner_declarations(graph, declarations):
        if graph.sink not in value.consumers:  # an output is declared already
            parts.append(GraphProto.value_info(_value_info(names.values[value], declared)))
    if is_main and model.declared_values:
        for value in (value for node in graph.nodes if not _is_custom(node) for value in node.outputs):
            if value in model.declared_values and graph.sink not in value.consumers:
                parts.append(
                    GraphProto.value_info(_value_info(names.values[value], value, dim_labels=dim_labels))
                )
    return b"".join(parts)


def _inner_declarations(graph: Graph, declarations: dict[str, Value]) -> list[tuple[Value, Value]]:
    """Return the computed values whose types the file must state, each with the value that has its type.

    Runtimes infer all other types themselves. `declarations` has what an imported file stated, by name.
    """
    result = []
    # No inference can find the types that a custom op gives.
    for node in filter(_is_custom, graph.nodes):
        for value in node.outputs:
            declared = declarations.get(value.name, value)
            if declared.dtype is not UNKNOWN or declared.type_proto:
                result.append((value, declared))
    # ONNX's checker rejects a Resize unless it knows how many sizes there are, which it may fail to infer.
    for sizes in dict.fromkeys(node.optional(3) for node in graph.nodes if node.op == "Resize"):
        if sizes is not None and sizes.node is not None and sizes.static_shape:
            result.append((sizes, sizes))
    return result


def _is_custom(node: Node) -> bool:
    """Tell whether ONNX has no schema for the node's op, at any opset."""
    domain = "" if node.domain == CARRIED_DOMAIN else node.domain
    return node.op != SPARSE_INITIALIZER and not versions(node.op, domain)


def _node_field(model: Model, node: Node, names: UniqueNames) -> bytes:
    """Return the field of a GraphProto that holds `node`."""
    if (node.domain, node.op) == (CARRIED_DOMAIN, SPARSE_INITIALIZER):
        # Protobuf merges a message field that comes twice, so this replaces just the name of the values.
        new_name = SparseTensorProto.values(TensorProto.name(names.values[node.output]))
        return GraphProto.sparse_initializer(node.extra + new_name)
    parts = [NodeProto.input(names.values[value] if value else "") for value in node.inputs]
    parts += [
        NodeProto.output("" if value.name is OMITTED else names.values[value]) for value in node.outputs
    ]
    parts += [NodeProto.name(names.nodes[node]), NodeProto.op_type(node.op), node.extra]
    if node.domain not in ("", CARRIED_DOMAIN):
        parts.append(NodeProto.domain(node.domain))
    schema = schema_at(node.op, node.domain, model.opset_of(node.domain))
    declared_types = schema.attributes if schema else {}
    for name, value in sorted(node.attrs.items()):
        if isinstance(value, RawAttribute):
            parts.append(NodeProto.attribute(value.encoded))
            continue
        attribute_type = declared_types.get(name) or _guessed_attribute_type(value)
        if attribute_type == AttributeProto.GRAPH:
            content = AttributeProto.g(_graph(model, value, names))
        else:
            content = _attribute_content(attribute_type, value)
        parts.append(
            NodeProto.attribute(AttributeProto.name(name) + content + AttributeProto.type(attribute_type))
        )
    return GraphProto.node(b"".join(parts))


def _guessed_attribute_type(value: object) -> int:
    """Return the type of an attribute that no schema describes, from its Python type.

    A list with a float in it is one of floats, and an empty list is one of ints.
    """
    if isinstance(value, tuple):
        item_types = set(map(_guessed_attribute_type, value))
        if not item_types <= _SCALAR_FIELDS.keys():
            raise ValueError(f"an attribute cannot be the list {value}")
        if AttributeProto.STRING in item_types:
            return AttributeProto.STRINGS
        return AttributeProto.FLOATS if AttributeProto.FLOAT in item_types else AttributeProto.INTS
    if isinstance(value, np.ndarray):
        return AttributeProto.TENSOR
    if isinstance(value, Graph):
        return AttributeProto.GRAPH
    if isinstance(value, str | bytes):
        return AttributeProto.STRING
    return AttributeProto.FLOAT if isinstance(value, float) else AttributeProto.INT


def _attribute_content(attribute_type: int, value: Any) -> bytes:
    """Return the fields of an AttributeProto that hold `value`, which is no graph.

    A dtype becomes its code.
    """
    if attribute_type == AttributeProto.TENSOR:
        return AttributeProto.t(_tensor(value))
    if attribute_type in _LIST_FIELDS:
        return b"".join(map(_LIST_FIELDS[attribute_type], value))
    if isinstance(value, np.dtype):
        value = onnx_code(value)
    return _SCALAR_FIELDS[attribute_type](value)


def _value_info(name: str, value: Value, *, dim_labels: Mapping[str, Dim] | None = None) -> bytes:
    """Return a ValueInfoProto that declares the type of `value` under this name, as far as it is known."""
    type_proto = value.type_proto
    if not type_proto and value.dtype is not UNKNOWN:
        type_proto = _tensor_type(value, name, dim_labels)
    encoded = ValueInfoProto.name(name)
    if type_proto:
        encoded += ValueInfoProto.type(type_proto)
    if not value.is_const:  # a constant's `extra` holds fields of a TensorProto
        encoded += value.extra
    return encoded


def _tensor_type(value: Value, name: str, dim_labels: Mapping[str, Dim] | None) -> bytes:
    """Return the TypeProto of a tensor. Its dynamic dims get names unless `dim_labels` is None."""
    encoded = TypeProto.Tensor.elem_type(onnx_code(value.dtype))
    if value.known_shape is not None:
        dims = []
        for axis, dim in enumerate(value.known_shape):
            if isinstance(dim, int):
                dims.append(TensorShapeProto.Dimension.dim_value(dim))
            elif dim_labels is not None and (label := dim_name(dim, name, axis, dim_labels)):
                dims.append(TensorShapeProto.Dimension.dim_param(label))
            else:
                dims.append(b"")
        encoded += TypeProto.Tensor.shape(b"".join(map(TensorShapeProto.dim, dims)))
    return TypeProto.tensor_type(encoded)


def _tensor(array: Array) -> bytes:
    """Return a nameless TensorProto that holds `array`."""
    head = _tensor_head(array.dtype, array.shape)
    if array.dtype == STRING:
        return head + b"".join(map(TensorProto.string_data, array.flat))
    return head + TensorProto.raw_data(packed(array).tobytes())


def _tensor_head(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """Return the fields of a TensorProto that state its shape and its element type."""
    return b"".join(map(TensorProto.dims, shape)) + TensorProto.data_type(onnx_code(dtype))


def _reference(location: str, offset: int, length: int) -> bytes:
    """Return the fields of a TensorProto that say where its external data is."""
    encoded = b""
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        entry = StringStringEntryProto.key(key) + StringStringEntryProto.value(str(value))
        encoded += TensorProto.external_data(entry)
    return encoded + TensorProto.data_location(TensorProto.EXTERNAL)
