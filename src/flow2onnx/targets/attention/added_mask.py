"""Building the one mask that ONNX's Attention adds to the scores, from the masks of a layer.

A layer may have several masks (see `formulas/attention.py`). A `Bias` is added as it is. A `Fill` replaces
scores, which the op cannot do, so it becomes a bias that is low enough to have the same effect. Where the
filled keys could still get weight in the source, `with_zero_keys` gives the exact result instead.
"""

import math

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.formulas.attention import Fill, Mask
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import BOOL, FLOAT32, INT64, DType
from flow2onnx.optimizer.fusions.attention.masks import ABSORBS, flags_and_number
from flow2onnx.targets.attention.score_bounds import NO_WEIGHT, largest_magnitude


def added_mask(b: Builder, masks: list[Mask], lengths: Value, dtype: DType) -> Value:
    """Return the sum of all the masks, for every query and key. Only float32 is low enough for a fill.

    `lengths` holds the numbers of queries and of keys.
    """
    return _for_each_query_and_key(b, _sum_of(b, masks, dtype), lengths)


def infinite_mask(b: Builder, fill: Fill, sees_a_key: Value, lengths: Value, dtype: DType) -> Value:
    """Return a mask of -infinity for the keys that `fill` hides, but of 0 for each query that sees no key.

    This is for float16, where no finite number is too low for the scores to change it. The caller sees to
    the results of those queries.
    """
    hidden = b.where(b.cast(sees_a_key, BOOL), b.const(-math.inf, dtype), 0)
    return _for_each_query_and_key(b, fill.choose(b, 0.0, hidden, dtype), lengths)


def may_be_infinite(masks: list[Mask], dtype: DType) -> bool:
    """Tell whether the masks may add up to -infinity, as two masks of the lowest float do."""
    return sum(map(_magnitude, masks)) > float(np.finfo(dtype).max)


def nan_for_rows_of_infinity(b: Builder, mask: Value) -> Value:
    """Return NaN for each query whose mask is -infinity for every key, and 0 for the others.

    A softmax gives NaN for such a row, and Attention gives zeros. Adding this to the op's result restores the
    NaN. The shape is [batch, heads, queries, 1], with 1 wherever the mask broadcasts.
    """
    largest = b.reduce("Max", mask, [-1], keepdims=True)
    return b.unsqueeze(largest - largest, range(4 - mask.rank))


def with_zero_keys(
    b: Builder, masks: list[Mask], weak: Fill, lengths: Value, k: Value, v: Value, score_bound: Value | float
) -> tuple[Value, Value, Value]:
    """Return the mask, k and v for a layer in which the keys that the fill `weak` hides can still get weight.

    GPT-2 sets the scores of future keys to -10000, and then adds -10000 for padding. A query therefore
    attends to the future too if it has only padding before it, or if all its other scores are that low.
    Attention can only add to a score, and no added mask can erase one. But a key of zeros has the score 0,
    so its mask alone decides its score. Each value is therefore appended once more, with a key of zeros.
    Where the fill hides a key, the real key gets -infinity, and its copy gets the fill's number. With two
    keys, of which a fill of -10000 hides the second:

        keys      k0    k1      0       0
        values    v0    v1      v0      v1
        mask      0     -inf    -inf    -10000

    Those keys are appended only on a call in which one of them may get any weight. No score exceeds
    `score_bound` in magnitude.
    """
    index = masks.index(weak)
    other_masks = [*masks[:index], *masks[index + 1 :]]
    later_masks = masks[index + 1 :]
    # `visible` is the mask for the real keys, and `hidden` that for the keys of zeros. A filled score is the
    # fill's number, plus whatever the later masks add to that.
    filled_score = _sum_of(b, later_masks, FLOAT32) + weak.number if later_masks else weak.number
    added_to_visible = _sum_of(b, other_masks, FLOAT32) if other_masks else 0.0
    visible = _for_each_query_and_key(b, weak.choose(b, added_to_visible, -math.inf, FLOAT32), lengths)
    hidden = _for_each_query_and_key(b, weak.choose(b, -math.inf, filled_score, FLOAT32), lengths)
    if hidden.shape != visible.shape:
        hidden = b.expand(hidden, b.shape(visible))
    best_hidden = b.reduce("Max", hidden, [-1])
    competes = best_hidden >= b.reduce("Max", visible, [-1]) - (score_bound + NO_WEIGHT)
    # A NaN in one row of the batch makes the bound NaN, and must not decide for the other rows.
    if isinstance(score_bound, Value):
        competes |= b.op("IsNaN", score_bound)
    # We append all the keys if any query needs them, and otherwise none.
    any_competes = b.cast(b.reduce("Max", b.cast(competes, FLOAT32)), INT64)
    appended_count = any_competes * b.gather(lengths, 1)
    appended_k = b.slice(k, [0], [appended_count], [-2])
    appended_v = b.slice(v, [0], [appended_count], [-2])
    mask = b.concat([visible, b.slice(hidden, [0], [appended_count], [-1])], -1)
    return mask, b.concat([k, appended_k * 0], -2), b.concat([v, appended_v], -2)


def _sum_of(b: Builder, masks: list[Mask], dtype: DType) -> Value:
    """Add up the masks. A fill becomes a number so low that adding a score to it changes nothing."""
    lowest = np.finfo(dtype).min
    # Attention gives zeros for a row whose mask is all the lowest float, where a softmax gives the mean.
    nearly_lowest = float(np.nextafter(lowest, dtype.type(0)))
    total: Value | None = None
    for mask in masks:
        if isinstance(mask, Fill):
            total = mask.choose(b, total or 0.0, max(min(mask.number, ABSORBS), nearly_lowest), dtype)
        else:
            bias = b.cast(mask.tensor, dtype)
            total = total + bias if total else bias
    assert total is not None
    if all(isinstance(mask, Fill) or _magnitude(mask) < -float(lowest) / 2 for mask in masks):
        return total
    # A Max would raise -infinity too, the sum of two such masks, which must stay below either one.
    return b.where(b.op("Equal", total, float(lowest)), nearly_lowest, total)


def _magnitude(mask: Mask) -> float:
    """Return the most that `mask` adds to a score or sets it to, in magnitude. Infinity if it is unknown."""
    found = flags_and_number(mask)
    return abs(found.number) if found else largest_magnitude(mask.tensor)


def _for_each_query_and_key(b: Builder, mask: Value, lengths: Value) -> Value:
    """Expand the last two axes of `mask`, as a kernel may broadcast it only over the batch and heads."""
    return mask if list(mask.shape[-2:]) == elements(lengths) else b.expand(mask, lengths)
