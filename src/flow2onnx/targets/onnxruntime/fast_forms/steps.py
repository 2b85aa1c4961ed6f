"""Rules for the step of a language model, which spends much of its time on starting small nodes.

One token is so little work that each node's fixed cost counts, and a small product runs on a single thread.
So here fewer and larger nodes pay, although they do not for a whole text.
"""

from typing import Any

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.ir.edits import replace_uses, sort_nodes
from flow2onnx.rewrite import ANY_OP, Rules
from flow2onnx.rewrite.patterns import ranks_known, sole
from flow2onnx.targets.onnxruntime.group_query_attention import GROUP_QUERY_ATTENTION
from flow2onnx.targets.onnxruntime.own_ops import DOMAIN, own_op, own_ops

_with_fewer_nodes = Rules()
_rotating_once = Rules()


def speed_up_step(b: Builder) -> None:
    """Apply the rules. Each also redirects the readers of other nodes, so the order has to be restored."""
    for rules in (_with_fewer_nodes, _rotating_once):
        rules(b)
        sort_nodes(b.model.graph)


@_with_fewer_nodes.rule("RMSNormalization")
def normalized_residual(b: Builder, node: Node) -> Value | None:
    """Compute a residual sum and its normalization in one node, which gives both.

    RMSNormalization(x + y)  ->  SkipSimplifiedLayerNormalization(x, y)
    """
    add, scale = node[0].made_by("Add"), node[1]
    if add is None or node.output.dtype != FLOAT32 or not ranks_known(add) or not scale.is_const:
        return None
    shape = add.output.shape
    is_over_features = len(shape) == 3 and node.attrs["axis"] == 2 and scale.shape == shape[2:]
    if not is_over_features or any(x.shape != shape for x in add.operands):
        return None
    shapes = [shape, (*shape[:2], 1), (*shape[:2], 1), shape]  # the two in the middle are for training
    inputs, epsilon = [*add.operands, scale], node.attrs.get("epsilon", 1e-5)
    normalized, _, _, total = own_ops(
        b, "SkipSimplifiedLayerNormalization", inputs, FLOAT32, shapes, epsilon=epsilon
    )
    replace_uses(add.output, total)  # which leaves `node` reading `total` until it is removed
    return normalized


@_with_fewer_nodes.rule(ANY_OP)
def sibling_products(b: Builder, node: Node) -> Value | None:
    """Compute the products of one tensor with several weights as one, as those for q, k and v.

    x @ W1, x @ W2  ->  Split(x @ [W1 W2])
    """
    kind = _kind_of_product(node)
    siblings = [each for each in node[0].consumers if _kind_of_product(each) == kind] if kind else []
    if len(siblings) < 2:
        return None
    x, widths = node[0], [typical(each.output.shape[-1]) for each in siblings]
    if node.op == "MatMul":
        joined = x @ _joined(b, [each[1] for each in siblings], axis=1)
    else:
        weights = [_joined(b, [each[index] for each in siblings], axis=0) for index in (1, 2)]
        shape = (*x.shape[:-1], sum(widths))
        joined = own_op(b, node.op, [x, *weights], FLOAT32, shape, **node.attrs_with(N=sum(widths)))
    parts = dict(zip(siblings, b.ops("Split", len(siblings), joined, axis=x.rank - 1, split=widths)))
    for sibling in siblings:
        if sibling is not node:
            replace_uses(sibling.output, parts[sibling])
    return parts[node]


def _kind_of_product(node: Node) -> tuple[object, ...] | None:
    """Return what two products must have in common to be merged, or None if this is no such product.

    Its weights must be its own. Those of a tied embedding would be stored a second time.
    """
    is_in_blocks = (node.op, node.domain) == ("MatMulNBits", DOMAIN)
    if not (is_in_blocks or (node.op, node.domain) == ("MatMul", "")) or not ranks_known(node):
        return None
    weights = [_before_cast(each) for each in node.operands[1:]]
    is_own = all(each.is_const and len(each.consumers) == 1 for each in weights)
    is_matrix = is_in_blocks or weights[0].rank == 2
    if not is_own or not is_matrix or node.output.dtype != FLOAT32 or not node.output.consumers:
        return None
    return node.op, node.attrs.get("bits"), node.attrs.get("block_size"), *(each.dtype for each in weights)


def _before_cast(weight: Value) -> Value:
    """Return the constant that a weight is stored as, which for scales may be float16."""
    cast = weight.made_by("Cast")
    return cast[0] if cast else weight


def _joined(b: Builder, weights: list[Value], axis: int) -> Value:
    """Return weights joined along an axis, and still stored in the type that they were stored in."""
    stored = [_before_cast(each) for each in weights]
    shape = list(stored[0].shape)
    shape[axis] = sum(typical(each.shape[axis]) for each in stored)
    joined = b.computed(_concatenated, stored, stored[0].dtype, tuple(shape), axis)
    return b.cast(joined, weights[0].dtype)


def _concatenated(*arrays_and_axis: Any) -> Array:
    *arrays, axis = arrays_and_axis
    return np.concatenate(arrays, axis)


@_rotating_once.rule(ANY_OP)
def queries_and_keys_together(b: Builder, node: Node) -> list[Value] | None:
    """Rotate the queries and the keys in one node if one product gives just those two.

    GroupQueryAttention(Rotary(q), Rotary(k), v)  ->  GroupQueryAttention(Concat(Rotary([q k]), v))

    The op can rotate by itself too. But in a prompt it then reads only the first of the `position_ids`.
    """
    if (node.op, node.domain) != (GROUP_QUERY_ATTENTION, DOMAIN) or node.inputs[1] is None:
        return None
    of_q, of_k = sole(node[0], "RotaryEmbedding"), sole(node[1], "RotaryEmbedding")
    split = of_q[0].made_by("Split") if of_q else None
    if of_q is None or of_k is None or split is None or split.outputs != [of_q[0], of_k[0]]:
        return None
    settings = of_q.attrs_with(num_heads=node.attrs["num_heads"] + node.attrs["kv_num_heads"])
    is_alike = of_q.inputs[1:] == of_k.inputs[1:] and settings == of_k.attrs_with(
        num_heads=settings["num_heads"]
    )
    if not is_alike or split.attrs["axis"] != 2 or of_q.attrs["num_heads"] != node.attrs["num_heads"]:
        return None
    packed = b.concat([b.op("RotaryEmbedding", split[0], *of_q.inputs[1:], **settings), node[2]], 2)
    shapes = [output.shape for output in node.outputs]
    return own_ops(b, node.op, [packed, None, None, *node.inputs[3:]], FLOAT32, shapes, **node.attrs)
