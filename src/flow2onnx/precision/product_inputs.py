"""Watching what the matrix products of a model are given, on the calibration samples."""

from collections.abc import Iterable, Sequence

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.scheme import watch_name, watching
from flow2onnx.precision.weight_rounding import InputStatistics
from flow2onnx.runtimes import Arrays


class ProductInput:
    """The minimum, maximum, mean and mean square of each channel (last axis) of a product's input.

    With `for_rounding`, `moments` also has what error feedback needs (`weight_rounding.py`).
    """

    def __init__(self, product: Node, *, for_rounding: bool) -> None:
        self.moments = InputStatistics(product) if for_rounding else None
        self.count = 0
        self.low: Array = np.array(np.inf, FLOAT32)
        self.high: Array = np.array(-np.inf, FLOAT32)
        self._sums: Array = np.zeros(())
        self._squares: Array = np.zeros(())

    def add(self, array: Array) -> None:
        """Add one batch, unless it is empty or holds NaN or infinity."""
        if not array.size or not np.isfinite(array).all():
            return
        rows = array.reshape(-1, array.shape[-1])
        self.count += len(rows)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self._sums = self._sums + rows.sum(0, np.float64)
        self._squares = self._squares + np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        if self.moments:
            self.moments.add(array)

    @property
    def mean(self) -> Array:
        return self._sums / self.count

    @property
    def mean_square(self) -> Array:
        return self._squares / self.count


def watch_inputs(
    b: Builder, products: Sequence[Node], feeds: Iterable[Arrays], *, for_rounding: bool
) -> dict[Value, ProductInput]:
    """Run the model, and return what was seen of each tensor that one of these products multiplies.

    A tensor inside a loop or a branch cannot be watched. It is left out, and so is one that was always empty.
    """
    visible = [product for product in products if product.graph is b.model.graph]
    seen = {product[0]: ProductInput(product, for_rounding=for_rounding) for product in visible}
    if seen:
        for arrays in map(Probe(watching(b, list(seen)).builder).run, feeds):
            for index, statistics in enumerate(seen.values()):
                statistics.add(arrays.pop(watch_name(index)))
    return {value: statistics for value, statistics in seen.items() if statistics.count}
