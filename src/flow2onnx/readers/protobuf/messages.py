"""Parsing TensorFlow's protobuf messages, in binary or in text form."""

import json
import re
from pathlib import Path

from google.protobuf.message import DecodeError

from flow2onnx.errors import ModelError
from flow2onnx.files import HDF5_MAGIC, HEAD_SIZE, ZIP_MAGIC, damaged, map_file
from flow2onnx.readers.protobuf import schema
from flow2onnx.readers.protobuf.schema import Message

_OTHER_FORMATS = {
    "SavedModel": re.compile(b"\x08\x01\x12"),
    "Keras file": re.compile(re.escape(HDF5_MAGIC) + b"|" + ZIP_MAGIC),
    "TensorFlow Lite model": re.compile(b"....TFL3", re.DOTALL),
}


def text_of(data: bytes, errors: str = "strict") -> str:
    """A text graph is decoded as JSON is, so it may have the byte order mark of a Windows editor."""
    return data.decode(json.detect_encoding(data), errors)


def is_text(head: bytes) -> bool:
    """Whether a protobuf file is in text form. A binary one has lengths, which are control characters."""
    return not re.search("[\0-\x08\x0e-\x19]", text_of(head, "replace"))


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


def parse_deferred(kind: str, field: Message | bytes, label: Path | str) -> Message:
    """A field that stays bytes in a binary file. In a text file it is parsed already."""
    return parse_binary(kind, field, label) if isinstance(field, bytes) else field


def _parse_text(kind: str, data: bytes | memoryview, label: Path | str) -> Message:
    from google.protobuf import text_format

    try:
        return text_format.Parse(text_of(bytes(data)), schema.new(kind), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ModelError(
            f"{label} is not a valid text {kind} in UTF-8 ({str(error)[:200]}): mend it, or export it again"
        ) from error
