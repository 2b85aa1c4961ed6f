"""The rule that gives an axis of heads back to attention that has merged its heads into the batch.

BART and Whisper reshape q, k and v from [batch, heads, length, size] to [batch * heads, length, size], and
reshape the scores to four dims and back wherever they add a mask. This rule runs first in the attention
pass, so that `pattern.py` has to know only the form with four dims.
"""

from itertools import pairwise
from typing import NamedTuple

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, typical
from flow2onnx.optimizer.matching import has_other_consumers
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import behind_transposes, ranks_known

split_merged_heads = Rules()

_LONGEST_CHAIN = 10  # ops from the product of q and k to the softmax


class _MergedLayer(NamedTuple):
    """An attention layer on tensors of three dims."""

    split: Value  # q or v from before its heads are merged: [batch, heads, length, size]
    q: Value  # [batch * heads, length, size]
    k: Value  # as the product takes it: [batch * heads, size, length]
    scores: list[Value]  # each value from the product of q and k to the input of the softmax


@split_merged_heads.rule("MatMul")
def attention_of_merged_heads(b: Builder, node: Node) -> Value | None:
    """Compute attention with the heads on their own axis, and merge them into the batch only at the end.

    Softmax(mask(merge(q) @ merge(k'))) @ merge(v)  ->  merge(Softmax(mask(q @ k')) @ v)

    `merge` reshapes [batch, heads, ...] to [batch * heads, ...]. The last one usually cancels against the
    model's next Reshape. The reshapes between the product and the softmax are left out.
    """
    layer = match_merged_heads(node)
    if layer is None:
        return None
    q = _before_merging_heads(layer.q) or _with_heads_split(b, layer.q, layer.split)
    scores = q @ _with_heads_split(b, layer.k, q)
    for before, after in pairwise(layer.scores):
        if step := after.made_by(*op_kinds.BROADCASTING):
            inputs = [scores if operand is before else operand for operand in step.operands]
            scores = b.op(step.op, *inputs)
    y = b.op("Softmax", scores, axis=3) @ _with_heads_split(b, node[1], q)
    merged_size = b.dim(q, 0) * typical(q.shape[1])
    return b.reshape(y, [merged_size], offset=0, count=2)


def match_merged_heads(node: Node) -> _MergedLayer | None:
    """Return the attention on tensors of three dims that ends in this MatMul, if there is one.

    Its q or its v must be reshaped from four dims, since that tells the batch size and the number of heads.
    """
    softmax = node[0].made_by("Softmax")
    if softmax is None or not ranks_known(node, softmax):
        return None
    if node[0].rank != 3 or node[1].rank != 3 or softmax.attrs["axis"] != 2:
        return None
    chain = _chain_from_product(softmax[0], _LONGEST_CHAIN)
    if chain is None:
        return None
    product = chain[0].node
    assert product is not None
    merged_q, k, v = product[0], product[1], node[1]
    split = _before_merging_heads(merged_q) or _before_merging_heads(v)
    if (
        split is None
        or merged_q.rank != 3
        or k.rank != 3
        or not k.shape[0] == v.shape[0] == merged_q.shape[0]
    ):
        return None
    # Each reshape must give the scores with their heads either merged or split. A mask between two such
    # reshapes cannot enlarge the scores, since the second one would then fail.
    merged_shape = chain[0].shape
    split_shape = (*split.shape[:2], *merged_shape[1:])
    for value in chain:
        if value.made_by(*op_kinds.RESHAPES) and value.shape not in (merged_shape, split_shape):
            return None
    if any(has_other_consumers(value) for value in (*chain, softmax.output)):
        return None
    return _MergedLayer(split, merged_q, k, chain)


def _before_merging_heads(merged: Value) -> Value | None:
    """Return the tensor of four dims, with a static number of heads, that `merged` is reshaped from."""
    reshape = merged.made_by(*op_kinds.RESHAPES)
    if reshape is None or not ranks_known(reshape) or reshape[0].rank != 4:
        return None
    batch, heads, length, size = reshape[0].shape
    if not isinstance(heads, int) or merged.shape != (batch * heads, length, size):
        return None
    return reshape[0]


def _chain_from_product(value: Value, depth: int) -> list[Value] | None:
    """Return the values that lead from a MatMul to `value`, by reshapes, scales and masks."""
    node = value.made_by("Add", "Div", "MatMul", "Mul", "Sub", "Where", *op_kinds.RESHAPES)
    if node is None or depth == 0 or not ranks_known(node):
        return None
    if node.op == "MatMul":
        return [value]
    for scores in node.operands:
        if node.op in op_kinds.RESHAPES or _works_with_heads_split(node, scores):
            if chain := _chain_from_product(scores, depth - 1):
                return [*chain, value]
    return None


def _works_with_heads_split(node: Node, scores: Value) -> bool:
    """Tell whether an element-wise op on `scores` means the same when those have four dims.

    It does if they have four already, or if its other inputs are the same for every batch entry and head.
    """
    if scores.rank != node.output.rank:
        return False
    others = [operand for operand in node.operands if operand is not scores]
    return scores.rank == 4 or all(dim == 1 for other in others for dim in other.shape[:-2])


def _with_heads_split(b: Builder, x: Value, q: Value) -> Value:
    """Return `x`, which is [batch * heads, ...], as [batch, heads, ...] with the batch and the heads of `q`.

    With a batch of 1, this is an Unsqueeze. If x was reshaped from such a tensor of four dims, it is that
    tensor. A Reshape with computed sizes is the last resort, since it hides from `pattern.py` where x comes
    from.
    """
    merged, perm = behind_transposes(x)
    if q.shape[0] == 1:
        return b.transpose(b.unsqueeze(merged, [0]), [0, *(axis + 1 for axis in perm)])
    reshape = merged.made_by(*op_kinds.RESHAPES)
    if reshape and perm[0] == 0 and ranks_known(reshape) and reshape[0].rank == 4:
        split = reshape[0]
        # If the batch, the heads and one more dim agree, so does the last.
        has_equal_dim = any(split.shape[axis] == merged.shape[axis] != 0 for axis in (-2, -1))
        if has_equal_dim and q.shape[0] in _names_of_first_dim(split) and split.shape[1] == q.shape[1]:
            return b.transpose(split, [0, 1, perm[1] + 1, perm[2] + 1])
    return b.reshape(x, b.dims(q, [0, 1]), offset=0, count=1)


def _names_of_first_dim(x: Value) -> set[Dim]:
    """Return the dims that are known to equal the first dim of `x`.

    If x is a cache joined with new keys, the two parts may name their batch size differently, and the Concat
    shows that the two are equal.
    """
    source, perm = behind_transposes(x)
    axis = perm[0]
    dims = {source.shape[axis]}
    concat = source.made_by("Concat")
    if concat and concat.attrs["axis"] != axis and ranks_known(concat):
        dims.update(part.shape[axis] for part in concat.operands)
    return dims
