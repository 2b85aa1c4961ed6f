"""A standard node in the form that it has in memory, if the optimizer may be told what it is."""

from typing import Any

import numpy as np
import onnx

from flow2onnx.builder import Builder, canonical_forms, op_kinds
from flow2onnx.builder.schemas import Schema, schema_at
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, INT64, STRING, UNKNOWN, DType
from flow2onnx.onnx_file.importer.source import OnnxSource, element_type, text

_Attribute = onnx.AttributeProto
# An attribute at its default is dropped, or it would hide the node from a rule or from folding.
_DEFAULTS = {"allowzero": 0, "auto_pad": "NOTSET", "block_size": 0, "round_mode": "up", "saturate": 1}
_ORDINARY_TYPES = frozenset(
    "bfloat16 bool float16 float32 float64 int8 int16 int32 int64 object uint8 uint16 uint32 uint64".split()
)
_CONSTANT_TYPES = {"float": FLOAT32, "int": INT64, "string": STRING}


def standard_schema(b: Builder, op: str, domain: str) -> Schema | None:
    """None also where the installed onnx has a later version of the op than our table."""
    version = b.model.domains.get(domain, 0) if domain else b.opset
    schema = schema_at(op, domain, version)
    if schema is None or not onnx.defs.has(op, version, domain):
        return None
    return schema if onnx.defs.get_schema(op, version, domain).since_version == schema.since else None


def learn_dtypes(inputs: list[Value | None], schema: Schema) -> None:
    """A custom op's output has the type of the inputs that it must agree with."""
    typed = [(schema.input_type(i), value) for i, value in enumerate(inputs) if value and schema.inputs]
    known = {variable: value.dtype for variable, value in typed if value.dtype is not UNKNOWN}
    for variable, value in typed:
        if value.dtype is UNKNOWN and not value.type_proto:
            value.dtype = known.get(variable, UNKNOWN)


def plain_attributes(source: OnnxSource, proto: onnx.NodeProto, schema: Schema) -> dict[str, Any] | None:
    """None if one is not as the schema has it, or is more than numbers, text or a dense tensor."""
    attrs: dict[str, Any] = {}
    for attribute in proto.attribute:
        if schema.attributes.get(attribute.name) != attribute.type or attribute.ref_attr_name:
            return None
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case _Attribute.INT | _Attribute.FLOAT:
                attrs[attribute.name] = value
            case _Attribute.INTS | _Attribute.FLOATS:
                attrs[attribute.name] = tuple(value)
            case _Attribute.STRING:
                attrs[attribute.name] = text(value)
            case _Attribute.STRINGS:
                attrs[attribute.name] = tuple(map(text, value))
            case _Attribute.TENSOR:
                attrs[attribute.name] = source.array(value)
            case _:
                return None
    return attrs


def add_understood(b: Builder, node: Node, count: int) -> list[Value] | None:
    """None, with nothing added, for a form that the rules do not expect."""
    op, attrs = node.op, node.attrs
    if op == "Constant":
        ((name, value),) = attrs.items()
        return [b.const(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")))]
    node.attrs = attrs = {k: v for k, v in attrs.items() if k not in _DEFAULTS or _DEFAULTS[k] != v}
    if op == "CastLike":
        node.op, attrs["to"] = "Cast", node[1].dtype
        node.inputs.pop()
    elif op in ("BitCast", "Cast"):
        attrs["to"] = element_type(attrs["to"])
    elif op == "Resize":
        node.inputs[1:] = [v if v is None or v.known_shape != (0,) else None for v in node.inputs[1:]]
        if attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
            node.inputs[1] = None
    elif op == "Range":  # onnxruntime takes a list of one, but not once it can see that it is one
        node.inputs = [value if value.known_shape == () else b.reshape(value, []) for value in node.operands]
    elif op == "Transpose" and "perm" in attrs and node[0].known_shape is None:
        b.assume(node[0], [None] * len(attrs["perm"]))
    elif op in op_kinds.SOFTMAXES and b.opset < 13:
        attrs.setdefault("axis", 1)
    elif op == "Dropout" and count == 1 and _is_off(node.optional(2)):
        return [node[0]]
    if op in canonical_forms.MOVABLE_ATTRIBUTES and attrs.get("axes") == () and op != "Unsqueeze":
        del attrs["axes"]  # in a file, an empty list means all
    if not _is_expected(b, node, count):
        return None
    canonical_forms.normalize(node, count)
    return b.add(node)


def _is_off(flag: Value | None) -> bool:
    return flag is None or (flag.is_const and not flag.array().any())


def _is_expected(b: Builder, node: Node, count: int) -> bool:
    op, attrs = node.op, node.attrs
    types: list[DType] = [value.dtype for value in node.operands]
    types += [
        value.dtype if isinstance(value, np.ndarray) else value
        for value in attrs.values()
        if _has_type(value)
    ]
    if op in op_kinds.QUANTIZERS:
        return all(dtype is not UNKNOWN for dtype in types) and "block_size" not in attrs
    if any(dtype.name not in _ORDINARY_TYPES for dtype in types):
        return False
    if op in op_kinds.SOFTMAXES and b.opset < 13:
        # These flatten all from their axis on, and only the first two can be lowered from another axis.
        return op != "Hardmax" and attrs["axis"] in (-1, len(node[0].known_shape or ()) - 1)
    if op in ("BatchNormalization", "LayerNormalization", "MaxPool"):
        return count == 1 and not attrs.get("training_mode")
    return not op.startswith(("Optional", "Sequence", "SplitToSequence"))


def _has_type(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.dtype)
