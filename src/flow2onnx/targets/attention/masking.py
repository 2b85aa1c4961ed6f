"""Choosing how ONNX's Attention stands for the masks of a layer, so that it gives the source's result.

A bias goes into the op as it is, and is exact. In three cases, the spelling assumes that the hidden keys get
no weight in the source's softmax:

- The attribute `is_causal` takes the place of the mask.
- A fill becomes a very low bias, since the op cannot replace scores.
- The source also zeroes the probabilities of the hidden keys.

That assumption is proved from the graph where it can be. Otherwise, if the mask's number is very low, the
file checks it at run time. A fill with a higher number is **weak**, and gets an exact form that costs more.
"""

import math
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.builder.run_time_checks import check_at_run_time
from flow2onnx.formulas.attention import LENGTH, Bias, Fill
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, DType
from flow2onnx.optimizer.fusions.attention.masks import ABSORBS, HIDES, hiding_number
from flow2onnx.rewrite import NoMatch
from flow2onnx.targets.attention.causal import causal_offset
from flow2onnx.targets.attention.layer import AttentionLayer
from flow2onnx.targets.attention.score_bounds import (
    NO_WEIGHT,
    always_hides,
    largest_magnitude,
    score_bound,
    score_bound_at_run_time,
)

# No working model has scores that come near a mask this low, so the file may raise an error if they do.
# Float16 ends at -65504, and its numbers near -30000 lie 16 apart.
_HIGHEST_CHECKED_NUMBERS = {FLOAT32: -1e8, FLOAT16: -3e4}
_MOST_POSITIONS = 2**20  # a bias that stays small up to this position is taken to pass the run-time check


class Masking(NamedTuple):
    """How the op stands for the masks of a layer. With the defaults, they are added to the scores."""

    is_causal: bool = False  # the op's attribute takes the place of the mask
    weak_fill: Fill | None = None  # a fill whose keys may still get weight, and so need keys of zeros
    checked_number: float | None = None  # of a mask that hides its keys only while a run-time check holds
    dtype: DType = FLOAT32  # in which the op runs


def choose_masking(layer: AttentionLayer, past_length: Dim) -> Masking | NoMatch:
    """Choose how the op gives the same result as the layer's masks. `past_length` is that of its cache.

    A float16 layer stays float16 if it is causal, if its only mask is a fill that is not weak, or if all its
    masks are float16 biases. Otherwise the op runs in float32. There a fill can become a bias, since float32
    has numbers so low that adding a score does not change them.
    """
    masking = _choose_form(layer, past_length)
    if isinstance(masking, NoMatch) or layer.node.output.dtype != FLOAT16 or masking.weak_fill:
        return masking
    is_one_fill = len(layer.masks) == 1 and isinstance(layer.masks[0], Fill)
    are_narrow = all(isinstance(mask, Bias) and mask.tensor.dtype == FLOAT16 for mask in layer.masks)
    return masking._replace(dtype=FLOAT16) if masking.is_causal or is_one_fill or are_narrow else masking


def _choose_form(layer: AttentionLayer, past_length: Dim) -> Masking | NoMatch:
    """Choose the form of the masks, whatever the type of the op."""
    masks = layer.masks
    fills = [mask for mask in masks if isinstance(mask, Fill)]
    if any(fill.number > HIDES for fill in fills):
        return NoMatch(f"the mask sets scores to more than {HIDES:g}, where they still count")
    lengths = (layer.q.dim(LENGTH), layer.k.dim(LENGTH))
    is_causal = len(masks) == 1 and causal_offset(masks[0], lengths) == past_length
    if not is_causal and any(fill.number == -math.inf for fill in fills):
        return NoMatch("a query that sees no key gives NaN here, and zeros in Attention")
    if not fills and not layer.zeroing:
        return Masking(is_causal=is_causal and always_hides(layer, hiding_number(masks[0])))

    # The last mask may follow biases, such as ALiBi's. They count as a part of the scores.
    number = hiding_number(masks[-1])
    if len(masks) == 1 or (fills in ([], masks[-1:]) and (layer.zeroing or number > ABSORBS)):
        biases = [mask.tensor for mask in masks[:-1]]
        bound = sum(map(largest_magnitude, biases))
        if (bound < math.inf or not biases) and always_hides(layer, number, bound):
            return Masking(is_causal=is_causal)
        usual_bound = sum(largest_magnitude(bias, _MOST_POSITIONS) for bias in biases)
        if number <= _HIGHEST_CHECKED_NUMBERS[layer.node.output.dtype] and usual_bound < -number / 8:
            return Masking(is_causal=is_causal, checked_number=number)
    if layer.zeroing:
        return NoMatch(f"scores may outweigh the mask of {number:g}, and the probabilities are masked too")
    # Another mask can bring the other keys down to a fill's number, however small the scores are.
    weak_fills = [fill for fill in fills if fill.number > ABSORBS]
    if len(weak_fills) > 1:
        return NoMatch("several masks set scores to numbers that still count beside each other")
    return Masking(weak_fill=weak_fills[0] if weak_fills else None)


def check_scores(b: Builder, layer: AttentionLayer, number: float, q: Value, *keys: Value) -> None:
    """Make the file raise an error if the scores could give weight to keys that are masked with `number`.

    The last axis of `q` and of each part of the keys holds one head, or all of them. A NaN passes the check,
    since it reaches the result as it does in the source.
    """
    message = f"the attention scores may be as large as their mask of {number:g}"
    room = -number - NO_WEIGHT
    if isinstance(layer.masks[-1], Bias):  # a hidden key's score may be as high as the others' are low
        room /= 2
    if biases := [mask.tensor for mask in layer.masks[:-1]]:
        room /= 2  # half is for the biases, whose check all layers share
        for bias in biases:
            largest = b.reduce("Max", b.op("Abs", b.cast(bias, FLOAT32)))
            check_at_run_time(b, ~(largest >= room / len(biases)), message)
    if score_bound(layer) >= room:
        check_at_run_time(b, ~(score_bound_at_run_time(b, q, keys, layer.scale) >= room), message)
