"""Taking what the rows of an embedding have in common out of the table, before that is rounded to 4 bits.

In a trained language model the rows point in a similar direction, and a few columns are large in nearly all
of them. Those columns would take up the range of each block. So the common part is stored separately in
floats, and is added back as the model runs. That lowers the error of SmolLM2's embedding by 4 dB.

A row's common part is its projection on the mean row, which is the mean times that row's *share*. Subtracting
the whole mean would harm the rows that are unlike it, which in BERT are those of the most frequent tokens.
"""

from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.blocks import float_scales
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, Array

# The common part is taken out only if the squared length of the mean row is above this fraction of the
# rows' average squared length, and if the table has at least this many rows.
_LEAST_SHARE_OF_MEAN, _FEWEST_ROWS = 0.1, 64


class CommonPart(NamedTuple):
    """The matrix `shares[:, None] * mean`."""

    mean: Array  # [columns]
    shares: Array  # [rows], in float16

    def taken_from(self, table: Array) -> Array:
        """Return the table minus this part."""
        part = np.outer(self.shares.astype(FLOAT32), self.mean)
        np.subtract(table, part, out=part)
        return part

    def rows(self, b: Builder, indices: Value) -> Value:
        """Look up rows of this part."""
        return b.unsqueeze(b.gather(float_scales(b, self.shares), indices), [-1]) * self.mean

    def product(self, b: Builder, x: Value) -> Value:
        """Multiply `x` with this part, transposed."""
        return (x @ self.mean[:, None]) * float_scales(b, self.shares)


def common_part(table: Array) -> CommonPart | None:
    """Return what the rows have in common, or None if that is too little to be worth its nodes."""
    mean = table.mean(axis=0, dtype=np.float64).astype(FLOAT32)
    power = np.einsum("ij,ij->", table, table) / len(table)
    if len(table) < _FEWEST_ROWS or not mean @ mean > _LEAST_SHARE_OF_MEAN * power:
        return None
    return CommonPart(mean, (table @ mean / (mean @ mean)).astype(FLOAT16))
