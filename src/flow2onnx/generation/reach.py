"""How far a layer of attention looks back: read from its masks in the whole call, and built for the step.

The whole call has no padding, so its masks depend only on the length. They must come down to a *reach*: each
token sees itself and the tokens before it, perhaps only within a sliding window, and perhaps with a penalty
that grows in line with the distance, as ALiBi has it.

In the step, a text may have padding anywhere in its cache. So the distance between two tokens is counted in
real tokens, and not in places.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import Fill, FusedAttention, Mask
from flow2onnx.generation.by_length import SHORT, ByLength
from flow2onnx.generation.token_flow import TokenFlow, no_step
from flow2onnx.ir import Model, Node, Value
from flow2onnx.ir.dtypes import BOOL, FLOAT16, FLOAT32, Array, DType
from flow2onnx.optimizer.fusions.attention.masks import ABSORBS, HIDES

_LONGEST_PROBE = 8200  # tokens, at which a mask has 67 million elements
_HIDDEN_IN_FLOAT16 = -3e4  # adding a score to it must not overflow


class Reach(NamedTuple):
    """Which earlier tokens a layer sees, and what their distance takes off their scores."""

    window: int | None  # the most tokens that a token sees, itself included
    slopes: tuple[float, ...]  # for each head, the penalty for each token of distance. Empty for none.
    limit: int | None  # the longest text for which this is known to hold, or None for any


class _MaskValues(NamedTuple):
    """The masks of a layer for one text."""

    is_visible: Array  # [queries, keys]
    added: Array | None  # [heads or 1, queries, keys]: what is added to the scores of the visible keys


def read_reach(model: Model, flow: TokenFlow, node: Node) -> Reach:
    """Return the reach of a `FusedAttention` node, or refuse the model if its masks do anything else."""
    masks = FusedAttention.of(node).masks
    if not masks:
        raise no_step("attention has no mask, and so sees the tokens that follow", node)
    if not flow.of_tokens.isdisjoint(mask.tensor for mask in masks):
        raise no_step("a mask of attention depends on the tokens themselves", node)
    by_length = ByLength(model, flow, [mask.tensor for mask in masks])
    # A mask that is cut from a stored one stops growing at that one's size.
    is_whole = lambda arrays, length: all(set(array.shape[-2:]) <= {1, length} for array in arrays)
    arrays, length, limit = by_length.longest(_LONGEST_PROBE, is_whole)
    long = _mask_values(masks, arrays, length)
    seen = int(long.is_visible[-1].sum())  # by the last token
    slopes: tuple[float, ...] = ()
    if long.added is not None and seen > 1:
        slopes = tuple(((long.added[:, -1, -1] - long.added[:, -1, -seen]) / (seen - 1)).tolist())
    reach = Reach(seen if seen < length else None, slopes if any(slopes) else (), limit)
    if not _has_reach(long, reach) or not _has_reach(
        _mask_values(masks, by_length.arrays(SHORT), SHORT), reach
    ):
        raise no_step("the masks of attention are not causal, with at most a sliding window and ALiBi", node)
    return reach


def _mask_values(masks: tuple[Mask, ...], arrays: list[Array], length: int) -> _MaskValues:
    """Split the masks' arrays into the keys that they hide and the numbers that they add to the others.

    A mask that no reach can stand for adds NaN, so that `_has_reach` fails on it.
    """
    visibles, biases = [], []
    for mask, array in zip(masks, arrays):
        by_head = array.reshape(-1, *(1, 1, *array.shape)[-2:])
        if isinstance(mask, Fill):
            is_visible = (by_head.astype(bool) == mask.visible_if) | (mask.number > HIDES)
            added = np.where(by_head.astype(bool) == mask.visible_if, 0, np.nan) if mask.number > HIDES else 0
        else:
            is_visible = by_head > HIDES
            added = np.where(is_visible, by_head, 0)
        if (is_visible != is_visible[0]).any():
            added = np.full((1, 1, 1), np.nan)  # heads that see different keys have no common reach
        visibles.append(is_visible[0])
        if np.any(added):
            biases.append(np.asarray(added, np.float64))
    is_visible = np.broadcast_to(reduce(np.logical_and, visibles), (length, length))
    if not biases:
        return _MaskValues(is_visible, None)
    total = reduce(np.add, biases)
    return _MaskValues(is_visible, np.broadcast_to(total, (len(total), length, length)))


def _has_reach(numbers: _MaskValues, reach: Reach) -> bool:
    """Tell whether masks have this reach. What they add to all scores of a query alike changes no softmax."""
    length = len(numbers.is_visible)
    in_reach = np.tri(length, dtype=bool) & ~np.tri(length, k=-(reach.window or length), dtype=bool)
    if not np.array_equal(numbers.is_visible, in_reach):
        return False
    if numbers.added is None:
        return not reach.slopes
    distances = np.subtract.outer(np.arange(length), np.arange(length))[in_reach]
    for added, slope in zip(numbers.added, reach.slopes or [0.0] * len(numbers.added)):
        penalties = (added.diagonal()[:, None] - added)[in_reach]
        if not np.allclose(penalties, slope * distances, rtol=1e-2, atol=1e-2 * abs(slope) + 1e-6):
            return False
    return True


def step_bias(b: Builder, reach: Reach, attention_mask: Value, new_count: Value, dtype: DType) -> Value:
    """Build what the step adds to a layer's scores, as [batch, heads or 1, new tokens, all tokens].

    A new token sees the real tokens up to its own place. A token of padding sees itself too, since a softmax
    over no key at all may give NaN, which would reach the real tokens through the cache.
    """
    total = b.dim(attention_mask, 1)
    first_new = total - new_count
    key_places = b.range(total)
    query_places = b.unsqueeze(b.slice(key_places, [first_new], [total]), [1])
    query_places = b.assume(query_places, [None, 1])
    is_real = b.unsqueeze(b.cast(attention_mask, BOOL), [1, 2])
    is_visible = (is_real & (key_places < query_places)) | b.op("Equal", key_places, query_places)
    added: Value | float = 0.0
    if reach.window or reach.slopes:
        counts = b.op("CumSum", attention_mask, 1)  # of the real tokens up to each place
        of_queries = b.slice(counts, [first_new], [total], [1])
        distances = b.unsqueeze(of_queries, [1, 3]) - b.unsqueeze(counts, [1, 2])
        if reach.window:
            is_visible &= distances < reach.window
        if reach.slopes:
            slopes = np.array(reach.slopes, np.float32).reshape(-1, 1, 1)
            added = b.cast(b.cast(distances, FLOAT32) * -slopes, dtype)
    return b.where(is_visible, added, b.const(_HIDDEN_IN_FLOAT16 if dtype == FLOAT16 else ABSORBS, dtype))
