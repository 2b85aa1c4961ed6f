"""Finding the layers that can run on integers.

A layer is one node, or a node and the Relu or Clip behind it, since runtimes fuse those two. It is
represented by its last node, and `main_node` gives its first.
"""

from collections.abc import Collection

from flow2onnx.builder import op_kinds
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.precision.scheme import stored
from flow2onnx.precision.weights import channel_axis, is_plain_product, is_quantizable

WEIGHTED = ("Conv", "Gemm", "MatMul")
# These links have integer kernels too, and spare the weighted layers around them a detour through float32.
_LINKS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
# These make no new values, so their result keeps the quantization parameters of their input.
_MOVES = op_kinds.RESHAPES | {"MaxPool", "Slice", "Transpose"}


def integer_layers(graph: Graph, excluded: Collection[Node]) -> list[Node]:
    """Return the products with stored weights, and the links that lie between such products.

    A pass forwards takes each link whose inputs are all quantized. A pass backwards then drops the links that
    lead to no product, since those would add error and spare nothing.
    """
    layers: list[Node] = []
    rounded: set[Value] = set()
    for node in graph.nodes:
        if node.domain or not node.outputs or node.output.dtype != FLOAT32 or node in excluded:
            continue
        is_link = node.op in _LINKS and all(before_moves(value) in rounded for value in node.operands)
        if is_link or is_integer_product(node):
            layers.append(_last_node(node))
            if rounds_its_result(layers[-1]):
                rounded.add(layers[-1].output)
    wanted: set[Value] = set()
    useful = []
    for layer in reversed(layers):
        if main_node(layer).op in WEIGHTED or layer.output in wanted:
            useful.append(layer)
            wanted.update(map(before_moves, activations_of(layer)))
    return useful[::-1]


def main_node(layer: Node) -> Node:
    """Return the node in front of a layer's Relu or Clip, or the layer itself if it is a single node."""
    source = layer[0].node if layer.op in ("Relu", "Clip") else None
    is_fused = source is not None and source.graph is layer.graph and len(layer[0].consumers) == 1
    return source if source and is_fused else layer


def activations_of(layer: Node) -> list[Value]:
    """Return the tensors that the layer reads in 8 bits."""
    node = main_node(layer)
    return [node[0]] if node.op in WEIGHTED else node.operands


def rounds_its_result(layer: Node) -> bool:
    """Tell whether the layer's result is quantized.

    The integer kernels of Gemm and MatMul can give floats, which spares the logits a rounding.
    """
    return main_node(layer).op not in ("Gemm", "MatMul")


def rectified_with(x: Value) -> Value | None:
    """Return `other` if nothing reads `x` but Relu(x + other), and both have the shape of their sum."""
    if len(x.consumers) != 1 or (add := x.consumers[0]).op != "Add" or _last_node(add).op != "Relu":
        return None
    other = add[1] if x is add[0] else add[0]
    return other if x.known_shape is not None and x.known_shape == other.known_shape else None


def before_moves(value: Value) -> Value:
    """Follow a tensor back through the ops that only move or pick its elements."""
    while (move := value.made_by(*_MOVES)) and value is move.output:
        value = move[0]
    return value


def readers_behind_moves(value: Value) -> set[Node]:
    """Return the nodes that read a tensor, directly or behind ops that only move or pick its elements."""
    readers, values = set(), [value]
    while values:
        for user in values.pop().consumers:
            if user.is_known and user.op in _MOVES:
                values.append(user.output)
            else:
                readers.add(user)
    return readers


def is_integer_product(node: Node) -> bool:
    """Tell whether the node multiplies an activation with stored weights, as an integer kernel can."""
    if node.op not in WEIGHTED or not is_plain_product(node) or not is_quantizable(node[1]):
        return False
    if node.op != "Conv" and node[1].rank != 2:
        return False
    bias, channels = node.optional(2), node[1].shape[channel_axis(node, 1)]
    return bias is None or (stored(bias) is not None and bias.known_shape == (channels,))


def _last_node(node: Node) -> Node:
    """Return the Relu or the constant Clip that alone reads the node's result, or else the node."""
    for user in node.output.consumers[:1]:
        if user.is_known and main_node(user) is node and all(v.is_const for v in user.operands[1:]):
            return user
    return node
