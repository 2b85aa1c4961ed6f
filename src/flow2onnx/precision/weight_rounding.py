"""Rounding a product's weights so that their errors cancel on the inputs that it really gets.

Neighbouring inputs are alike. So the error of one weight can be made up for by those not yet rounded, as
in GPTQ (Frantar et al., 2022). If two inputs are always equal, the weights 0.4 and 0.4 become 0 and 1, with
an error of 0.2. Rounded one by one they would become 0 and 0, with an error of 0.8.

Weights and inputs are rows here, in the order in which kernels add them: for a convolution pixel by pixel,
and in each pixel channel by channel.
"""

import math
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flow2onnx.ir import Node
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.weights import LARGEST_STEP

_BLOCK = 128  # errors are traded among this many weights, which keeps time and memory linear in the row
# From each batch, rows of about so many elements in all are drawn, within these bounds on their number.
_ELEMENTS, _FEWEST_ROWS, _MOST_ROWS = 2**16, 16, 256
_INT8 = (-LARGEST_STEP, LARGEST_STEP)
_DAMPING = 0.02  # keeps the trades small, so that they hold for inputs that the samples lack


class InputStatistics:
    """The first and second moments of what one product multiplies its weights with."""

    def __init__(self, product: Node) -> None:
        self._product, self._random = product, np.random.default_rng(0)
        self.count = 0
        self._sums: Array = np.zeros((), FLOAT32)
        self._products: Array = np.zeros((), FLOAT32)

    def add(self, array: Array) -> None:
        """Add some rows of one batch of the product's input, unless they hold NaN or infinity."""
        if not array.size:
            return
        rows = self._patches(array) if self._product.op == "Conv" else self._rows(array)
        if not np.isfinite(rows).all():
            return
        blocks = _in_blocks(rows)
        self.count += rows.shape[1]
        with np.errstate(over="ignore", invalid="ignore"):  # calibration leaves out a tensor that is so large
            products = blocks @ blocks.swapaxes(-1, -2)
            products += self._products
            self._sums, self._products = self._sums + rows.sum(axis=1), products

    def stretch(self, factors: Array) -> None:
        """Change the moments to those of a convolution's input whose channels are multiplied by `factors`."""
        if self.count:
            groups, length = self._sums.shape
            by_group = factors.reshape(groups, -1)
            by_input = np.tile(by_group, length // by_group.shape[1])
            columns = _in_blocks(by_input[:, None])
            self._sums = self._sums * by_input
            self._products = self._products * columns * columns.swapaxes(-1, -2)

    def _draw(self, count: int, length: int) -> Array:
        """Return the indices of a random few among `count` rows of this length."""
        wanted = min(max(_ELEMENTS // length, _FEWEST_ROWS), _MOST_ROWS, count)
        return self._random.choice(count, wanted, replace=False)

    def _rows(self, array: Array) -> Array:
        """Draw rows of a matrix product's input, as [groups, rows, inputs]."""
        rows = array.reshape(-1, array.shape[-1])
        return rows[None, self._draw(*rows.shape)]

    def _patches(self, image: Array) -> Array:
        """Draw patches that a convolution's kernel covers, as [groups, rows, inputs].

        The stride is ignored, as it hardly changes the moments.
        """
        attrs, kernel = self._product.attrs, (self._product[1].static_shape or ())[2:]
        dilations, rank = attrs.get("dilations", [1] * len(kernel)), len(kernel)
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
        pads = attrs.get("pads", [0] * 2 * rank)
        if attrs.get("auto_pad", "").startswith("SAME"):
            pads = [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]
        if any(pads):
            image = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
        windows = sliding_window_view(image, spans, tuple(range(2, 2 + rank)))
        taps = tuple(slice(None, None, step) for step in [1] * image.ndim + list(dilations))
        windows = np.moveaxis(windows[taps], 1, 1 + rank)
        places = windows.shape[: 1 + rank]
        drawn = self._draw(math.prod(places), math.prod(windows.shape[1 + rank :]))
        patches = windows[np.unravel_index(drawn, places)]
        return as_rows(patches.reshape(len(patches), attrs.get("group", 1), -1, *kernel).swapaxes(0, 1))

    @property
    def means(self) -> Array:
        """The mean of each input, as [groups, inputs]."""
        return self._sums / self.count

    def rounded(
        self, weights: Array, step_sizes: Array | None = None, limits: tuple[int, int] = _INT8
    ) -> Array:
        """Round weights to whole steps within these limits.

        Both have the shape [groups, outputs, inputs]. `step_sizes` has the size of each weight's step.
        Without it, the weights have been divided by their scale. The weights of a block are rounded in
        order, and each is first corrected for the errors of those before it.
        """
        blocks = _in_blocks(weights)
        sizes = None if step_sizes is None else _in_blocks(step_sizes, fill=1)
        errors = np.zeros_like(blocks)
        for i in range(blocks.shape[2]):
            size = 1 if sizes is None else sizes[:, :, i]
            wanted = blocks[:, :, i] - (self._trades[:, :, i, None, :i] @ errors[:, :, :i])[:, :, 0]
            blocks[:, :, i] = np.clip(np.rint(wanted / size), *limits)
            errors[:, :, i] = (wanted - blocks[:, :, i] * size) / self._trades[:, :, i, i, None]
        return blocks.reshape(len(weights), -1, weights.shape[1])[:, : weights.shape[2]].swapaxes(1, 2)

    @cached_property
    def _trades(self) -> Array:
        """A matrix for each block, whose row i says how much of each earlier weight's error i takes over."""
        moments = self._products.astype(np.float64)
        typical = np.einsum("...ii->...", moments)[..., None, None] / moments.shape[-1]
        moments = moments / np.where(typical > 0, typical, 1) + _DAMPING * np.eye(moments.shape[-1])
        trades: Array = np.linalg.cholesky(np.linalg.inv(moments)).astype(FLOAT32)
        return trades


def as_rows(kernels: Array) -> Array:
    """[groups, rows, channels, *pixels]  ->  [groups, rows, inputs]"""
    return np.moveaxis(kernels, 2, -1).reshape(*kernels.shape[:2], -1)


def _in_blocks(rows: Array, fill: float = 0) -> Array:
    """[groups, rows, inputs]  ->  a new array [groups, blocks, inputs of a block, rows], filled up"""
    groups, count, length = rows.shape
    size = min(length, _BLOCK)
    blocks = np.full((groups, length + -length % size, count), fill, FLOAT32)
    blocks[:, :length] = rows.swapaxes(1, 2)
    return blocks.reshape(groups, -1, size, count)
