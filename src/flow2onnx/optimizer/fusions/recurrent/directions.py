"""Backward layers, and two layers of opposite directions as one."""

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.builder.shape_rules import FAR
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.edits import remove_if_unused, replace_uses, sort_nodes
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import behind_transposes, depends_on, ranks_known

cancel_flips = Rules()
join_directions = Rules()

_RECURRENT = ("LSTM", "GRU", "RNN")
_PER_DIRECTION = ("activations", "activation_alpha", "activation_beta")
_LENGTHS = 4  # of the inputs: this one and the first serve both directions


def _flipped_axis(node: Node) -> int | None:
    """The axis that a Slice reverses, if that is all it does."""
    bounds = [value.ints() for value in node.operands[1:] if value.is_const]
    if len(bounds) != 4 or node[0].known_shape is None or bounds[0] != [-1] or bounds[3] != [-1]:
        return None
    return bounds[2][0] % node[0].rank if bounds[1][0] <= -FAR else None


def is_flipped(x: Value, axis: int) -> bool:
    source, perm = behind_transposes(x)
    node = source.made_by("Slice")
    return node is not None and _flipped_axis(node) == perm[axis]


def flipped(b: Builder, x: Value, axis: int) -> Value:
    source, perm = behind_transposes(x)
    if is_flipped(x, axis) and source.node:
        return b.transpose(source.node[0], perm)
    return b.slice(x, [-1], [-END], [axis], [-1])


@cancel_flips.rule("Slice")
def flip_of_flip(b: Builder, node: Node) -> Value | None:
    """x[::-1][::-1]  ->  x"""
    axis = _flipped_axis(node)
    return flipped(b, node[0], axis) if axis is not None and is_flipped(node[0], axis) else None


def pair_directions(b: Builder, graph: Graph) -> None:
    waiting: dict[tuple[object, ...], Node] = {}
    has_paired = False
    for node in list(graph.nodes):
        for subgraph in node.subgraphs:
            pair_directions(b, subgraph)
        direction = node.attrs.get("direction", "forward")
        if not node.output.made_by(*_RECURRENT) or direction == "bidirectional" or node.attrs.get("layout"):
            continue
        attrs = frozenset(item for item in node.attrs.items() if item[0] != "direction")
        key = node.op, node[0], node.optional(_LENGTHS), len(node.outputs), attrs
        other = waiting.pop((*key, direction != "forward"), None)
        if other is None or any(depends_on(value, {other}) for value in node.operands[1:]):
            waiting[*key, direction == "forward"] = node
        else:
            with b.inside(graph):
                _pair(b, *((node, other) if direction == "forward" else (other, node)))
            has_paired = True
    if has_paired:
        sort_nodes(graph)


def _pair(b: Builder, forward: Node, backward: Node) -> None:
    b.origin = forward.origin
    inputs: list[Value | None] = []
    for index in range(max(len(forward.inputs), len(backward.inputs))):
        parts = forward.optional(index), backward.optional(index)
        given = parts[0] or parts[1]
        if given and index not in (0, _LENGTHS):
            given = b.concat([part or b.expand(b.const(0, given.dtype), b.shape(given)) for part in parts], 0)
        inputs.append(given)
    attrs = {name: value * 2 if name in _PER_DIRECTION else value for name, value in forward.attrs.items()}
    outputs = b.ops(forward.op, len(forward.outputs), *inputs, **attrs | {"direction": "bidirectional"})
    for index, output in enumerate(outputs):
        for node, half in zip((forward, backward), b.ops("Split", 2, output, axis=int(index == 0))):
            replace_uses(node.outputs[index], half)
    remove_if_unused(forward)
    remove_if_unused(backward)


@join_directions.rule("Concat")
def both_directions(b: Builder, node: Node) -> Value | None:
    """Concat(forward, backward) where both = Split(LSTM(x))  ->  Reshape(Transpose(LSTM(x)))"""
    if len(node.inputs) != 2 or not ranks_known(node):
        return None
    (first, perm), (second, other_perm) = map(behind_transposes, node.operands)
    squeezes = [value.made_by("Squeeze") for value in (first, second)]
    halves = [squeeze[0] for squeeze in squeezes if squeeze and squeeze.attrs.get("axes") == (1,)]
    split = halves[0].made_by("Split") if halves else None
    if not split or split.outputs != halves or split.attrs["axis"] != 1 or not split[0].made_by(*_RECURRENT):
        return None
    if perm != other_perm or perm[node.attrs["axis"]] != 2:
        return None
    steps, _, batch, size = split[0].shape
    joined = b.reshape_to(b.transpose(split[0], [0, 2, 1, 3]), [steps, batch, 2 * size])
    return joined and b.transpose(joined, perm)
