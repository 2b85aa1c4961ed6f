"""The content of a file that is yet to be written, with its weights not yet read.

A protobuf message starts with its length, so the size of a model must be known before its first byte is
written. A `ByteStream` knows that size from the shapes of the weights alone. It reads, or computes, each
weight only while that is being written, so a conversion holds few weights in memory at a time.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from flow2onnx.builder.constants import byte_size
from flow2onnx.files import release_pages
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import Array, bit_width, is_packed

_CHUNK_BYTES = 2**22
_RELEASED_BYTES = 2**18  # after a larger weight is written, the mapped source files leave memory
_PAGE_BYTES = 4096


@dataclass
class ByteStream:
    """The bytes of a file, as a list of parts. A part that is a constant stands for its array's raw bytes."""

    parts: list[bytes | Value] = field(default_factory=list)
    size: int = 0  # in bytes

    def append(self, part: bytes | Value) -> None:
        """Add a part at the end. A constant is counted in `size`, but is not read yet."""
        self.parts.append(part)
        self.size += len(part) if isinstance(part, bytes) else byte_size(part)

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the content piece by piece, with one weight loaded at a time."""
        for part in self.parts:
            if isinstance(part, bytes):
                yield part
            else:
                yield from _array_chunks(packed(part.array()))
                if byte_size(part) > _RELEASED_BYTES:
                    release_pages()

    def __bytes__(self) -> bytes:
        return b"".join(self.chunks())


@dataclass(frozen=True)
class ExternalData:
    """A file of weights beside the model. It grows as models are encoded, so several models can share it."""

    location: str  # the file's path as the model states it, which is relative to the model
    identify: Callable[[Value], Hashable] = lambda weight: weight  # weights with equal keys are stored once
    content: ByteStream = field(default_factory=ByteStream)
    offsets: dict[Hashable, int] = field(default_factory=dict)  # of each weight, by its key

    def offset_of(self, weight: Value) -> int:
        """Return where `weight` starts in the file, after appending it if it is not there yet.

        Each weight starts on a page boundary, so that a runtime can map it into memory.
        """
        key = self.identify(weight)
        if key not in self.offsets:
            padding = -self.content.size % _PAGE_BYTES
            self.content.append(bytes(padding))
            self.offsets[key] = self.content.size
            self.content.append(weight)
        return self.offsets[key]


def digest(weight: Value) -> bytes:
    """Return a hash of a weight's bytes, by which equal weights are found across different models."""
    hashed = hashlib.sha256()
    for chunk in ByteStream([weight]).chunks():
        hashed.update(chunk)
    return hashed.digest()


def packed(array: Array) -> Array:
    """Return an array whose bytes are those of `array` in a file.

    Elements of less than a byte follow each other without a gap, the first in the lowest bits. So the int4
    numbers [1, -2, 3] are the bytes [0xE1, 0x03].
    """
    if not is_packed(array.dtype):
        return array
    width = bit_width(array.dtype)
    elements = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if 8 % width:
        bits = np.unpackbits(elements[:, None], axis=1, count=width, bitorder="little")
        return np.packbits(bits, bitorder="little")
    per_byte = 8 // width
    result = np.zeros(-(-elements.size // per_byte), np.uint8)
    for place in range(per_byte):
        part = elements[place::per_byte]
        result[: part.size] |= (part & (2**width - 1)) << (place * width)
    return result


def _array_chunks(array: Array) -> Iterator[memoryview]:
    """Yield the bytes of `array` in row-major order, a few rows at a time.

    A transposed view must be copied to get that order, and this keeps each copy small.
    """
    if array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:  # even one row is too large
        yield from _array_chunks(array[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _array_chunks(array[start : start + rows])
