"""The element type, shape and content of a node's outputs."""

from collections.abc import Sequence

import numpy as np

from flow2onnx.builder import move_rules, window_rules  # noqa: F401  (they register their rules)
from flow2onnx.builder.schemas import PRIVATE_DOMAIN, Schema
from flow2onnx.builder.shape_rules import RULES, PartialShape
from flow2onnx.builder.shape_values import infer_contents
from flow2onnx.builder.value_pool import ValuePool
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, UNKNOWN, DType, from_schema_name

_LABEL_TYPES = {f"values_{name}s": name for name in ("float", "int64", "string")}


def infer(b: ValuePool, node: Node, schema: Schema | None) -> bool:
    """Add to what is known of the outputs. Tells whether there was anything to add."""
    if node.op in ("If", "Loop") and not node.domain:
        return _infer_from_subgraphs(b, node)
    if schema is None and node.domain != PRIVATE_DOMAIN:
        return False
    rule = RULES.get(node.op)
    for index, output in enumerate(node.outputs):
        if output.dtype is UNKNOWN:
            output.dtype = _output_dtype(node, schema, index) if schema else node[0].dtype
    if rule is None or any(output.dtype is UNKNOWN for output in node.outputs):
        from flow2onnx.builder.onnx_inference import infer_with_onnx

        learned = schema is not None and infer_with_onnx(b, node, schema, shapes=rule is None)
        if rule is None:
            return learned
    learned = False
    for index, output in enumerate(node.outputs):
        try:
            shape = rule(node, index)
        except UnsupportedError:  # an input's rank is unknown
            continue
        learned |= output.refine(b.completed(shape))
    for output, content in zip(node.outputs, infer_contents(node) or ()):
        if any(element is not None for element in content.flat) and content.shape == output.known_shape:
            learned |= output.content is None or list(output.content.flat) != list(content.flat)
            output.content = content
    return learned


def common_shape(values: Sequence[Value]) -> PartialShape:
    """What is true of the shape whichever of `values` a tensor turns out to be."""
    shapes = [value.known_shape for value in values if value.known_shape is not None]
    if len(shapes) < len(values) or len({len(shape) for shape in shapes}) > 1:
        return None
    return [column[0] if len(set(column)) == 1 else None for column in zip(*shapes)]


def _output_dtype(node: Node, schema: Schema, index: int) -> DType:
    variable = schema.output_type(index)
    if node.op in ("BitCast", "Cast"):
        dtype: DType = node.attrs["to"]
        return dtype
    if node.op == "LabelEncoder" and (kinds := node.attrs.keys() & _LABEL_TYPES.keys()):
        return from_schema_name(_LABEL_TYPES[kinds.pop()])
    if node.op.startswith("Random") and isinstance(node.attrs.get("dtype", FLOAT32), np.dtype):
        drawn: DType = node.attrs.get("dtype", node[0].dtype if node.inputs else FLOAT32)
        return drawn
    if node.op == "ConstantOfShape":
        return node.attrs["value"].dtype if "value" in node.attrs else from_schema_name("float")
    if node.op in ("QuantizeLinear", "DequantizeLinear") and "output_dtype" not in node.attrs:
        like = node.optional(2 if node.op == "QuantizeLinear" else 1)
        return like.dtype if like else UNKNOWN
    if node.subgraphs:
        return UNKNOWN
    for i, value in enumerate(node.inputs):
        if value is not None and schema.input_type(i) == variable:
            return value.dtype
    allowed = schema.allowed[variable]
    return from_schema_name(*allowed) if len(allowed) == 1 else UNKNOWN


def _infer_from_subgraphs(b: ValuePool, node: Node) -> bool:
    learned = False
    for index, output in enumerate(node.outputs):
        if node.op == "If":
            sources = [branch.outputs[index] for branch in node.subgraphs]
            shape = common_shape(sources)
        else:
            sources = [node.attrs["body"].outputs[index + 1]]
            if index < len(node.inputs) - 2:
                # A symbol that the body made stands for another size in each round, but no such symbol
                # can be in the initial value's shape.
                shape = common_shape([*sources, node[index + 2]])
            elif (step := sources[0].known_shape) is not None:
                # After no round at all, onnxruntime knows only the dims that are plain ints.
                shape = [None, *(dim if isinstance(dim, int) else None for dim in step)]
            else:
                shape = None
        if output.dtype is UNKNOWN:
            output.dtype, output.type_proto = sources[0].dtype, sources[0].type_proto
        learned |= output.refine(b.completed(shape))
    return learned
