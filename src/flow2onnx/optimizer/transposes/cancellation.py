"""Transposes that go with no planning: neighbours merge, and a shape is read through them."""

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.reshape_rule import axis_groups
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import behind_transposes, inverse, is_stored, ranks_known

merge_transposes = Rules()


@merge_transposes.rule("Transpose")
def transpose_of_transpose(b: Builder, node: Node) -> Value | None:
    """Transpose(Transpose(x))  ->  Transpose(x), or x"""
    if not node[0].made_by("Transpose") or not ranks_known(node):
        return None
    root, perm = behind_transposes(node.output)
    return None if root is node[0] else b.transpose(root, perm)


@merge_transposes.rule("Shape", "Size")
def shape_of_transposed(b: Builder, node: Node) -> Value | None:
    """Shape(Transpose(x, perm))  ->  Gather(Shape(x), perm)"""
    inner = node[0].made_by("Transpose")
    if inner is None or "perm" not in inner.attrs:
        return None
    if node.op == "Size":
        return b.op("Size", inner[0])
    return b.gather(b.shape(inner[0]), inner.attrs["perm"][node.attrs.get("start") : node.attrs.get("end")])


@merge_transposes.rule("Transpose", *op_kinds.RESHAPES)
def stored_weight(b: Builder, node: Node) -> Value | None:
    """Transpose(DequantizeLinear(w))  ->  DequantizeLinear(w transposed), and so for Cast and reshapes"""
    widen, shape = node[0].node, node.output.static_shape
    if widen is None or shape is None or not is_stored(node[0]) or widen.attrs.get("block_size"):
        return None
    attrs = dict(widen.attrs)
    if widen.op == "DequantizeLinear" and widen[1].shape not in ((), (1,)):
        axis = attrs.get("axis", 1) % node[0].rank
        if node.op == "Transpose":
            attrs["axis"] = inverse(node.attrs["perm"])[axis]
        else:
            groups = axis_groups(node[0].shape, shape)
            sources, targets = next(group for group in groups if axis in group[0])
            matches = [target for target in targets if shape[target] == node[0].shape[axis]]
            if not matches or sum(node[0].shape[source] != 1 for source in sources) > 1:
                return None
            attrs["axis"] = matches[0]
    perm = node.attrs.get("perm", ())
    moved = b.transpose(widen[0], perm) if node.op == "Transpose" else b.reshape(widen[0], shape)
    return b.op(widen.op, moved, *widen.inputs[1:], **attrs)
