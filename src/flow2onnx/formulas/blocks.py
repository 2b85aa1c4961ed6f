"""Weights that are quantized in blocks, and the standard ONNX that computes with them.

A weight is a matrix with a *row* for each output channel, or for each entry of an embedding. Each row is cut
into blocks of 32 numbers, or of 16 if it is shorter than 32, and each block has a scale of its own. The
quantized integers are called *steps*. A target that has better ops for blocks has its own `BlockForms`.
"""

from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array, narrow_type

BLOCK_OPSET = 21  # from which DequantizeLinear takes blocks and int4


class Blocks(NamedTuple):
    """A matrix as whole `steps`, [rows, blocks, block size], times `scales`, [rows, blocks, 1]."""

    steps: Array  # int8, whatever `bits` is. The last block of a row is filled up with zeros.
    scales: Array  # float16 where that holds them
    bits: int  # 4 or 8
    length: int  # of a row, without what fills it up
    name: str = ""

    def floats(self) -> Array:
        """Return the matrix that these blocks stand for."""
        floats: Array = self.steps * self.scales.astype(FLOAT32)
        return floats.reshape(len(self.steps), -1)[:, : self.length]

    def unsigned(self) -> Array:
        """Return the steps as uint8, with the middle of the range, 8 or 128, for zero."""
        return self.steps.view(np.uint8) + np.uint8(2 ** (self.bits - 1))  # which wraps around


class BlockForms:
    """Builds products and lookups from blocks, in standard ONNX.

    `is_tied` says that a product shares its weight with another kind of op, such as the Gather of an
    embedding. The product then reads the constant that `rows` and `matrix` read, so that it is stored once.
    """

    def check(self, b: Builder) -> None:
        """Refuse a model whose opset lacks the ops that these forms need."""
        b.require(BLOCK_OPSET, "a weight in blocks of 4 bits")

    def product(self, b: Builder, x: Value, blocks: Blocks, *, is_tied: bool) -> Value:
        """Multiply `x` with the transposed matrix.

        Unless the weight is tied, this is DequantizeLinear and MatMul, which onnxruntime fuses into a kernel
        on the packed bits. A tied weight is unpacked to float32.
        """
        if is_tied:
            return x @ b.transpose(self.matrix(b, blocks), [1, 0])
        if x.rank == 2:  # with its bias, onnxruntime would make a Gemm of it, and then not fuse the weights
            return b.squeeze(b.unsqueeze(x, [0]) @ dequantized(b, blocks, axis=0), [0])
        return x @ dequantized(b, blocks, axis=0)

    def rows(self, b: Builder, indices: Value, blocks: Blocks) -> Value:
        """Look up rows. They are picked first, so that the table stays packed in memory too."""
        picked = (b.gather(table, indices) for table in _tables(b, blocks))
        return _unpacked(b, blocks, *picked)

    def matrix(self, b: Builder, blocks: Blocks) -> Value:
        """Return the whole matrix in float32, by ops that runtimes fold as they load the file."""
        return _unpacked(b, blocks, *_tables(b, blocks))


class DequantizedBlocks(BlockForms):
    """The forms for a target that takes integer weights only through DequantizeLinear."""

    def rows(self, b: Builder, indices: Value, blocks: Blocks) -> Value:
        return b.gather(self.matrix(b, blocks), indices)

    def matrix(self, b: Builder, blocks: Blocks) -> Value:
        return dequantized(b, blocks, axis=1)


def dequantized(b: Builder, blocks: Blocks, axis: int) -> Value:
    """Return DequantizeLinear with its blocks along `axis`: the matrix for 1, and its transpose for 0."""
    steps = blocks.steps.reshape(len(blocks.steps), -1)[:, : blocks.length]
    steps, scales = (np.moveaxis(array, 1, axis) for array in (steps, blocks.scales[..., 0]))
    dtype = narrow_type("int4") if blocks.bits == 4 else steps.dtype
    constant = b.const(steps.astype(dtype, order="C"), name=blocks.name)
    return b.op(
        "DequantizeLinear", constant, float_scales(b, scales), axis=axis, block_size=blocks.steps.shape[2]
    )


def float_scales(b: Builder, scales: Array) -> Value:
    """Return scales in float32. Those in float16 are stored so, and cast as the file loads."""
    return b.cast(b.const(np.ascontiguousarray(scales)), FLOAT32)


def _tables(b: Builder, blocks: Blocks) -> tuple[Value, Value]:
    """Return the steps as bytes, and the scales. Gather takes no int4, so we pack two steps into a uint8.

    The low bits of a block's bytes hold its first half, and the high bits its second.
    """
    stored = blocks.steps
    if blocks.bits == 4:
        first, second = np.split(blocks.unsigned(), 2, axis=2)
        stored = first | second << 4
    return b.const(stored, name=blocks.name), b.const(blocks.scales)


def _unpacked(b: Builder, blocks: Blocks, stored: Value, scales: Value) -> Value:
    """Turn some or all rows of `_tables` into floats. That is done in floats, which every runtime can."""
    steps = b.cast(stored, FLOAT32)
    if blocks.bits == 4:
        high = b.op("Floor", steps * (1 / 16))
        steps = b.op("Concat", steps - high * 16, high, axis=-1) - 8
    floats = steps * b.cast(scales, FLOAT32)
    _, count, size = blocks.steps.shape
    rows = b.op("Reshape", floats, np.array([0] * (floats.rank - 2) + [count * size]))
    return without_filling(b, rows, blocks)


def without_filling(b: Builder, rows: Value, blocks: Blocks) -> Value:
    """Slice off the zeros that pad the last block of each row."""
    if blocks.length == blocks.steps[0].size:
        return rows
    return b.op("Slice", rows, np.array([0]), np.array([blocks.length]), np.array([-1]))
