"""Opening the files of a source model, for all readers.

Each way in which a file can be missing or broken gets its own message. Large files are memory-mapped and not
read, so that a weight takes up memory only while it is in use.
"""

import gc
import json
import mmap
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any
from weakref import WeakKeyDictionary

from flow2onnx.errors import ModelError

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
ZIP_MAGIC = b"PK\x03\x04"
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
# Glob patterns for the files that hold a tokenizer, in a folder of Hugging Face or of KerasHub.
TOKENIZER_FILES = (
    *("*tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "assets/*tokenizer*/*"),
)
# The further files that those libraries read as they load a tokenizer.
TOKENIZER_SETTINGS = (
    *("config.json", "preprocessor.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
HEAD_SIZE = 4096  # how many bytes `read_head` gives
_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGES = (b"<!doctype html", b"<html")
# A hash in a file's name. 30 digits suffice, since DVC moves 2 of an MD5's 32 digits into the folder's name.
_CONTENT_HASH = re.compile("[0-9a-f]{30}")
_maps: WeakKeyDictionary[mmap.mmap, str] = WeakKeyDictionary()  # each map that is open, and its real path
_maps_lock = threading.Lock()
_temporary: dict[str, bytes] = {}  # the content of each `temporary_file`, by its real path


def damaged(path: Path | str, detail: str) -> ModelError:
    """Return the error for a file whose content is broken. `detail` says what is wrong with it."""
    return ModelError(f"{path} is damaged or only partly downloaded ({detail}): download or export it again")


def read_head(path: Path, role: str = "the file") -> bytes:
    """Return the first bytes of a model's file, from which its format can be told.

    Refuse a file that is missing or unreadable, and what a failed download leaves in its place: a Git LFS
    pointer or a web page. `role` names a missing file in the message, as in "the external data".
    """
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
    """Map a model's file into memory, read-only, after the checks of `read_head`. An empty file is refused.

    For a `temporary_file`, the result is an anonymous map that holds a copy of the content.
    """
    if not read_head(path, role):
        raise damaged(path, "it is empty")
    if content := _temporary.get(os.path.realpath(path)):
        copy = mmap.mmap(-1, len(content))
        copy[:] = content
        return copy
    with path.open("rb") as file, _maps_lock:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _maps[mapped] = os.path.realpath(path)
    return mapped


@contextmanager
def temporary_file(name: str, content: bytes) -> Iterator[Path]:
    """Write a model's bytes to a temporary file of this name, and yield its path until the block ends.

    `map_file` copies the content of such a file instead of mapping it. A map can outlive the block, as in the
    traceback of an error, and Windows could then not remove the file.
    """
    import tempfile

    with tempfile.TemporaryDirectory(prefix="flow2onnx-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, name)
        path.write_bytes(content)
        key = os.path.realpath(path)
        _temporary[key] = content
        try:
            yield path
        finally:
            del _temporary[key]


def map_content(chunks: Iterable[bytes | memoryview]) -> mmap.mmap:
    """Write bytes to a temporary file without a name, and map that into memory, read-only.

    The system removes the file when the map is closed. `release_pages` frees the memory of this map too.
    """
    import tempfile

    with tempfile.TemporaryFile(prefix="flow2onnx-") as file:
        file.writelines(chunks)
        file.flush()
        with _maps_lock:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            _maps[mapped] = ""
    return mapped


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256 in hex, as `sha256sum` prints it."""
    import hashlib

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def release_pages() -> None:
    """Free the memory that the mapped files take up. The system reads a page again if it is needed."""
    if not hasattr(mmap, "MADV_DONTNEED"):  # as on Windows
        return
    with _maps_lock:
        for mapped in _maps:
            mapped.madvise(mmap.MADV_DONTNEED)


def close_unused_maps(path: Path) -> None:
    """Close the maps of this file that nothing uses any more, since Windows cannot replace a mapped file.

    A map closes when the last array that views it is freed. But a graph has reference cycles, so the
    weights of an earlier run stay until the garbage collector runs. That is slow, so this starts it only if
    the file is still mapped.
    """
    with _maps_lock:
        is_mapped = os.path.realpath(path) in _maps.values()
    if is_mapped:
        gc.collect()


def path_inside(main_file: Path, name: str) -> Path:
    """Return the path of a further file, such as one of weights, that a model refers to as `name`.

    A model must not read the user's other files, so neither the name nor a link may lead out of the folder
    of its main file. The exceptions are the links that `_is_link_of_a_copy` accepts. The result starts with
    that folder as `main_file` spells it.
    """
    relative = _relative_path(main_file, name)
    if relative is None:
        raise ModelError(
            f"the model refers to {name!r}, which leads outside its folder {main_file.parent}: "
            "put the file itself into that folder, and export the model with a relative name"
        )
    return main_file.parent / relative


def _relative_path(main_file: Path, name: str) -> Path | None:
    """Return `name` relative to the folder of `main_file`, or None if it leads out of that folder."""
    is_anchored_on_another_system = PureWindowsPath(name).anchor and not os.path.isabs(name)
    if not name.isprintable() or is_anchored_on_another_system:
        return None
    folder = Path(os.path.abspath(main_file.parent))
    path = Path(os.path.normpath(folder / name.replace("\\", "/")))
    real_folder = os.path.realpath(main_file.parent)
    target = Path(os.path.realpath(path))
    if path.is_relative_to(folder):
        relative = path.relative_to(folder)
        if target.is_relative_to(real_folder) or _is_link_of_a_copy(main_file, relative, target):
            return relative
    elif target.is_relative_to(real_folder):  # an absolute name that reaches the folder by another way
        return target.relative_to(real_folder)
    return None


def _is_link_of_a_copy(main_file: Path, relative: Path, target: Path) -> bool:
    """Tell whether the model's file `relative`, a link to `target`, seems to stand in for a copy of it.

    Two kinds of link are accepted. The first leads to a file with a hash in its name. A cache such as DVC's,
    git-annex's or the Hugging Face hub's names each file after the hash of its content, so whoever made the
    link knew that hash. Only the form of the name is checked, and not the content.

    The second leads to where the main file really is: into the same folder, or to the same relative path
    under it. `cp -rs` and build systems make such links, for the main file too.
    """
    if _CONTENT_HASH.search(target.name):
        return True
    real_main = Path(os.path.realpath(main_file))
    is_same_layout = real_main.name == main_file.name and target == real_main.parent / relative
    return is_same_layout or target.parent == real_main.parent


def files_matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the files of a folder that match these glob patterns, each once, in the patterns' order."""
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path for path in dict.fromkeys(found) if path.is_file()]


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object that a model's file holds."""
    return parse_json(map_file(path)[:], path)


def parse_json(data: bytes, label: Path) -> dict[str, Any]:
    """Parse `data`, which must be a JSON object. `label` names its file in the errors."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(label, f"it is no valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{label} holds JSON, but no model: name the model's own file, such as model.json")
    return content
