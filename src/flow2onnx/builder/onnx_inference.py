"""ONNX's own inference, for the ops that have no rule of ours. Importing it takes over a second."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from flow2onnx.builder.schemas import Schema
from flow2onnx.builder.value_pool import ValuePool
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import UNKNOWN, from_onnx_code, onnx_code
from flow2onnx.ir.graph import RawAttribute
from flow2onnx.ir.names import OMITTED


def infer_with_onnx(b: ValuePool, node: Node, schema: Schema, *, shapes: bool) -> bool:
    if node.subgraphs or any(value.dtype is UNKNOWN and not value.type_proto for value in node.operands):
        return False
    names = {value: f"v{i}" for i, value in enumerate([*node.operands, *node.outputs])}
    symbols = {str(dim): dim for value in node.operands for dim in value.known_shape or ()}
    types = {names[value]: _certain_type(value) for value in node.operands}
    data = {
        names[value]: numpy_helper.from_array(value.array())
        for value in node.operands
        if value.is_const and not b.is_weight(value)
    }
    proto = _node_proto(node, names, schema)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, schema.since, node.domain), proto, types, data
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
        ValueError,
    ):
        return False

    def dim_of(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        is_static = dim.HasField("dim_value") and dim.dim_value >= 0
        return dim.dim_value if is_static else symbols.get(dim.dim_param) or b.unknown_dim()

    learned = False
    for output in node.outputs:
        inferred = found.get(names[output], onnx.TypeProto())
        if inferred.HasField("tensor_type"):
            output.dtype = from_onnx_code(inferred.tensor_type.elem_type)
            if shapes and inferred.tensor_type.HasField("shape"):
                learned |= output.refine(tuple(map(dim_of, inferred.tensor_type.shape.dim)))
        elif not output.type_proto:
            output.type_proto = _without_shapes(inferred).SerializeToString()
    return learned


def _node_proto(node: Node, names: dict[Value, str], schema: Schema) -> onnx.NodeProto:
    inputs = [names[value] if value else "" for value in node.inputs]
    outputs = ["" if value.name is OMITTED else names[value] for value in node.outputs]
    proto = helper.make_node(node.op, inputs, outputs, domain=schema.domain)
    for name, value in node.attrs.items():
        if isinstance(value, RawAttribute):
            proto.attribute.add().ParseFromString(value.encoded)
            continue
        kind = schema.attributes.get(name)
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        elif isinstance(value, np.dtype):
            value = onnx_code(value)
        elif kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return proto


def _certain_type(value: Value) -> onnx.TypeProto:
    if value.dtype is UNKNOWN:
        return _without_shapes(onnx.TypeProto.FromString(value.type_proto))
    dims = [dim if isinstance(dim, int) else str(dim) for dim in value.known_shape or ()]
    return helper.make_tensor_type_proto(onnx_code(value.dtype), None if value.known_shape is None else dims)


def _without_shapes(kind: onnx.TypeProto) -> onnx.TypeProto:
    """The shape of a sequence's elements holds only until the next insertion."""
    if kind.HasField("tensor_type"):
        kind.tensor_type.ClearField("shape")
    for holder in ("sequence_type", "optional_type"):
        if kind.HasField(holder):
            _without_shapes(getattr(kind, holder).elem_type)
    return kind
