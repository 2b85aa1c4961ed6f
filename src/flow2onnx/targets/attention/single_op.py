"""The rule that spells a `FusedAttention` as ONNX's Attention op, which exists from opset 23.

Most of the work is to give the source's result where the op differs from the source's formula. The op can
only add a mask to the scores, and not replace them. It gives zeros for a query that sees no key. And it does
not broadcast a batch of 1. `masking.py` chooses how the masks are written.
"""

import math
from typing import NamedTuple

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.formulas.attention import BATCH, FUSED_ATTENTION, HEADS, LENGTH, SIZE, Fill
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import is_anonymous, typical
from flow2onnx.ir.dtypes import BOOL, FLOAT16, INT32, DType
from flow2onnx.ir.edits import replace_uses, sort_nodes
from flow2onnx.optimizer.fusions.attention.heads import HEADS_FIRST, UNTRANSPOSED, Heads, with_heads_merged
from flow2onnx.optimizer.fusions.attention.shared_masks import measure_at_inputs
from flow2onnx.optimizer.matching import is_measured
from flow2onnx.optimizer.reshapes import change_unit_axes
from flow2onnx.optimizer.shape_arithmetic import shorten_shape_arithmetic
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import behind_transposes, depends_on, ranks_known
from flow2onnx.targets.attention.added_mask import (
    added_mask,
    infinite_mask,
    may_be_infinite,
    nan_for_rows_of_infinity,
    with_zero_keys,
)
from flow2onnx.targets.attention.key_value_cache import Cache, batch_sizes, cache_of
from flow2onnx.targets.attention.layer import AttentionLayer, layer_of
from flow2onnx.targets.attention.masking import Masking, check_scores, choose_masking
from flow2onnx.targets.attention.plain import tidy_up
from flow2onnx.targets.attention.score_bounds import always_hides, score_bound, score_bound_at_run_time
from flow2onnx.targets.target import target_of

_write_single_op = Rules()
_measure_before_reshapes = Rules()


def write_single_ops(b: Builder) -> None:
    """Spell the layers as Attention nodes, and clean up the reshapes and transposes around those."""
    caches = [cache_of(layer_of(node)) for node in b.model.graph.walk() if node.op == FUSED_ATTENTION]
    # A mask that is built to the size of the joined cache must not depend on the op that will join it.
    joined = {concat.output for cache in caches for concat in cache or ()}
    if any(map(is_measured, joined)):
        measure_at_inputs(b, joined)(b)
    if _write_single_op(b):
        sort_nodes(b.model.graph)  # an earlier consumer of the joined cache now consumes the op's output
        tidy_up(b)
        Rules(_measure_before_reshapes, shorten_shape_arithmetic)(b)


class _Inputs(NamedTuple):
    """The first four inputs of the op. With a cache, `k` and `v` hold only the new keys and values."""

    q: Value
    k: Value
    v: Value
    mask: Value | None = None


@_measure_before_reshapes.rule("Shape")
def shape_of_split_heads(b: Builder, node: Node) -> Value | None:
    """Read a shape from before a Reshape that nothing else needs, now that the op splits the heads itself.

    Shape(Reshape(x))  ->  dims of x, and constants
    """
    reshape = node[0].made_by("Reshape")
    if reshape is None or not ranks_known(reshape) or any(each.op != "Shape" for each in node[0].consumers):
        return None
    x, sizes = reshape[0], node[0].shape[node.attrs.get("start") : node.attrs.get("end")]
    if not all(isinstance(size, int) or size in x.shape for size in sizes):
        return None
    return b.vector([size if isinstance(size, int) else b.dim(x, x.shape.index(size)) for size in sizes])


@_write_single_op.rule(FUSED_ATTENTION)
def attention(b: Builder, node: Node) -> Rewritten:
    """Replace an attention layer with one node, which also takes over the layer's cache if it can.

    FusedAttention(q, k, v, masks)  ->  Attention(q, k, v, mask, past keys, past values)
    """
    layer = layer_of(node)
    if layer.softcap and target_of(b).is_measured:  # the target includes a runtime with a support table
        return NoMatch("the target's Attention is not known to apply a soft cap before the mask")
    if declined := _check_sizes(layer):
        return declined
    cache = cache_of(layer)
    has_cache = cache is not None
    if cache and _is_needed_before_op(cache, layer):
        cache = None  # the Concats stay, and the op gets their results as plain keys and values
    masking = choose_masking(layer, past_length=cache.keys[0].shape[LENGTH] if cache else 0)
    if isinstance(masking, NoMatch):
        return masking
    if not b.supports("Attention", masking.dtype):
        return None
    if has_cache and masking.dtype != node.output.dtype:
        return NoMatch("its masks need float32, and widening it would copy the cache")
    if has_cache and masking.weak_fill:
        return NoMatch("its hidden keys can still count, and keeping that exact would copy the cache")
    return _build(b, layer, cache, masking)


def _check_sizes(layer: AttentionLayer) -> NoMatch | None:
    """Return why the op cannot be used with the layer's sizes, or None if it can."""
    sizes = [heads.dim(axis) for heads in (layer.q, layer.k) for axis in (BATCH, LENGTH)]
    if any(size == 0 or is_anonymous(size) for size in sizes):
        return NoMatch("the batch or a length depends on data, and an Attention kernel may fail if it is 0")
    for heads, length_in_scores in zip((layer.q, layer.k), layer.scores_shape[2:]):
        if heads.dim(LENGTH) == 1 and length_in_scores != 1:
            return NoMatch("the mask repeats a single query or key")
    return None


def _is_needed_before_op(cache: Cache, layer: AttentionLayer) -> bool:
    """Tell whether q or a mask is computed from the joined cache, which the op then cannot give itself."""
    needed = [layer.q.source, *(mask.tensor for mask in layer.masks)]
    return any(depends_on(value, set(cache)) for value in needed)


def _build(b: Builder, layer: AttentionLayer, cache: Cache | None, masking: Masking) -> Value:
    """Build the op and what it needs around it, and return the layer's result.

    The op takes q, k and v either as [batch, heads, length, size], or with **merged** heads, as
    [batch, length, heads * size]. We choose the second if all three come from that layout, since the
    reshapes and transposes before and after the op then go away.
    """
    q, k, v = layer.q, layer.k, layer.v
    if cache:
        k = Heads(*behind_transposes(cache.keys[1]))
        v = Heads(*behind_transposes(cache.values[1]))
    past = [cache.keys[0], cache.values[0]] if cache else []
    is_merged = all(map(_merges_for_free, (q, k, v)))
    perm = HEADS_FIRST if is_merged else UNTRANSPOSED  # between the op's layout and the layer's, either way
    split = [_with_length_first(b, x) if is_merged else x.transposed(b) for x in (q, k, v)]
    dtype = masking.dtype
    # A single fill in float16 hides its keys with -infinity, except from a query that sees no key at all. The
    # source gives such a query the mean of the values, and so does the op once that query is set to zeros.
    float16_mask = layer.masks[0] if dtype == FLOAT16 and layer.masks and not masking.is_causal else None
    unmasked_q = split[0]
    if isinstance(float16_mask, Fill) and not layer.zeroing:
        split[0] = b.where(b.cast(b.transpose(_sees_a_key(b, float16_mask, dtype), perm), BOOL), split[0], 0)
    tensors = [b.cast(with_heads_merged(b, x) if is_merged else x, dtype) for x in split]
    inputs = _Inputs(*_with_one_batch_size(b, tensors, layer))
    if masking.checked_number is not None:
        # A float16 mask leaves the scores little room, so they are bounded head by head, which is tighter.
        measured = [unmasked_q, split[1]] if q.source.dtype == FLOAT16 else inputs[:2]
        check_scores(b, layer, masking.checked_number, *measured, *past[:1])
    if layer.masks and not masking.is_causal:
        lengths = _lengths(b, inputs, cache, length_axis=1 if is_merged else LENGTH)
        inputs = _with_mask(b, inputs, layer, masking, lengths)

    head_count = typical(q.dim(HEADS))
    default_scale = typical(q.dim(SIZE)) ** -0.5
    y, *present = b.ops(
        "Attention",
        1 + len(past),
        *inputs,
        *past,
        q_num_heads=head_count if is_merged else None,
        kv_num_heads=typical(k.dim(HEADS)) if is_merged else None,
        is_causal=masking.is_causal or None,
        scale=None if math.isclose(layer.scale, default_scale, rel_tol=1e-6) else layer.scale,
        softcap=layer.softcap,
    )
    for concat, joined in zip(cache or (), present):
        replace_uses(concat.output, joined)

    if layer.zeroing and not masking.is_causal:
        y = _by_query(b, "Mul", y, _sees_a_key(b, layer.zeroing, dtype), head_count)
    if inputs.mask and not isinstance(float16_mask, Fill) and may_be_infinite(layer.masks, dtype):
        y = _by_query(b, "Add", y, nan_for_rows_of_infinity(b, inputs.mask), head_count)
    y = b.cast(y, q.source.dtype)
    return b.transpose(_with_heads_split(b, y, head_count), perm)


def _merges_for_free(x: Heads) -> bool:
    """Tell whether the heads of `x` can be merged without a Transpose.

    They can if its source is [batch, length, heads, size], or if that is a reshape to
    [batch, heads, length, size] with one head or a length of 1.
    """
    if x.perm == UNTRANSPOSED and x.source.made_by(*op_kinds.RESHAPES):
        return 1 in (x.dim(HEADS), x.dim(LENGTH))
    return x.perm == HEADS_FIRST


def _with_length_first(b: Builder, x: Heads) -> Value:
    """Return a source that `_merges_for_free` as [batch, length, heads, size]."""
    return change_unit_axes(b, x.source, tuple(x.dim(axis) for axis in HEADS_FIRST))


def _with_heads_split(b: Builder, y: Value, head_count: int) -> Value:
    """Return the op's result in four dims. If its heads were merged, that is [batch, length, heads, size]."""
    if y.rank == 4:
        return y
    return b.reshape(y, [0, 0, head_count, typical(y.shape[2]) // head_count], zero_copies=True)


def _by_query(b: Builder, op: str, y: Value, numbers: Value, head_count: int) -> Value:
    """Combine the op's result with one number for each query, given as [batch, heads, queries, 1]."""
    if y.rank == 4:
        return b.op(op, y, numbers)
    if numbers.shape[HEADS] == 1:
        return b.op(op, y, b.squeeze(numbers, [HEADS]))
    split = b.op(op, _with_heads_split(b, y, head_count), b.transpose(numbers, HEADS_FIRST))
    return with_heads_merged(b, split)


def _with_one_batch_size(b: Builder, tensors: list[Value], layer: AttentionLayer) -> list[Value]:
    """Expand q, k and v to the largest batch size, if they may differ.

    MatMul broadcasts, and the op does not.
    """
    if len(batch_sizes(layer)) == 1:
        return tensors
    masks = [mask.tensor for mask in layer.masks if mask.tensor.rank == 4]
    sizes = [b.dim(x, BATCH) for x in (*tensors, *masks) if x.shape[BATCH] != 1]
    distinct_sizes = list(dict.fromkeys(sizes))
    batch = b.op("Max", *distinct_sizes) if len(distinct_sizes) > 1 else sizes[0]
    return [b.expand(x, [batch, *[1] * (x.rank - 1)]) for x in tensors]


def _lengths(b: Builder, inputs: _Inputs, cache: Cache | None, length_axis: int) -> Value:
    """Build the vector of the number of queries and the number of keys, those in the cache included."""
    key_count = b.dim(inputs.k, length_axis)
    query_count = b.dim(inputs.q, length_axis)
    if cache:
        key_count = key_count + b.dim(cache.keys[0], LENGTH)
    return b.vector([query_count, key_count])


def _with_mask(
    b: Builder, inputs: _Inputs, layer: AttentionLayer, masking: Masking, lengths: Value
) -> _Inputs:
    """Return `inputs` with the layer's masks as one added mask. A weak fill also lengthens k and v."""
    first, weak_fill, dtype = layer.masks[0], masking.weak_fill, masking.dtype
    if dtype == FLOAT16 and isinstance(first, Fill):
        return inputs._replace(mask=infinite_mask(b, first, _sees_a_key(b, first, dtype), lengths, dtype))
    if weak_fill is None:
        return inputs._replace(mask=added_mask(b, layer.masks, lengths, dtype))
    bound: Value | float
    if always_hides(layer, weak_fill.number):
        bound = score_bound(layer)
    else:
        bound = score_bound_at_run_time(b, inputs.q, [inputs.k], layer.scale)
    mask, k, v = with_zero_keys(b, layer.masks, weak_fill, lengths, inputs.k, inputs.v, bound)
    return _Inputs(inputs.q, k, v, mask)


def _sees_a_key(b: Builder, mask: Fill, dtype: DType) -> Value:
    """Build 1 for each query that sees a key and 0 for the others, as [batch, heads, queries, 1].

    Multiplying the op's result by this has the same effect as zeroing the probabilities of the hidden keys.
    """
    flags = b.cast(mask.flags, BOOL)
    is_visible = flags if mask.visible_if else ~flags
    is_visible = b.unsqueeze(is_visible, range(4 - flags.rank))
    return b.cast(b.reduce("Max", b.cast(is_visible, INT32), [3], keepdims=True), dtype)
