"""Opening the files of a model: each way in which one can be missing or broken gets its own message."""

import json
import mmap
import os
import threading
from pathlib import Path, PureWindowsPath
from typing import Any
from weakref import WeakSet

from flow2onnx.errors import ModelError

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
ZIP_MAGIC = b"PK\x03\x04"
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
HEAD_SIZE = 4096
_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGES = (b"<!doctype html", b"<html")
_maps: WeakSet[mmap.mmap] = WeakSet()
_maps_lock = threading.Lock()


def damaged(path: Path | str, detail: str) -> ModelError:
    return ModelError(f"{path} is damaged or only partly downloaded ({detail}): download or export it again")


def read_head(path: Path, role: str = "the file") -> bytes:
    """The first bytes of a file of a model, after checking that it is no Git LFS pointer or web page."""
    if not os.path.isfile(path):
        state = "is not a file" if os.path.exists(path) else "is missing"
        raise ModelError(f"{role} {path} {state}: check the path, and that the whole model was copied")
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_SIZE)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error
    if head.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if head.lstrip().lower().startswith(_WEB_PAGES):
        raise ModelError(f"{path} is a web page, not the file itself: download it from its raw address")
    return head


def map_file(path: Path, role: str = "the file") -> mmap.mmap:
    """A file of a model, mapped read-only."""
    if not read_head(path, role):
        raise damaged(path, "it is empty")
    with path.open("rb") as file, _maps_lock:
        _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return mapped


def release_pages() -> None:
    """Free the memory of what has been read of the mapped files. It is read again if it is needed."""
    with _maps_lock:
        for mapped in _maps if hasattr(mmap, "MADV_DONTNEED") else ():
            mapped.madvise(mmap.MADV_DONTNEED)


def path_inside(main_file: Path, name: str) -> Path:
    """The file that a model calls `name`, relative to the folder of the model's main file.

    Neither the name nor a link may lead out of that folder. A cache such as the model hub's makes every
    file a link into one store, so a link that ends right beside where the main file's ends is fine.
    """
    folder = Path(os.path.abspath(main_file.parent))
    if name.isprintable() and (os.path.isabs(name) or not PureWindowsPath(name).anchor):
        path = Path(os.path.normpath(folder / name.replace("\\", "/")))
        target = Path(os.path.realpath(path))
        in_folder = target.is_relative_to(os.path.realpath(main_file.parent))
        if in_folder:
            return path
        if path.is_relative_to(folder) and target.parent == Path(os.path.realpath(main_file)).parent:
            return path
    raise ModelError(
        f"the model refers to {name!r}, which leads outside its folder {folder}: "
        "put the file itself into that folder, and export the model with a relative name"
    )


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(map_file(path)[:], path)


def parse_json(data: bytes, label: Path) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(label, f"it is no valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{label} holds JSON, but no model: name the model's own file, such as model.json")
    return content
