"""Attention whose heads are merged into the batch, as in BART and Whisper, gets its axis of heads back."""

from itertools import pairwise
from typing import NamedTuple

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, typical
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import behind_transposes, ranks_known

split_merged_heads = Rules()

_LONGEST_CHAIN = 10


class _Merged(NamedTuple):
    q: Value  # as [batch, heads, length, size]
    k: Value  # as [batch * heads, size, length]
    scores: list[Value]  # from the product of q and k to the input of the softmax


@split_merged_heads.rule("MatMul")
def attention_of_merged_heads(b: Builder, node: Node) -> Value | None:
    """Softmax(mask(merge(q) @ merge(k'))) @ merge(v)  ->  merge(Softmax(mask(q @ k')) @ v)

    `merge` reshapes [batch, heads, ...] to [batch * heads, ...].
    """
    if (found := match_merged_heads(node)) is None:
        return None
    q, k, chain = found
    scores = q @ _split(b, k, q)
    for before, after in pairwise(chain):
        if step := after.made_by(*op_kinds.BROADCASTING):
            scores = b.op(step.op, *(scores if x is before else x for x in step.operands))
    y = b.op("Softmax", scores, axis=3) @ _split(b, node[1], q)
    return b.reshape(y, [b.dim(q, 0) * typical(q.shape[1])], offset=0, count=2)


def match_merged_heads(node: Node) -> _Merged | None:
    """The attention on 3-D tensors that ends in this MatMul."""
    softmax = node[0].made_by("Softmax")
    if softmax is None or not ranks_known(node, softmax) or (node[0].rank, node[1].rank) != (3, 3):
        return None
    chain = _chain_to_product(softmax[0], _LONGEST_CHAIN) if softmax.attrs["axis"] == 2 else None
    product = chain[0].node if chain else None
    merge = product and product[0].made_by(*op_kinds.RESHAPES)
    if not chain or not product or not merge or not ranks_known(merge):
        return None
    q, k, v = merge[0], product[1], node[1]
    if q.rank != 4 or k.rank != 3 or not isinstance(q.shape[1], int) or not _is_merged(product[0], q):
        return None
    if not k.shape[0] == v.shape[0] == product[0].shape[0]:
        return None
    # A mask between two such reshapes cannot enlarge the scores, since the second one would fail.
    shapes = (chain[0].shape, (*q.shape[:2], *chain[0].shape[1:]))
    if any(value.made_by(*op_kinds.RESHAPES) and value.shape not in shapes for value in chain):
        return None
    is_shared = any(sum(user.op != "Shape" for user in value.consumers) > 1 for value in (*chain, node[0]))
    return None if is_shared else _Merged(q, k, chain)


def _chain_to_product(value: Value, depth: int) -> list[Value] | None:
    """The values from a product to `value`, through reshapes and ops that mean the same with heads split."""
    node = value.made_by("Add", "Div", "MatMul", "Mul", "Sub", "Where", *op_kinds.RESHAPES)
    if node is None or depth == 0 or not ranks_known(node):
        return None
    if node.op == "MatMul":
        return [value]
    for scores in node.operands:
        others = (x for x in node.operands if x is not scores)
        is_same_for_all = all(dim == 1 for x in others for dim in x.shape[:-2])
        fits = scores.rank == value.rank and (value.rank == 4 or is_same_for_all)
        if (fits or node.op in op_kinds.RESHAPES) and (chain := _chain_to_product(scores, depth - 1)):
            return [*chain, value]
    return None


def _is_merged(merged: Value, split: Value) -> bool:
    return merged.shape == (split.shape[0] * split.shape[1], *split.shape[2:])


def _split(b: Builder, x: Value, q: Value) -> Value:
    """`x` of the shape [batch * heads, ...] with the batch and the heads of `q`."""
    merged, perm = behind_transposes(x)
    if q.shape[0] == 1:
        return b.transpose(b.unsqueeze(merged, [0]), [0, *(axis + 1 for axis in perm)])
    merge = merged.made_by(*op_kinds.RESHAPES)
    if merge and perm[0] == 0 and ranks_known(merge) and merge[0].rank == 4:
        split = merge[0]
        # If the batch, the heads and one more dim agree, so does the last.
        is_aligned = any(split.shape[axis] == merged.shape[axis] != 0 for axis in (-2, -1))
        if is_aligned and q.shape[0] in _batches(split) and split.shape[1] == q.shape[1]:
            return b.transpose(split, [0, 1, perm[1] + 1, perm[2] + 1])
    return b.reshape(x, b.dims(q, [0, 1]), offset=0, count=1)


def _batches(x: Value) -> set[Dim]:
    """The names of the first dim of `x`. A cache that is joined to new keys has two."""
    source, perm = behind_transposes(x)
    join = source.made_by("Concat")
    parts = join.operands if join and join.attrs["axis"] != perm[0] and ranks_known(join) else []
    return {part.shape[perm[0]] for part in (source, *parts)}
