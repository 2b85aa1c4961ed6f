"""Where the q, k and v of a `FusedAttention` come from, and rules that remove work on the way from there."""

from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import FUSED_ATTENTION, HEADS, SIZE, FusedAttention
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, Shape, product, typical
from flow2onnx.optimizer.fusions.features import picked_features
from flow2onnx.optimizer.fusions.upsampling import is_upsampling
from flow2onnx.optimizer.matching import operands_in_both_orders
from flow2onnx.optimizer.reshapes import change_unit_axes, without_unit_axes
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import Perm, behind_transposes, ranks_known, scalar

simplify_heads = Rules()

UNTRANSPOSED = (0, 1, 2, 3)
HEADS_FIRST = (0, 2, 1, 3)  # from [batch, length, heads, size] to [batch, heads, length, size], and back


class Heads(NamedTuple):
    """One of q, k and v, as `scale * Transpose(source, perm)`."""

    source: Value
    perm: Perm
    scale: float = 1.0

    def dim(self, axis: int) -> Dim:
        """Return the dim on one of the axes BATCH, HEADS, LENGTH and SIZE."""
        return self.source.shape[self.perm[axis]]

    def transposed(self, b: Builder) -> Value:
        """Build the source as [batch, heads, length, size], without the scale."""
        return b.transpose(self.source, self.perm)


class Scaled(NamedTuple):
    """A value that is `x * factor`."""

    x: Value
    factor: float


def heads_of(value: Value, *, may_scale: bool = True) -> Heads:
    """Trace q, k or v back through transposes and positive scales.

    A scale on v is no part of the scores, so for v, `may_scale` is false.
    """
    perm: Perm = UNTRANSPOSED
    scale = 1.0
    while True:
        value, inner_perm = behind_transposes(value)
        perm = tuple(inner_perm[axis] for axis in perm)
        scaled = as_scaled(value) if may_scale else None
        if scaled is None or not 0 < scaled.factor < np.inf:
            return Heads(value, perm, scale)
        value = scaled.x
        scale *= scaled.factor


def as_scaled(value: Value) -> Scaled | None:
    """Read `value` as a tensor of the same shape that is multiplied or divided by a number other than 0."""
    node = value.made_by("Mul", "Div")
    if node is None:
        return None
    candidates = operands_in_both_orders(node) if node.op == "Mul" else [(node[0], node[1])]
    for x, other in candidates:
        number = scalar(other)
        if number and x.known_shape == value.shape:
            return Scaled(x, number if node.op == "Mul" else 1 / number)
    return None


def split_bias(x: Value) -> tuple[Value, Value | None]:
    """Return `x` without the bias [heads, size] that Keras adds once the heads are split, and that bias."""
    add = x.made_by("Add")
    if add and add[1].is_const and add[1].shape == x.shape[2:] and add[0].known_shape == x.shape:
        return add[0], add[1]
    return x, None


def with_heads_merged(b: Builder, split: Value) -> Value:
    """Return a tensor of the shape [batch, length, heads, size] as [batch, length, heads * size].

    If it was reshaped from just that, we go back to the tensor before the Reshape. A bias that was added
    after the Reshape is then added to the merged tensor.
    """
    x, bias = split_bias(split)
    _, _, heads, size = split.shape
    reshape = x.made_by("Reshape")
    if reshape and reshape[0].known_shape == (*x.shape[:2], heads * size):
        merged = reshape[0]
    else:
        merged = b.reshape(x, [0, 0, typical(heads * size)], zero_copies=True)
    return merged + b.reshape(bias, [-1]) if bias else merged


@simplify_heads.rule(FUSED_ATTENTION)
def shared_heads(b: Builder, node: Node) -> Value | None:
    """Leave out the repetition by which a group of query heads shares each head of k and v.

    FusedAttention(q, repeat(k), repeat(v))  ->  FusedAttention(q, k, v)
    """
    layer = FusedAttention.of(node)
    k, v = heads_of(layer.k), heads_of(layer.v, may_scale=False)
    keys, values = (_before_repetition(x.source, x.perm[HEADS]) for x in (k, v))
    if keys is None or values is None or keys.shape[k.perm[HEADS]] != values.shape[v.perm[HEADS]]:
        return None
    return layer._replace(
        k=b.transpose(change_unit_axes(b, *keys), k.perm),
        v=b.transpose(change_unit_axes(b, *values), v.perm),
        scale=layer.scale * k.scale,
    ).node(b)


@simplify_heads.rule(FUSED_ATTENTION)
def shuffled_features(b: Builder, node: Node) -> Value | None:
    """Leave out a reordering of the features that q and k have in common, which changes no score.

    FusedAttention(shuffle(q), shuffle(k), v)  ->  FusedAttention(q, k, v)

    KerasHub's Gemma interleaves the two halves of each head in this way.
    """
    layer = FusedAttention.of(node)
    q, k = heads_of(layer.q), heads_of(layer.k)
    if q.perm[SIZE] != SIZE or k.perm[SIZE] != SIZE:
        return None
    queries, keys = picked_features(q.source, SIZE), picked_features(k.source, SIZE)
    if queries.source.shape != q.source.shape or keys.source.shape != k.source.shape:
        return None
    is_reordering = np.array_equal(np.sort(queries.indices), np.arange(len(queries.indices)))
    is_same = np.array_equal(queries.indices, keys.indices) and np.array_equal(queries.signs, keys.signs)
    if queries.source is q.source or not is_reordering or not is_same:
        return None
    return layer._replace(
        q=b.transpose(queries.source, q.perm),
        k=b.transpose(keys.source, k.perm),
        scale=layer.scale * q.scale * k.scale,
    ).node(b)


class _Unrepeated(NamedTuple):
    """A tensor from before its repetition, and the shape of four dims that it is to get.

    That shape differs from the tensor's own only in axes of size 1.
    """

    value: Value
    shape: Shape


def _before_repetition(x: Value, axis: int) -> _Unrepeated | None:
    """Return the tensor whose elements `x` repeats along `axis` alone, as in [a, a, b, b], if there is one.

    Models write that as a Tile or Expand of an added axis that is then merged, or as a Gather. An imported
    file, or an earlier pass, may have made a Resize of it.
    """
    reshape = x.made_by("Reshape")
    node = (reshape[0] if reshape else x).made_by("Expand", "Gather", "Resize", "Tile")
    if node is None or not ranks_known(node) or node[0].rank != node.output.rank:
        return None
    before, after = node[0].shape, node.output.shape
    changed = [i for i in range(len(before)) if before[i] != after[i]]
    if len(changed) != 1:
        return None
    (place,) = changed
    old, new, heads = before[place], after[place], x.shape[axis]
    if not isinstance(old, int) or not isinstance(new, int) or not isinstance(heads, int):
        return None
    if not 0 < old < new or new % old or heads % (count := new // old):
        return None
    if node.op == "Resize":
        repeats = is_upsampling(node)
    elif node.op == "Gather":
        indices = [head // count for head in range(new)]
        repeats = node.attrs["axis"] == place and node[1].is_const and node[1].ints() == indices
    else:
        repeats = old == 1
    shape = (*x.shape[:axis], heads // count, *x.shape[axis + 1 :])
    # The repeated axis must be the last of those that make up `axis`, or the order would be [a, b, a, b].
    is_innermost = product(after[place + 1 :]) == product(x.shape[axis + 1 :])
    if repeats and is_innermost and without_unit_axes(before) == without_unit_axes(shape):
        return _Unrepeated(node[0], shape)
    return None
