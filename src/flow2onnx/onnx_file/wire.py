"""Protobuf's wire format, for writing. With it a file is streamed, and weights are never copied whole."""

import struct

_ONE_BYTE = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return _ONE_BYTE[value]
    value &= 2**64 - 1
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def integer(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value)


def real(field: int, value: float) -> bytes:
    return varint(field << 3 | 5) + struct.pack("<f", value)


def header(field: int, size: int) -> bytes:
    """What stands before `size` bytes of a string or a message."""
    return varint(field << 3 | 2) + varint(size)


def message(field: int, encoded: bytes) -> bytes:
    return header(field, len(encoded)) + encoded


def text(field: int, value: str | bytes) -> bytes:
    return message(field, value if isinstance(value, bytes) else value.encode(errors="surrogateescape"))
