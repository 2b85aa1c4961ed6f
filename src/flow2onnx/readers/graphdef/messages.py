"""Parsing TensorFlow's protobuf messages, in binary or in text form."""

import codecs
import re
from pathlib import Path

from google.protobuf.message import DecodeError

from flow2onnx.errors import ModelError
from flow2onnx.files import HDF5_MAGIC, HEAD_SIZE, ZIP_MAGIC, damaged, map_file
from flow2onnx.readers.graphdef import schema
from flow2onnx.readers.graphdef.schema import Message

_OTHER_FORMATS = {
    "SavedModel": re.compile(b"\x08\x01\x12"),
    "Keras file": re.compile(re.escape(HDF5_MAGIC) + b"|" + ZIP_MAGIC),
    "TensorFlow Lite model": re.compile(b"....TFL3", re.DOTALL),
}
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def text_encoding(data: bytes) -> str:
    """The codec that the byte order mark names, as Windows editors write one."""
    return "utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig"


def is_text(head: bytes) -> bool:
    """Whether a protobuf file is in text form. A binary one has lengths, which are control characters."""
    return head.startswith(_UTF16_MARKS) or not any(byte < 9 or 13 < byte < 26 for byte in head)


def read_message(kind: str, source: Path | bytes) -> Message:
    """A protobuf message of our schema, in binary or in text form."""
    data = memoryview(source if isinstance(source, bytes) else map_file(source))
    label = f"the {kind}" if isinstance(source, bytes) else source
    head = bytes(data[:HEAD_SIZE])
    other = next((name for name, start in _OTHER_FORMATS.items() if start.match(head)), kind)
    if other != kind:
        raise ModelError(f"{label} is a {other}, not a {kind}: name it with no flag, and its format is found")
    parse = _parse_text if is_text(head) else parse_binary
    return parse(kind, data, label)


def parse_binary(kind: str, data: bytes | memoryview, label: Path | str) -> Message:
    try:
        return schema.new(kind, deferred=True).FromString(data)
    except DecodeError as error:
        raise damaged(label, f"it does not parse as a {kind}") from error


def _parse_text(kind: str, data: bytes | memoryview, label: Path | str) -> Message:
    from google.protobuf import text_format

    try:
        return text_format.Parse(
            str(data, text_encoding(bytes(data[:2]))), schema.new(kind), allow_unknown_field=True
        )
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ModelError(
            f"{label} is not a valid text {kind} in UTF-8 ({str(error)[:200]}): mend it, or export it again"
        ) from error
