"""Weights that are quantized in blocks, and the standard ONNX that computes with them.

A weight is a matrix with a *row* for each output channel, or for each entry of an embedding. Each row is cut
into blocks of 32 numbers, or of 16 if it is shorter than 32, and each block has a scale of its own. The
quantized integers are called *steps*. A target that has better ops for blocks has its own `BlockForms`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array, narrow_type

_UINT8 = np.dtype(np.uint8)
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

    def packed_by(self, b: Builder, pack: Callable[[Array, int], Array]) -> Value:
        """Return `pack(steps, bits)` as a constant of bytes, [rows, blocks, bytes of a block].

        A large one is computed only when it is read, so that no second copy of the steps stays in memory.
        """
        rows, count, size = self.steps.shape
        shape = rows, count, size * self.bits // 8
        return b.computed(pack, [b.const(self.steps, name=self.name)], _UINT8, shape, self.bits)


def unsigned(steps: Array, bits: int) -> Array:
    """Return steps as uint8, with the middle of the range, 8 or 128, for zero."""
    return steps.view(np.uint8) + np.uint8(2 ** (bits - 1))  # which wraps around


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

        This is DequantizeLinear and MatMul, which onnxruntime fuses into an integer kernel. A tied weight
        is unpacked to float32 if the target cannot unpack its bytes in integers.
        """
        if is_tied and not (b.supports("BitShift", _UINT8) and b.supports("BitwiseAnd", _UINT8)):
            return x @ b.transpose(self.matrix(b, blocks), [1, 0])
        matrix = _dequantized_table(b, blocks) if is_tied else dequantized(b, blocks, axis=0)
        if x.rank == 2:  # with its bias, onnxruntime would make a Gemm of it, and then not fuse the weights
            return b.squeeze(b.unsqueeze(x, [0]) @ matrix, [0])
        return x @ matrix

    def rows(self, b: Builder, indices: Value, blocks: Blocks) -> Value:
        """Look up rows. They are picked first, so that the table stays packed in memory too."""
        picked = (b.gather(table, indices) for table in _tables(b, blocks))
        return _unpacked(b, blocks, *picked)

    def matrix(self, b: Builder, blocks: Blocks) -> Value:
        """Return the whole matrix in float32, by ops that runtimes fold as they load the file."""
        return _unpacked(b, blocks, *_tables(b, blocks))


class DequantizedBlocks(BlockForms):
    """The forms for a target that takes integer weights only through DequantizeLinear."""

    def product(self, b: Builder, x: Value, blocks: Blocks, *, is_tied: bool) -> Value:
        if is_tied:
            return x @ b.transpose(self.matrix(b, blocks), [1, 0])
        return super().product(b, x, blocks, is_tied=False)

    def rows(self, b: Builder, indices: Value, blocks: Blocks) -> Value:
        return b.gather(self.matrix(b, blocks), indices)

    def matrix(self, b: Builder, blocks: Blocks) -> Value:
        return dequantized(b, blocks, axis=1)


def dequantized(b: Builder, blocks: Blocks, axis: int) -> Value:
    """Return DequantizeLinear with its blocks along `axis`: the matrix for 1, and its transpose for 0."""
    dtype = narrow_type("int4") if blocks.bits == 4 else blocks.steps.dtype
    rows, _, size = blocks.steps.shape
    shape = (rows, blocks.length) if axis else (blocks.length, rows)
    steps = b.computed(
        _as_matrix, [b.const(blocks.steps, name=blocks.name)], dtype, shape, blocks.length, axis
    )
    scales = float_scales(b, np.moveaxis(blocks.scales[..., 0], 1, axis))
    return b.op("DequantizeLinear", steps, scales, axis=axis, block_size=size)


def _as_matrix(steps: Array, length: int, axis: int) -> Array:
    """Join each row's blocks into a matrix [rows, length]. Return that for axis 1, its transpose for 0."""
    return np.moveaxis(steps.reshape(len(steps), -1)[:, :length], 1, axis)


def float_scales(b: Builder, scales: Array) -> Value:
    """Return scales in float32. Those in float16 are stored so, and cast as the file loads."""
    return b.cast(b.const(scales), FLOAT32)


def _tables(b: Builder, blocks: Blocks) -> tuple[Value, Value]:
    """Return the steps as bytes, and the scales. Gather takes no int4, so we pack two steps into a uint8."""
    stored = blocks.packed_by(b, _in_halves) if blocks.bits == 4 else b.const(blocks.steps, name=blocks.name)
    return stored, b.const(blocks.scales)


def _in_halves(steps: Array, bits: int) -> Array:
    """Put the first half of each block into the low bits of its bytes, and the second into the high bits."""
    first, second = np.split(unsigned(steps, bits), 2, axis=2)
    return np.asarray(first | second << 4)


def _dequantized_table(b: Builder, blocks: Blocks) -> Value:
    """Return the transposed matrix as a DequantizeLinear, from the same constants that a lookup reads.

    The nodes in front of it unpack each step into a byte of its own, and runtimes fold them as they load the
    file. If they unpacked in floats, their results would take several times the memory of the float32 matrix.
    """
    steps, scales = _tables(b, blocks)
    rows, count, size = blocks.steps.shape
    zero_points = []
    if blocks.bits == 4:
        halves = b.op("BitwiseAnd", steps, 15), b.op("BitShift", steps, 4, direction="RIGHT")
        steps = b.op("Concat", *halves, axis=-1)
        zero_points = [b.op("Expand", b.const(8, _UINT8), np.array([count, rows]))]
    steps = without_filling(b, b.op("Reshape", steps, np.array([rows, -1])), blocks)
    scales = b.cast(b.op("Reshape", scales, np.array([rows, -1])), FLOAT32)
    inputs = b.transpose(steps, [1, 0]), b.transpose(scales, [1, 0]), *zero_points
    return b.op("DequantizeLinear", *inputs, axis=0, block_size=size)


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
