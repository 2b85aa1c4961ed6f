"""Recognizing the ways in which models mask the scores of an attention layer.

A mask **hides** a key from a query by making its score so low that the softmax gives it no weight. It does
that in one of two ways. A `Bias` is added to the scores. A `Fill` replaces the hidden scores with a number.
The difference matters for very large scores, which can outweigh a bias, but not a fill.

A mask's **flags** say which keys are visible. They are booleans, or the floats 0 and 1.
"""

import math
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_rules import broadcast_shapes
from flow2onnx.formulas.attention import Bias, Fill, Mask
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import BOOL
from flow2onnx.optimizer.fusions.polynomial import expand, values_behind_arithmetic
from flow2onnx.optimizer.reshapes import without_unit_axes
from flow2onnx.rewrite.patterns import scalar

# Models use this number or a lower one to hide keys. Whether it does depends on the scores: see the target's
# `score_bounds.py`.
HIDES = -1e4
ABSORBS = -1e30  # in float32, adding a score below 1e22 to this changes nothing


class FoundMask(NamedTuple):
    """A mask as the model has it. The tensor of a `Bias` is still to be multiplied by `factor`."""

    mask: Mask
    factor: float = 1.0

    @property
    def tensor(self) -> Value:
        return self.mask.tensor

    def scaled(self, factor: float) -> "FoundMask":
        """Move a scale in front of this mask: return m such that `m(factor * x)` is `factor * mask(x)`."""
        if isinstance(self.mask, Fill):
            return FoundMask(self.mask._replace(number=float(np.float32(self.mask.number * factor))))
        return self._replace(factor=self.factor * factor)


def peel_mask(chain: list[Value]) -> tuple[FoundMask, list[Value]] | None:
    """Return the mask that the next ops apply to the scores `chain[0]`, and the chain from its result on.

    Each value of `chain` is computed from the one before it. The forms of a mask are:

        Where(flags, scores, number), or with the two choices swapped     a Fill
        scores + tensor, or scores - tensor                               a Bias
        scores * flags + number * (1 - flags)                             a Fill of two ops
    """
    scores, result = chain[0], chain[1]
    if choice := result.made_by("Where"):
        visible_if = choice[1] is scores
        number = scalar(choice[2] if visible_if else choice[1])
        if number is None or broadcast_shapes(choice[0].shape, scores.shape) != result.shape:
            return None
        return FoundMask(Fill(choice[0], visible_if, number)), chain[1:]
    if bias := _bias_between(scores, result):
        return bias, chain[1:]
    product = result.made_by("Mul")
    if product is None or len(chain) < 3:
        return None
    flags = product[1] if product[0] is scores else product[0]
    bias = _bias_between(result, chain[2])
    if bias is None or not _is_zero_or_one(flags):
        return None
    number = _number_where_hidden(bias, flags)
    return None if number is None else (FoundMask(Fill(flags, True, number)), chain[2:])


def zeroing_mask(probabilities: Value, result: Value) -> Fill | None:
    """Return the mask, if `result` is the probabilities with those of the hidden keys set to 0.

    Keras 3 applies its mask once more after the softmax, as `Softmax(x) * flags` or as
    `Where(flags, Softmax(x), 0)`. That makes a difference only for a query that sees no key at all.
    """
    node = result.made_by("Mul", "Where")
    if node is None:
        return None
    if node.op == "Mul":
        flags = node[1] if node[0] is probabilities else node[0]
        return Fill(flags, True, 0.0) if _is_zero_or_one(flags) else None
    visible_if = node[1] is probabilities
    otherwise = node[2] if visible_if else node[1]
    if scalar(otherwise) != 0 or without_unit_axes(otherwise.shape):
        return None
    return Fill(node[0], visible_if, 0.0)


def flags_and_number(mask: Mask, factor: float = 1.0) -> Fill | None:
    """Return which keys `mask` hides, and with what number, in the form of a `Fill`.

    A bias has those if it is computed as `number * (1 - flags)`. It still adds that number, and does not
    replace the scores with it. For any other bias, the result is None. `factor` scales a bias.
    """
    if isinstance(mask, Fill):
        return mask
    if mask.tensor.node is None:
        return None
    # The earliest value that fits is the one closest to the model's own flags.
    for flags in reversed(list(values_behind_arithmetic(mask.tensor.node, 3))):
        if flags.known_shape == mask.tensor.shape:
            number = _number_where_hidden(FoundMask(mask, factor), flags)
            if number is not None:
                return Fill(flags, True, number)
    return None


def hiding_number(mask: Mask) -> float:
    """Return the highest number that `mask` gives to a key that it hides, or 0 if that is not known.

    In a constant bias, every element other than 0 counts as hiding its key, so the result may be positive.
    """
    if isinstance(mask, Bias) and mask.tensor.is_const:
        added = mask.tensor.array()
        return float(added[added != 0].max(initial=-math.inf))
    found = flags_and_number(mask)
    return found.number if found else 0


def hides_same_keys(zeroing: Fill, mask: FoundMask) -> bool:
    """Tell whether `mask` gives a low, finite score to just the keys whose probabilities `zeroing` clears."""
    found = flags_and_number(*mask)
    if found is None or found.visible_if != zeroing.visible_if or not -math.inf < found.number <= HIDES:
        return False
    return _before_cast(found.flags) is _before_cast(zeroing.flags)


def _bias_between(scores: Value, result: Value) -> FoundMask | None:
    """Return the bias, if `result`, which is computed from `scores`, is those plus or minus a tensor."""
    node = result.made_by("Add", "Sub")
    if node is None:
        return None
    if node[0] is scores:
        return FoundMask(Bias(node[1]), 1 if node.op == "Add" else -1)
    return FoundMask(Bias(node[0])) if node.op == "Add" else None


def _before_cast(flags: Value) -> Value:
    """Return the booleans that `flags` were cast from, or `flags` themselves if they were not."""
    cast = flags.made_by("Cast")
    return cast[0] if cast and cast[0].dtype == BOOL else flags


def _is_zero_or_one(flags: Value) -> bool:
    """Tell whether every element of `flags` is 0 or 1, since they come from booleans or such a constant."""
    while node := flags.made_by("Cast", "Expand", *op_kinds.RESHAPES):
        flags = node[0]
    return flags.dtype == BOOL or (flags.is_const and bool(np.isin(flags.array(), (0, 1)).all()))


def _number_where_hidden(bias: FoundMask, flags: Value) -> float | None:
    """Return the number, if what `bias` adds is `number * (1 - flags)`, however that is written."""
    if flags.is_const and bias.tensor.is_const:
        added = bias.tensor.array() * bias.factor
        number = added.min()
        return float(number) if (added == number * (1 - flags.array())).all() else None
    terms = expand(bias.tensor, flags)
    if terms is None or terms.keys() != {(0,), (1,)}:
        return None
    constant, slope = terms[(0,)], terms[(1,)]
    if constant.size != 1 or (constant != -slope).any():
        return None
    return float(constant.item()) * bias.factor
