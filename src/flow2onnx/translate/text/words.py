"""Byte strings as hash functions read them, and arithmetic on 64-bit words, which wraps around."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import DType
from flow2onnx.ir.graph import Operand

UINT64: DType = np.dtype(np.uint64)
HASH_OPSET = 18  # the first with bitwise ops


class ByteStrings(NamedTuple):
    """Strings that lie anywhere in one vector of bytes."""

    data: Value  # uint64, one byte each
    starts: Value
    lengths: Value


class Words(NamedTuple):
    """The same strings, with the little-endian word that begins at each byte."""

    b: Builder
    words: Value
    starts: Value
    lengths: Value

    @classmethod
    def of(cls, b: Builder, strings: ByteStrings) -> "Words":
        words = b.concat([strings.data, np.zeros(8, UINT64)], 0)
        for width in (1, 2, 4):
            words = b.slice(words, [0], [-width]) + b.slice(words, [width], [END]) * 256**width
        return cls(b, words, strings.starts, strings.lengths)

    def at(self, offset: int | Value) -> Value:
        """Each string's word at this offset. A negative int counts from the end."""
        base = self.starts + self.lengths if isinstance(offset, int) and offset < 0 else self.starts
        return self.b.op("GatherElements", self.words, base + offset)

    def tail(self) -> Value:
        """The bytes after the last whole word."""
        b, count = self.b, self.lengths % 8
        masks = np.array([256**n - 1 for n in range(8)], UINT64)
        return b.op("BitwiseAnd", self.at(self.lengths - count), b.gather(masks, count))

    def filled(self, word: int) -> Value:
        return self.b.expand(self.b.const(word % 2**64, UINT64), self.b.shape(self.lengths))

    def fold(
        self, counts: Value, size: int, step: Callable[..., Sequence[Value]], state: Sequence[Value]
    ) -> list[Value]:
        """`state = step(offset, *state)` for the first `counts` blocks of `size` bytes of each string."""
        b = self.b

        def body(i: Value, *before: Value) -> list[Value | None]:
            is_running = i < counts
            after = step(b.where(is_running, i * size, 0), *before)
            factor = b.cast(is_running, UINT64)
            return [None, *(old + (new - old) * factor for old, new in zip(before, after))]

        return b.loop(body, state, count=b.reduce("Max", b.vector([counts, 0])))


def xor(b: Builder, *words: Operand) -> Value:
    result = b.const(words[0], UINT64)
    for word in words[1:]:
        result = b.op("BitwiseXor", result, word)
    return result


def rotate_right(b: Builder, x: Value, count: int) -> Value:
    return b.op("BitShift", x, count, direction="RIGHT") + x * (1 << 64 - count)


def shift_mix(b: Builder, x: Value) -> Value:
    return xor(b, x, b.op("BitShift", x, 47, direction="RIGHT"))
