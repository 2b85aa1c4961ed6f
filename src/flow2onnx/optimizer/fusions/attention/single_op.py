"""ONNX's Attention, from opset 23."""

import math
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, is_anonymous, typical
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.ir.edits import replace_uses
from flow2onnx.optimizer.fusions.attention.masks import (
    ABSORBS,
    HIDES,
    Fill,
    Mask,
    causal_offset,
    flags_of,
)
from flow2onnx.optimizer.fusions.attention.pattern import HEADS_FIRST, Attention, Heads, match_attention
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import behind_transposes, depends_on, ranks_known

write_single_op = Rules()

# Attention gives zeros for a row whose mask is all the lowest float, where a softmax gives the mean.
_LOWEST = float(np.nextafter(np.finfo(FLOAT32).min, np.float32(0)))


class _Cache(NamedTuple):
    """The two Concats that append the new keys and values to the past ones."""

    keys: Node
    values: Node


@write_single_op.rule("MatMul")
def attention(b: Builder, node: Node) -> Rewritten:
    """Softmax(mask(scale * q @ k')) @ v  ->  Attention(q, k, v, mask, past keys, past values)"""
    if not isinstance(found := match_attention(node), Attention):
        return found
    q, k, v, scale, masks, scores, zeroed = found
    if any(user.op == "Shape" for value in scores for user in value.consumers):
        return NoMatch("the shape of the scores is read, and does not follow from the model's inputs")
    if any(x.dim(axis) == 0 or is_anonymous(x.dim(axis)) for x in (q, k) for axis in (0, 2)):
        return NoMatch("the batch or a length depends on data, and onnxruntime's Attention fails if it is 0")
    if any(x.dim(2) == 1 != length for x, length in zip((q, k), scores[-1].shape[2:])):
        return NoMatch("the mask repeats a single query or key")
    fills = [mask for mask in masks if isinstance(mask, Fill)]
    if any(fill.number > HIDES for fill in fills):
        return NoMatch(f"the mask sets scores to more than {HIDES:g}, where they still count")
    # A fill that a score could be told from matters only beside other masks.
    weak = [fill for fill in fills if fill.number > ABSORBS] if len(masks) > 1 else []
    if len(weak) > 1:
        return NoMatch("several masks set scores to numbers that still count beside each other")

    cache = cache_of(found)
    if cache and weak:
        return NoMatch("its masks compete, and keeping that exact would copy the cache on every call")
    if cache and any(depends_on(x, set(cache)) for x in (q.source, *(mask[0] for mask in masks))):
        cache = None
    past = cache.keys[0].shape[2] if cache else 0
    is_causal = len(masks) == 1 and causal_offset(masks[0], (q.dim(2), k.dim(2))) == past
    if not is_causal and any(fill.number == -math.inf for fill in fills):
        return NoMatch("a query that sees no key gives NaN here, and zeros in Attention")
    if cache:
        k, v = (Heads(*behind_transposes(join[1])) for join in cache)

    is_merged = q.perm == k.perm == v.perm == HEADS_FIRST
    axis = 1 if is_merged else 2  # of the length
    inputs = [x.merged(b) if is_merged else b.transpose(x.source, x.perm) for x in (q, k, v)]
    inputs = _with_one_batch(b, inputs, found)
    bias = None
    if masks and not is_causal:
        keys = b.dim(inputs[1], axis)
        lengths = b.vector([b.dim(inputs[0], axis), keys + b.dim(cache.keys[0], 2) if cache else keys])
        if weak:
            bias, inputs[1], inputs[2] = _with_zero_keys(b, masks, weak[0], lengths, inputs[1], inputs[2])
        else:
            bias = _full(b, _bias_of(b, masks), lengths)
    heads, size = typical(q.dim(1)), typical(q.dim(3))
    y, *present = b.ops(
        "Attention",
        3 if cache else 1,
        *inputs,
        bias,
        *(join[0] for join in cache or ()),
        q_num_heads=heads if is_merged else None,
        kv_num_heads=typical(k.dim(1)) if is_merged else None,
        is_causal=is_causal or None,
        scale=None if math.isclose(scale, size**-0.5, rel_tol=1e-6) else scale,
    )
    for join, new in zip(cache or (), present):
        replace_uses(join.output, new)
    if is_merged:
        y = b.reshape(y, [0, 0, heads, typical(v.dim(3))], zero_copies=True)
    if zeroed and not is_causal:
        sees_a_key = _sees_a_key(b, zeroed)
        y *= b.transpose(sees_a_key, HEADS_FIRST) if is_merged else sees_a_key
    return b.transpose(y, HEADS_FIRST) if is_merged else y


def _sees_a_key(b: Builder, mask: Fill) -> Value:
    """1 or 0 for each query, as [batch, heads, queries, 1]."""
    flags = b.cast(mask.flags, np.bool_)
    flags = b.unsqueeze(flags if mask.keeps else ~flags, range(4 - flags.rank))
    return b.cast(b.reduce("Max", b.cast(flags, np.int32), [3], keepdims=True), FLOAT32)


def cache_of(found: Attention) -> _Cache | None:
    keys, values = (
        x.source.made_by("Concat") if x.perm == (0, 1, 2, 3) else None for x in (found.k, found.v)
    )
    if (
        keys is None
        or values is None
        or keys is values
        or {keys.graph, values.graph} != {found.scores[0].graph}
    ):
        return None
    are_appends = all(
        len(join.inputs) == 2 and join.attrs["axis"] == 2 and ranks_known(join) for join in (keys, values)
    )
    if not are_appends or keys[1].shape[:3] != values[1].shape[:3] or len(_batches(found)) > 1:
        return None
    is_independent = not any(depends_on(x, {keys, values}) for x in (*keys.operands, *values.operands))
    return _Cache(keys, values) if is_independent else None


def _batches(found: Attention) -> set[Dim]:
    """The batch sizes of q, k and v. The parts of a Concat agree, so its last part speaks for it."""
    batches = set()
    for x in (found.q, found.k, found.v):
        join = x.source.made_by("Concat")
        is_shared = join is not None and join.attrs["axis"] != x.perm[0] and ranks_known(join)
        batches.add(join.operands[-1].shape[x.perm[0]] if join and is_shared else x.dim(0))
    return batches | ({found.scores[-1].shape[0]} if batches == {1} else set())


def _with_one_batch(b: Builder, inputs: list[Value], found: Attention) -> list[Value]:
    """MatMul broadcasts a batch of 1, and Attention does not."""
    if len(_batches(found)) == 1:
        return inputs
    masks = [mask[0] for mask in found.masks if mask[0].rank == 4]
    sizes = [b.dim(x, 0) for x in (*inputs, *masks) if x.shape[0] != 1]
    batch = b.op("Max", *dict.fromkeys(sizes)) if len(set(sizes)) > 1 else sizes[0]
    return [b.expand(x, [batch, *[1] * (x.rank - 1)]) for x in inputs]


def _bias_of(b: Builder, masks: list[Mask]) -> Value:
    """All the masks as one that is added to the scores."""
    total: Value | None = None
    for mask in masks:
        if isinstance(mask, Fill):
            total = mask.apply(b, total or 0.0, max(min(mask.number, ABSORBS), _LOWEST))
        else:
            total = total + mask.build() if total else mask.build()
    assert total is not None
    if all(map(_is_above_lowest, masks)):
        return total
    # Not Max: two masks of the lowest float add up to -infinity, which loses against either one.
    return b.where(b.op("Equal", total, float(np.finfo(FLOAT32).min)), _LOWEST, total)


def _is_above_lowest(mask: Mask) -> bool:
    if isinstance(mask, Fill):
        return True
    if mask.values.is_const:
        return bool(np.abs(mask.values.array()).max(initial=0) <= -ABSORBS)
    found = flags_of(mask)
    return found is not None and abs(found[1]) < -_LOWEST / 2


def _full(b: Builder, bias: Value, lengths: Value) -> Value:
    """onnxruntime broadcasts a mask over the batch and the heads, but not over queries and keys."""
    return bias if list(bias.shape[-2:]) == elements(lengths) else b.expand(bias, lengths)


def _with_zero_keys(
    b: Builder, masks: list[Mask], weak: Fill, lengths: Value, k: Value, v: Value
) -> tuple[Value, Value, Value]:
    """The mask, k and v for a fill that can compete with the other masks.

    GPT-2 sets the scores of future keys to -10000, and then adds -10000 for padding. A query that has only
    padding before it therefore attends to the future too, and no added mask can erase those scores. A key
    of zeros can: each value is appended once more with such a key, which stands for it wherever it is
    filled. Those keys are appended only on a call in which one of them would get any weight.
    """
    index = masks.index(weak)
    others, later = [*masks[:index], *masks[index + 1 :]], masks[index + 1 :]
    filled = _bias_of(b, later) + weak.number if later else weak.number
    kept = _full(b, weak.apply(b, _bias_of(b, others), -math.inf), lengths)
    hidden = _full(b, weak.apply(b, -math.inf, filled), lengths)
    if hidden.shape != kept.shape:
        hidden = b.expand(hidden, b.shape(kept))
    competes = b.reduce("Max", hidden, [-1]) >= b.reduce("Max", kept, [-1]) + HIDES / 2
    count = b.cast(b.reduce("Max", b.cast(competes, FLOAT32)), INT64) * b.gather(lengths, 1)
    more_k, more_v = (b.slice(x, [0], [count], [-2]) for x in (k, v))
    bias = b.concat([kept, b.slice(hidden, [0], [count], [-1])], -1)
    return bias, b.concat([k, more_k * 0], -2), b.concat([v, more_v], -2)
