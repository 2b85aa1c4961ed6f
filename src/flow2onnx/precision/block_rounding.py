"""Rounding a matrix to blocks of 4 or 8 bits (`formulas/blocks.py`).

Four bits reach from -8 to 7. So a block's scale gets the sign that puts its largest weight at -8, and no step
is wasted. Of a few such scales, the one with the least error is taken. With 8 bits, or for a target that
needs positive scales, the largest magnitude simply becomes the highest step.

The rows are done a part at a time, so that the work takes little memory beside the weight.
"""

import numpy as np

from flow2onnx.formulas.blocks import Blocks
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, Array
from flow2onnx.precision.product_inputs import ProductInput

_BLOCK_SIZE, _SMALLEST_BLOCK_SIZE = 32, 16
_ELEMENTS_AT_ONCE = 2**17  # few enough to stay in the processor's cache
_ELEMENTS_WITH_FEEDBACK = 2**22  # error feedback loops over columns, so larger parts take less time
_REACHES = (8.0, 8.75, 7.4)  # a block's largest magnitude is divided by each of these, to try it as the scale


def in_blocks(
    rows: Array, bits: int, seen: ProductInput | None, *, has_signed_scales: bool, name: str
) -> Blocks:
    """Quantize a matrix. `seen` is the tensor that it multiplies, if that was watched.

    The scales are then chosen with each weight's error weighted by the mean square of its input channel. With
    `seen.moments`, the weights are rounded with error feedback (`weight_rounding.py`).
    """
    count, length = rows.shape
    size = _BLOCK_SIZE if length >= _BLOCK_SIZE else _SMALLEST_BLOCK_SIZE
    limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    importance = _cut_into_blocks(_importance(seen, length)[None], size)
    scales = np.empty((count, *importance.shape[1:-1], 1), FLOAT32)
    for part in _parts(count, length, _ELEMENTS_AT_ONCE):
        scales[part] = _best_scales(_cut_into_blocks(rows[part], size), importance, limits, has_signed_scales)
    scales = _in_few_bits(scales)

    steps = np.zeros((count, *importance.shape[1:]), np.int8)
    moments = seen.moments if seen and seen.moments and seen.moments.count else None
    for part in _parts(count, length, _ELEMENTS_WITH_FEEDBACK if moments else _ELEMENTS_AT_ONCE):
        sizes = np.repeat(scales[part, :, 0].astype(FLOAT32), size, axis=1)[:, :length]
        if moments:
            rounded = moments.rounded(rows[None, part], sizes[None], limits)[0]
        else:
            rounded = np.rint(rows[part] / sizes).clip(*limits)
        steps.reshape(count, -1)[part, :length] = rounded
    return Blocks(steps, scales, bits, length, name)


def _parts(count: int, length: int, elements: int) -> list[slice]:
    """Divide `count` rows of this length into runs of about so many elements."""
    run = max(elements // length, 1)
    return [slice(start, start + run) for start in range(0, count, run)]


def _cut_into_blocks(rows: Array, size: int) -> Array:
    """[rows, length]  ->  float32 [rows, blocks, size], filled up with zeros"""
    blocks = np.zeros((len(rows), rows.shape[1] + -rows.shape[1] % size), FLOAT32)
    blocks[:, : rows.shape[1]] = rows
    return blocks.reshape(len(rows), -1, size)


def _importance(seen: ProductInput | None, length: int) -> Array:
    """Return how much the error of each weight of a row counts. Each counts a little, whatever was seen."""
    if seen is None or not seen.mean_square.any():
        return np.ones(length, FLOAT32)
    return np.asarray(seen.mean_square / seen.mean_square.mean() + 0.1)


def _best_scales(blocks: Array, importance: Array, limits: tuple[int, int], is_signed: bool) -> Array:
    """Return the scale of each block, as [rows, blocks, 1]. A block of zeros gets 0."""
    lowest, highest = limits
    largest: Array = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[..., None], axis=2)
    if highest > 7 or not is_signed:
        return np.asarray(np.abs(largest) / highest)
    normalized = blocks / np.where(largest == 0, 1, -largest)  # the largest weight is now -1
    errors = []
    for reach in _REACHES:
        exact = normalized * reach
        error = exact - np.rint(exact).clip(lowest, highest)
        errors.append(np.einsum("rbi,rbi->rb", error * importance, error) / reach**2)
    reaches: Array = np.array(_REACHES, FLOAT32)[np.argmin(errors, axis=0), None]
    return np.asarray(-largest / reaches)


def _in_few_bits(scales: Array) -> Array:
    """Return the scales in float16 if all fit and their median is a normal number, and else in float32.

    No scale in the result is 0, so the weights can be divided by them.
    """
    magnitudes, half = np.abs(scales), np.finfo(FLOAT16)
    fits = magnitudes.max() <= half.max and np.median(magnitudes) >= half.smallest_normal
    dtype = FLOAT16 if fits else FLOAT32
    least = half.smallest_subnormal if fits else np.finfo(FLOAT32).smallest_normal
    # A scale below float16's normal numbers is coarse. Adding one unit to it keeps its block from clipping.
    coarse = np.where(magnitudes < np.finfo(dtype).smallest_normal, magnitudes + least, magnitudes)
    return np.where(scales < 0, -coarse, coarse).astype(dtype)
