"""onnxruntime's own ops for weights in blocks, which `--target onnxruntime` writes.

MatMulNBits and GatherBlockQuantized read the same packed bytes. So only here is a tied weight both stored
once and multiplied without being unpacked.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.blocks import BlockForms, Blocks, float_scales, unsigned, without_filling
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.targets.onnxruntime.own_ops import own_op

_INT8_ACTIVATIONS = 4  # the `accuracy_level` that onnxruntime also chooses when it fuses the standard form


class BlockKernels(BlockForms):
    """Builds MatMulNBits and GatherBlockQuantized."""

    def check(self, b: Builder) -> None:
        """Refuse nothing, since onnxruntime's own ops do not depend on the model's opset."""

    def product(self, b: Builder, x: Value, blocks: Blocks, *, is_tied: bool) -> Value:
        rows, count, size = blocks.steps.shape
        packed = blocks.packed_by(b, _packed)
        settings = {"bits": blocks.bits, "block_size": size, "accuracy_level": _INT8_ACTIVATIONS}
        inputs = x, packed, float_scales(b, blocks.scales.reshape(rows, count))
        return own_op(
            b, "MatMulNBits", inputs, FLOAT32, (*x.shape[:-1], rows), K=blocks.length, N=rows, **settings
        )

    def rows(self, b: Builder, indices: Value, blocks: Blocks) -> Value:
        rows, count, size = blocks.steps.shape
        table = b.op("Reshape", blocks.packed_by(b, _packed), np.array([rows, -1]))
        inputs = table, indices, float_scales(b, blocks.scales.reshape(rows, count))
        settings = {"bits": blocks.bits, "block_size": size, "gather_axis": 0, "quantize_axis": 1}
        picked = own_op(
            b, "GatherBlockQuantized", inputs, FLOAT32, (*indices.shape, count * size), **settings
        )
        return without_filling(b, picked, blocks)


def _packed(steps: Array, bits: int) -> Array:
    """Return the steps as both ops read them: as uint8, or for 4 bits two to a byte, low nibble first."""
    stored = unsigned(steps, bits)
    return np.asarray(stored[..., ::2] | stored[..., 1::2] << 4) if bits == 4 else stored
