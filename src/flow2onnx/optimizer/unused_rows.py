"""The rule that picks rows before the matrix products that would compute all of them.

A text classifier reads only the first token of its last layer, and a language model often only the last. The
layer's feed-forward part treats each token by itself, so it need not compute the others.

A *row* here is one position along the axis that a Gather or a Slice picks from, such as one token. That axis
is counted from the end, so that it has the same number in operands of different rank that broadcast.
"""

from collections import Counter
from collections.abc import Callable

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.formulas.attention import FUSED_ATTENTION
from flow2onnx.ir import Node, Value, dims
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, ranks_known

skip_unused_rows = Rules()

_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
_TYPICAL_SIZE = 1000  # is assumed for a dynamic dim, to tell which share of the rows a Slice keeps


@skip_unused_rows.rule("Gather", "Slice")
def pick_rows_first(b: Builder, node: Node) -> Value | None:
    """Move a Gather of one row, or a Slice of a few, in front of the matrix products that compute its input.

    (x + Relu(x @ A) @ B)[:, 0]  ->  y + Relu(y @ A) @ B,  with y = x[:, 0]
    """
    axis = _picked_axis(node)
    if axis is None or (node.op == "Slice" and _keeps_most_rows(node, axis)):
        return None
    layers = _from_the_first_product(_row_by_row(node[0], axis))
    if not layers:
        return None

    def pick(x: Value) -> Value:
        if node.op == "Gather":
            return b.gather(x, node[1], x.rank + axis)
        axes = b.const([x.rank + axis], node[1].dtype)  # in the type of the bounds, which may be int32
        return b.op("Slice", x, node[1], node[2], axes, *node.inputs[4:])

    return _built_on_picked_rows(b, layers, axis, pick)


def _picked_axis(node: Node) -> int | None:
    """Return the one axis that the node picks from, as a negative number, or None if the rule does not apply.

    It must not be the last axis, which holds the features that a product mixes.
    """
    # A product in front of a loop is computed once, and must not move into the loop's body.
    if not ranks_known(node) or node[0].rank < 3 or node[0].graph is not node.graph:
        return None
    if node.op == "Gather":
        axes = [node.attrs["axis"]] if node[1].rank == 0 else []
    else:
        axes = node[3].array().tolist() if node.optional(3) and node[3].is_const else []
    if len(axes) != 1 or node[0].shape[axes[0]] == 1:
        return None
    axis: int = axes[0] % node[0].rank - node[0].rank
    return axis if axis < -1 else None


def _keeps_most_rows(node: Node, axis: int) -> bool:
    """Tell whether a Slice is known to keep more than half of the rows, as x[:, 1:] and x[:, ::-1] do.

    Moving it would save little, and it might have to copy wider tensors, or several.
    """
    sizes = dict.fromkeys(dims.symbols_in(node[0].shape[axis]), _TYPICAL_SIZE)
    rows, kept = (dims.substituted(value.shape[axis], sizes) for value in (node[0], node.output))
    return isinstance(rows, int) and isinstance(kept, int) and 2 * kept > rows


def _row_by_row(last: Value, axis: int) -> list[Node]:
    """Return the nodes that treat each row by itself and serve only to compute `last`, in running order.

    The search goes backwards, and takes a node only once it has taken all the consumers of that node.
    """
    found: list[Node] = []
    uses = Counter([last])  # how often each value is read by the picking node and by those in `found`
    pending = [last]
    while pending:
        value = pending.pop()
        node = value.node
        if node is None or node.graph is not last.graph or uses[value] < len(value.consumers):
            continue
        if _keeps_rows_apart(node, axis):
            found.append(node)
            operands = _row_operands(node, axis)
            uses.update(operands)
            pending += [each for each in dict.fromkeys(operands) if uses[each] == len(each.consumers)]
    return found[::-1]


def _keeps_rows_apart(node: Node, axis: int) -> bool:
    """Tell whether each row of the node's result, along `axis`, comes from that row of its operands alone."""
    if not node.is_known or len(node.outputs) != 1 or not ranks_known(node):
        return False
    if node.op == "MatMul":
        # The product behind attention's merged heads keeps all its rows. It is part of the pattern by which
        # runtimes find attention, and they would not fuse that with a Gather or a Slice inside it.
        follows_attention = node[0].made_by(FUSED_ATTENTION, "Reshape", "Transpose") is not None
        return node[1].is_const and node[1].rank == 2 and not follows_attention
    if node.op in _NORMALIZATIONS:
        is_per_row = node.attrs["axis"] % node[0].rank == node[0].rank - 1
        return is_per_row and constant_parameters(node) and _row_operands(node, axis) == [node[0]]
    rows = node.output.shape[axis]
    return node.op in op_kinds.ELEMENTWISE and all(x.shape[axis] == rows for x in _row_operands(node, axis))


def _row_operands(node: Node, axis: int) -> list[Value]:
    """Return the operands that have rows along the axis. A product's weights and a bias vector have none."""
    return [node[0]] if node.op == "MatMul" else [x for x in node.operands if x.rank >= -axis]


def _from_the_first_product(nodes: list[Node]) -> list[Node]:
    """Return the products among the nodes, and the nodes that depend on one. The others cost too little."""
    chosen: set[Node] = set()
    for node in nodes:
        if node.op == "MatMul" or any(value.node in chosen for value in node.operands):
            chosen.add(node)
    return [node for node in nodes if node in chosen]


def _built_on_picked_rows(b: Builder, nodes: list[Node], axis: int, pick: Callable[[Value], Value]) -> Value:
    """Build the nodes anew on the picked rows of what they read, and return the result of the last."""
    picked: dict[Value, Value] = {}
    for node in nodes:
        b.origin = node.origin
        with_rows = _row_operands(node, axis)
        picked |= {value: pick(value) for value in with_rows if value not in picked}
        inputs = [picked[value] if value in with_rows else value for value in node.inputs]
        attrs = node.attrs_with(axis=picked[node[0]].rank - 1) if node.op in _NORMALIZATIONS else node.attrs
        picked[node.output] = b.op(node.op, *inputs, **attrs)
    return picked[nodes[-1].output]
