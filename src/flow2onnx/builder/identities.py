"""Single nodes that change nothing, such as a Cast to the same type. Longer patterns are for rules."""

from collections.abc import Callable

from flow2onnx.builder.reshape_rule import constant_target
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Shape


def equal_value(node: Node) -> Value | None:
    """Another value that equals the node's only output. The output's shape is already inferred."""
    if node.op in _CHANGES_NOTHING and _CHANGES_NOTHING[node.op](node):
        return node[0]
    if node.op == "Reshape" and (shape := node.output.known_shape) is not None:
        return _with_constant_target(node, shape)
    return None


def _with_constant_target(node: Node, shape: Shape) -> Value | None:
    given = elements(node[1])
    if given is None or None in given:
        return None
    target = constant_target(node[0].known_shape, shape, may_infer=-1 in given)
    if target is None or (target == given and not node.attrs):
        return None
    return node[0].builder.op("Reshape", node[0], target)


def _keeps_shape(node: Node) -> bool:
    return node[0].known_shape is not None and node[0].known_shape == node.output.known_shape


def _is_whole_slice(node: Node) -> bool:
    steps = node.optional(4)
    return _keeps_shape(node) and (steps is None or set(elements(steps) or [None]) == {1})


_WITH_AXES = ["ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Squeeze", "Unsqueeze"]
_CHANGES_NOTHING: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(["Expand", "Flatten", "Reshape", "Tile"], _keeps_shape),
    **dict.fromkeys(["Concat", "Max", "Mean", "Min", "Sum"], lambda node: len(node.inputs) == 1),
    **dict.fromkeys(_WITH_AXES, lambda node: node.attrs.get("axes") == ()),
    "Cast": lambda node: node[0].dtype == node.attrs["to"],
    "Identity": lambda node: True,
    "Pad": lambda node: set(elements(node[1]) or [None]) == {0},
    "Slice": _is_whole_slice,
    "Split": lambda node: True,
    "Transpose": lambda node: "perm" in node.attrs and list(node.attrs["perm"]) == sorted(node.attrs["perm"]),
}
