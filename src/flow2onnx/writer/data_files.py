"""Deciding which files of external data a run may replace or remove: those that only replaced models read.

An ONNX file names its data and the offsets in it, but has no checksum of it. A model whose data is replaced
therefore still loads, and computes with another model's weights.
"""

import filecmp
import mmap
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from flow2onnx.errors import UsageError
from flow2onnx.files import close_unused_maps
from flow2onnx.onnx_file.fields import ModelProto, StringStringEntryProto
from flow2onnx.writer.atomic_files import is_same_file
from flow2onnx.writer.locks import HIDDEN_PREFIX

DATA_SUFFIX = ".data"
_MODEL_START = ModelProto.ir_version.tag  # an ONNX file starts with its IR version
# The entry "location" of a tensor's external data, up to the length of its value. That takes 1 or 2 bytes.
_LOCATION = re.compile(
    re.escape(StringStringEntryProto.key("location") + StringStringEntryProto.value.tag)
    + rb"([\x80-\xff]?)([\x00-\x7f])"
)


def check_replaceable(data: Path, new_data: Path, replaced_models: Collection[Path]) -> None:
    """Refuse to put `new_data` in the place of `data`, unless only `replaced_models` would notice.

    A file with the very same content may always be replaced, since that changes nothing.
    """
    if not data.exists() or filecmp.cmp(data, new_data, shallow=False):
        return
    check_no_other_reader(data, replaced_models)
    if not _models_that_read(data):
        raise UsageError(
            f"the weights would go to {data}, which exists and belongs to no model that this run replaces:"
            " move or remove it, or choose another --output"
        )


def check_no_other_reader(data: Path, replaced_models: Collection[Path]) -> None:
    """Refuse to replace `data` if a model beside it reads it and is not among `replaced_models`."""
    replaced = {os.path.realpath(model) for model in replaced_models}
    if others := [model for model in _models_that_read(data) if os.path.realpath(model) not in replaced]:
        raise UsageError(
            f"{others[0]} reads its weights from {data.name}, which this run would replace:"
            " move both to another folder, or choose another --output"
        )


def data_read_by(models: Collection[Path]) -> set[Path]:
    """Return the `.data` files beside these models that they read. A model that does not exist reads none."""
    found = set()
    for model in models:
        # Most folders have no such file, and then a large model need not be searched.
        if candidates := list(model.parent.glob(f"*{DATA_SUFFIX}")):
            names = _data_names(model)
            found |= {file for file in candidates if file.name in names}
    return found


def remove_unread(data_files: Iterable[Path], inputs: Collection[Path]) -> None:
    """Remove each of these files that no model reads any more, unless it is one of the run's inputs."""
    for data in data_files:
        if not _models_that_read(data) and not any(is_same_file(data, file) for file in inputs):
            close_unused_maps(data)
            with suppress(OSError):  # the new model is in place, so the run has not failed
                data.unlink()


def _models_that_read(data: Path) -> list[Path]:
    """Return the models beside `data` that read it. A model may have any name, such as `old.bak`."""
    return [file for file in sorted(data.parent.iterdir()) if data.name in _data_names(file)]


def _data_names(model: Path) -> set[str]:
    """Return the names of the files in its own folder that an ONNX file takes weights from.

    A run that is killed while publishing can leave a model that reads `.flow2onnx-*/m.onnx.data`, in a
    staging folder. That model counts as reading the `m.onnx.data` beside it, so the next run may replace it.
    """
    return {
        location.name
        for location in _data_locations(model)
        if not location.parent.name or str(location.parent).startswith(HIDDEN_PREFIX)
    }


def _data_locations(model: Path) -> set[PurePosixPath]:
    """Return the locations of external data that an ONNX file states. Any other file has none.

    The bytes are searched and not parsed, since parsing would copy all the weights that the file holds.
    """
    with suppress(OSError):
        if not model.is_file():
            return set()
        with model.open("rb") as file:
            if file.read(len(_MODEL_START)) != _MODEL_START:
                return set()
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return {_location_after(match, content) for match in _LOCATION.finditer(content)}
    return set()


def _location_after(match: re.Match[bytes], content: mmap.mmap) -> PurePosixPath:
    """Return the path that follows a match of `_LOCATION`, whose groups hold the length of that path."""
    # The length is a varint, with 7 bits in each byte and the lowest first.
    leading_byte, last_byte = match.groups()
    length = last_byte[0]
    if leading_byte:
        length = (length << 7) + (leading_byte[0] & 0x7F)
    return PurePosixPath(content[match.end() : match.end() + length].decode(errors="replace"))
