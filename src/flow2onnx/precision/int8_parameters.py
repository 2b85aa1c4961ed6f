"""The weights and the bias of a product that runs on integers.

On x86 without VNNI, products of uint8 and int8 are added in pairs, in 16 bits that saturate. The pairs are
neighbours in a row of weights. If no two of them add up to more than 128 steps, nothing saturates, as
255 * 128 < 2**15. That costs about half a bit, where the usual 7-bit weights cost a whole one. A *step* is
one unit of the quantized integer, so a weight's steps are its value divided by its scale.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.scheme import stored
from flow2onnx.precision.weight_rounding import InputStatistics, as_rows
from flow2onnx.precision.weights import LARGEST_STEP, Quantized, channel_axis, scale_for

_LARGEST_PAIR = 128
_LARGEST_BIAS = 2**30  # in steps; the other half of an int32 is for the sum of products

Pairs: TypeAlias = list[tuple[slice, slice]]


class Surroundings(NamedTuple):
    """What is known of a product's input and result."""

    input_scale: Array
    inputs: InputStatistics  # of the input after it has been multiplied by its factors
    input_factors: Array | None  # see equalization.py
    result_factors: Array | None


def parameters(product: Node, around: Surroundings) -> tuple[Quantized, Array | None]:
    """Return the weights in 8 bits, and a bias that makes up for their mean error on the calibration samples.

    The work is done on rows, each of which holds all the weights of one output channel. A MatMul has no bias.
    """
    axis, groups = channel_axis(product, 1), product.attrs.get("group", 1)
    weight = np.moveaxis(_floats(product[1]), axis, 0)
    (outputs, channels), pixels = weight.shape[:2], weight.shape[2:]
    bias = _bias(product)

    # Undo the factors of the input's channels, and apply those of the result's.
    kernels = weight.reshape(groups, -1, channels, *pixels)
    if around.input_factors is not None:
        kernels = kernels / around.input_factors.reshape(groups, 1, channels, *[1] * len(pixels))
    rows = as_rows(kernels).reshape(outputs, -1)
    if around.result_factors is not None:
        rows, bias = rows * around.result_factors.reshape(-1, 1), bias * around.result_factors.ravel()

    pairs = weight_pairs(channels, is_depthwise=groups == outputs > 1 and channels == 1)
    room_for_bias = np.abs(bias) / around.input_scale * LARGEST_STEP / _LARGEST_BIAS
    scale = scale_for(np.maximum(row_limits(rows, pairs), room_for_bias))

    exact = (rows / scale[:, None]).reshape(groups, outputs // groups, -1)
    steps = around.inputs.rounded(exact) if around.inputs.count else np.rint(exact)
    steps = steps.reshape(outputs, -1)
    clip_pairs(steps, pairs)
    if around.inputs.count:
        mean_error = (steps.reshape(exact.shape) - exact) @ around.inputs.means[..., None]
        bias = bias - scale * mean_error.ravel()

    stored_steps = np.moveaxis(steps.astype(np.int8).reshape(outputs, *pixels, channels), -1, 1)
    quantized = Quantized(np.ascontiguousarray(np.moveaxis(stored_steps, 0, axis)), scale, axis)
    return quantized, None if product.op == "MatMul" else bias.astype(FLOAT32)


def parameters_with(
    product: Node, weight: Quantized, inputs: InputStatistics
) -> tuple[Quantized, Array | None]:
    """Return the same as `parameters` for weights that have been quantized already. Only the bias is new."""
    if product.op == "MatMul":
        return weight, None
    bias = _bias(product)
    if inputs.count:
        error = np.moveaxis(weight.steps * weight.broadcast_scale - _floats(product[1]), weight.axis, 0)
        rows = as_rows(error.reshape(product.attrs.get("group", 1), -1, *error.shape[1:]))
        bias = bias - (rows @ inputs.means[..., None]).ravel()
    return weight, bias.astype(FLOAT32)


def bias_fits(product: Node, weight: Quantized, input_scale: Array) -> bool:
    """Tell whether the product's bias fits int32 at these scales."""
    return bool((np.abs(_bias(product)) <= _LARGEST_BIAS * input_scale * weight.scale).all())


def _bias(product: Node) -> Array:
    """Return the product's bias, or zeros if it has none."""
    if product.optional(2):
        return _floats(product[2])
    return np.zeros(_floats(product[1]).shape[channel_axis(product, 1)], FLOAT32)


def _floats(value: Value) -> Array:
    return (stored(value) or value).array().astype(FLOAT32, copy=False)


def row_limits(rows: Array, pairs: Pairs) -> Array:
    """Return what each row's scale has to cover: its largest weight, and its largest pair."""
    sums = [np.abs(rows[:, first] + rows[:, second]).max(axis=1, initial=0) for first, second in pairs]
    limits: Array = np.max([np.abs(rows).max(axis=1), *sums], axis=0)
    return limits


def clip_pairs(steps: Array, pairs: Pairs) -> None:
    """Cut, in place, each pair that making up for other weights' errors has taken a little too far."""
    for first, second in pairs:
        lowest, highest = -_LARGEST_PAIR - steps[:, first], _LARGEST_PAIR - steps[:, first]
        steps[:, second] = np.clip(steps[:, second], lowest, highest)


def weight_pairs(channels: int, *, is_depthwise: bool = False) -> Pairs:
    """Return each way in which a kernel may pair a row's weights, as a slice of firsts and one of seconds.

    With an odd number of channels, the pairs depend on whether the kernel pads each pixel's channels. Then
    both ways count.
    """
    if is_depthwise:  # that kernel adds in 32 bits
        return []
    even, odd = (slice(0, -1, 2), slice(1, None, 2)), (slice(1, -1, 2), slice(2, None, 2))
    return [even, odd] if channels % 2 else [even]
