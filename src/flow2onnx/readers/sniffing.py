"""The tests by which a model's format is told from its content, whatever its file is called.

Each `is_...` function of a format takes a path and the first bytes of that file, which are empty for a
folder. The table in `formats.py` says which test belongs to which format, and in what order they are tried.
A format that always starts with the same bytes needs no function here, only its `magic` in that table.
"""

import io
import json
import os
import re
from pathlib import Path

from flow2onnx.files import SAVED_MODEL_FILES, map_file, read_head

LEVELDB_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")  # the last bytes of a LevelDB table
_FIRST_FIELD = b"\x0a"  # protobuf's tag for a message or a string in field 1


def text_of(data: bytes, errors: str = "strict") -> str:
    """Decode a text file. As for JSON, it may be UTF-16 or have the byte order mark of a Windows editor.

    Every kind of line end becomes a line feed, because protobuf's parser ends a comment only there.
    """
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def is_text(head: bytes) -> bool:
    """Tell a text file from a binary protobuf, whose tags and lengths include control characters."""
    return not re.search("[\0-\x08\x0e-\x19]", text_of(head, "replace"))


def is_saved_model(path: Path, head: bytes) -> bool:
    """Tell whether this is a SavedModel's folder or main file. A frozen graph may have that file's name."""
    if path.name in SAVED_MODEL_FILES:
        return not is_graph_def(path, head)
    return any(os.path.lexists(path / name) for name in SAVED_MODEL_FILES) or bool(pretrained_versions(path))


def pretrained_versions(folder: Path) -> list[Path]:
    """Return the SavedModels that Hugging Face's `save_pretrained(saved_model=True)` has put in a folder.

    It writes `saved_model/VERSION/` beside `config.json`.
    """
    if not os.path.lexists(folder / "config.json"):
        return []
    return sorted(file.parent for file in folder.glob("saved_model/*/saved_model.pb"))


def is_tfjs(path: Path, head: bytes) -> bool:
    """Tell whether this is a JSON object, or a folder that holds the model.json of TensorFlow.js."""
    return _is_text_that_starts_with("{", head) or os.path.lexists(path / "model.json")


def is_hub_address(path: Path) -> bool:
    """Tell whether the user wrote `hf://...`, of which `Path` keeps only one slash."""
    return path.parts[:1] == ("hf:",)


def is_preset(path: Path, head: bytes) -> bool:
    """Tell whether this is a folder that KerasHub has saved, or one of Hugging Face with weights for it.

    The preset of a backbone has the same files as an unpacked `.keras` archive. Only its metadata differs.
    """
    if not os.path.lexists(path / "config.json"):
        return False
    if os.path.lexists(path / "task.json") or any(path.glob("model*.safetensors")):
        return True
    metadata = path / "metadata.json"
    return metadata.is_file() and bool(re.search('"keras_(hub|nlp)_version"', _text_at_start(metadata)))


def _text_at_start(file: Path) -> str:
    return text_of(read_head(file), "replace")


def is_keras_folder(path: Path, head: bytes) -> bool:
    """Tell whether this is a folder with the content of a `.keras` archive."""
    return all(os.path.lexists(path / name) for name in ("config.json", "model.weights.h5"))


def is_named_as_checkpoint(path: Path) -> bool:
    """Tell whether a path names a file of a checkpoint, or their common prefix, which is no file itself."""
    return bool(re.search(r"\.(meta$|index$|data-0)", path.name)) or os.path.exists(f"{path}.index")


def is_checkpoint(path: Path, head: bytes) -> bool:
    """Tell whether this is a folder with a .meta file, or a checkpoint of TensorFlow's first format.

    The latter is a single LevelDB table, which has the name of the .meta file without that suffix.
    """
    if os.path.isdir(path):
        return any(path.glob("*.meta"))
    if not os.path.exists(f"{path}.meta"):
        return False
    with map_file(path) as data:
        return data[-len(LEVELDB_MAGIC) :] == LEVELDB_MAGIC


def is_graph_def(path: Path, head: bytes) -> bool:
    """Tell whether the file starts as a GraphDef does: with a node, which starts with its name.

    In the binary form both are field 1. Between their tags lies the node's length, of one to five bytes.
    """
    if is_text(head):
        return _is_text_that_starts_with("node", head)
    return head.startswith(_FIRST_FIELD) and _FIRST_FIELD in head[2:7]


def is_jax_export(path: Path, head: bytes) -> bool:
    """Tell whether this is what `jax.export` serialized: a flatbuffer that holds a StableHLO module.

    That flatbuffer has no identifier. It starts with a small offset in four bytes, and only such a file is
    searched for the header of a module.
    """
    starts_with_small_offset = head[1:4] == bytes(3)
    return starts_with_small_offset and bool(re.search(rb"ML\xefR.StableHLO_v", map_file(path), re.DOTALL))


def _is_text_that_starts_with(start: str, head: bytes) -> bool:
    return is_text(head) and text_of(head, "replace").lstrip().startswith(start)
