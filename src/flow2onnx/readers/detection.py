"""Finding the format of the model that the user names, and saying what is wrong if it has none of ours."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from flow2onnx.errors import ModelError
from flow2onnx.files import damaged, read_head
from flow2onnx.options import Source
from flow2onnx.readers.formats import FORMATS, Format, formats_with_flags
from flow2onnx.readers.sniffing import is_hub_address, is_named_as_checkpoint
from flow2onnx.readers.weights_only import refuse_folder_of_weights, refuse_safetensors
from flow2onnx.source.interface import listing

# The first bytes of gzip, bzip2, xz, Zstandard and 7-Zip, or the word "ustar" in the header of a tar file.
_ARCHIVE = re.compile(
    rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c|.{257}ustar(\x0000|  \0)",
    re.DOTALL,
)


class _Archive(ModelError):
    """The path is a packed model, which no flag makes readable."""


def detect_format(path: Path) -> str:
    """Return the name of a model's format. Its reader takes `path` as it is, whether a file or a folder.

    The content decides, since users rename files. The suffix counts only if no format recognizes the
    content, so that the reader of a damaged file can say what is wrong with it.
    """
    if is_hub_address(path):
        return "preset"
    if os.path.isdir(path):
        return _recognized(path, b"") or _refuse_folder(path)
    if is_named_as_checkpoint(path):
        return "checkpoint"
    head = read_head(path, "the model")
    if not head:
        raise damaged(path, "it is empty")
    if _ARCHIVE.match(head):
        raise _Archive(f"{path} is an archive, or is compressed: unpack it, and name the model inside")
    refuse_safetensors(path, head)
    return _recognized(path, head) or _format_by_suffix(path)


def _recognized(path: Path, head: bytes) -> str | None:
    """Return the name of the first format that recognizes the content, or None."""
    return next((name for name, format in FORMATS.items() if format.recognizes(path, head)), None)


def _refuse_folder(folder: Path) -> NoReturn:
    """Refuse a folder that is no model, and list the models inside it that the user may have meant."""
    refuse_folder_of_weights(folder)
    suffixes = {suffix for format in FORMATS.values() for suffix in format.suffixes}
    files = [file for file in sorted(folder.glob("*")) if file.suffix in suffixes]
    saved_models = [file.parent for file in sorted(folder.glob("*/saved_model.pb"))]
    models = [*files, *saved_models]
    way_out = f"name one of {listing(models)}" if models else "name a model's file or folder"
    raise ModelError(f"the folder {folder} is no model: {way_out}")


def _format_by_suffix(file: Path) -> str:
    """Return the name of the format that has this file's suffix, or refuse the file."""
    suffix = file.suffix.lower()
    for format in FORMATS.values():
        if suffix in format.suffixes:
            return format.name
    if suffix == ".onnx":
        raise ModelError(f"{file} is an ONNX model already: to optimize it, run flow2onnx optimize")
    flags = listing(format.flag for format, _ in formats_with_flags())
    raise ModelError(f"{file} is in none of TensorFlow's formats: if it is, pass one of {flags}")


@contextmanager
def format_of(source: Source) -> Iterator[Format]:
    """Yield the format that the user's flag names, or else the detected one. Read the model in the block.

    If reading fails under a flag and the content is that of another format, the error says so. The flag is
    tried first, since it exists for the files that detection gets wrong.
    """
    try:
        yield FORMATS[source.format or detect_format(source.path)]
    except ModelError as error:
        if source.format and (message := _why_the_flag_is_wrong(source.path, FORMATS[source.format])):
            raise ModelError(message) from error
        raise


def _why_the_flag_is_wrong(path: Path, named: Format) -> str | None:
    """Say what the path holds in place of the named format. Return None if detection knows no better."""
    try:
        found = detect_format(path)
    except _Archive as error:
        return str(error)
    except ModelError:
        return None
    if found == named.name:
        return None
    return f"{path} is in the format {found}, not {named.name}: name it without {named.flag}"
