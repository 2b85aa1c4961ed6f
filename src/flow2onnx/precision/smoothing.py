"""Scaling down the outlier channels of a product's input, and scaling up their weights to match.

A transformer has a few channels that are a hundred times as large as the others. They set the scale of the
whole tensor, and leave the others only a step or two. Shrinking such a channel, and growing its weights by as
much, changes no result in floats (SmoothQuant; Xiao et al., 2022):

    x @ W  =  ((x - center) * factors) @ (W / factors)  +  center @ W

It moves error from the input to the weights, so the strength is chosen for the least sum of both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.int8_parameters import row_limits, weight_pairs
from flow2onnx.precision.product_inputs import ProductInput
from flow2onnx.precision.weights import LARGEST_STEP
from flow2onnx.rewrite import Rules

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85)
_MOST_ROWS = 256  # at most this many rows of each matrix are used to compare the strengths
_FEWEST_SEEN = 16  # fewer rows of the input than this do not show which channels are large
_LEAST_GAIN = 2  # smoothing that costs a Mul at run time must divide the error's power by more than this
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")


class Smoothing(NamedTuple):
    """What is done to each channel of a tensor before it is quantized."""

    factors: Array
    center: Array | None = None

    def applied(self, x: Value) -> Value:
        scaled = x * self.factors
        return scaled if self.center is None else scaled + -self.center * self.factors


def choose_smoothing(
    x: Value, seen: ProductInput, matrices: Sequence[Array], *, has_no_other_reader: bool
) -> Smoothing | None:
    """Return the smoothing with the least error for the products of `x` with these matrices, if one pays.

    Each matrix has a row for each output channel. If only these products read `x`, and it comes from a
    normalization or a Mul with a constant scale for each channel, the factors are folded into that scale and
    cost nothing at run time. Only then is the input centered, and only after a LayerNormalization.
    """
    if seen.count < _FEWEST_SEEN:
        return None
    is_free = has_no_other_reader and _can_absorb(x)
    center = seen.mean if is_free and x.made_by("LayerNormalization") else np.zeros_like(seen.mean)
    low, high = np.minimum(seen.low - center, 0), np.maximum(seen.high - center, 0)
    power = np.maximum(seen.mean_square - center**2, 0)
    rows = np.concatenate([matrix[:: -(-len(matrix) // _MOST_ROWS)] for matrix in matrices], dtype=np.float64)
    squares = np.square(rows).sum(0)

    def error(factors: Array) -> float:
        """Return the power of the error in the products: that from the input, and that from the weights."""
        input_step = ((high * factors).max() - (low * factors).min()) / 255
        weight_steps = row_limits(rows / factors, weight_pairs(len(factors))) / LARGEST_STEP
        from_input = input_step**2 * (squares / factors**2).sum()
        return float(from_input + np.square(weight_steps).sum() * (power * factors**2).sum())

    # A channel below the median size counts as of that size. Scaling it up would be a risk, since it may be
    # small only on the samples.
    sizes, weights = _at_least_typical(np.maximum(-low, high)), _at_least_typical(np.sqrt(squares))
    plain = np.ones_like(sizes)
    best = min([plain, *(weights ** (1 - strength) / sizes**strength for strength in _STRENGTHS)], key=error)
    if not is_free and not error(best) * _LEAST_GAIN < error(plain):
        return None
    return Smoothing(best.astype(FLOAT32), center.astype(FLOAT32) if center.any() else None)


def _at_least_typical(sizes: Array) -> Array:
    """Return each size over the median of those that are not 0, but at least 1."""
    return np.maximum(sizes / np.median(sizes[sizes > 0]), 1) if sizes.any() else np.ones_like(sizes)


def _can_absorb(x: Value) -> bool:
    """Tell whether the node that computes `x` ends in a constant scale for each channel."""
    node = x.made_by("Mul", *_NORMALIZATIONS)
    if node is None or x is not node.outputs[0] or not all(each.is_const for each in node.operands[1:]):
        return False
    return node[1].known_shape == x.shape[-1:]


absorb_constants = Rules()


@absorb_constants.rule("Add", "Mul")
def _into_the_node_in_front(b: Builder, node: Node) -> Value | None:
    """Move a factor or an offset for each channel into the constants of the node in front of it.

    Mul(LayerNormalization(x, scale, bias), f)  ->  LayerNormalization(x, scale * f, bias * f)
    Add(Add(x, bias), offset)                   ->  Add(x, bias + offset)
    """
    x, constant = node[0], node[1]
    front = x.made_by(node.op, *_NORMALIZATIONS)
    if front is None or len(x.consumers) > 1 or x is not front.outputs[0] or x.dtype != FLOAT32:
        return None
    constants = [constant, *front.operands[1:]]
    if not x.known_shape or not all(each.is_const and each.shape == x.shape[-1:] for each in constants):
        return None
    change, *own = (each.array() for each in constants)
    if node.op == "Mul":
        return b.op(front.op, front[0], *(each * change for each in own), **front.attrs)
    if front.op == "Add":
        return b.op("Add", front[0], own[0] + change)
    if front.op == "LayerNormalization":
        return b.op(front.op, front[0], own[0], sum(own[1:], change), **front.attrs)
    return None
