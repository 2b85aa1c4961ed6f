"""Telling a model's format from its content, and from its name only where the content cannot say."""

import os
from pathlib import Path

from flow2onnx.errors import ModelError
from flow2onnx.files import HDF5_MAGIC, ZIP_MAGIC, damaged, read_head
from flow2onnx.readers.checkpoint.leveldb import MAGIC as TABLE_MAGIC
from flow2onnx.readers.graphdef.messages import is_text, text_encoding
from flow2onnx.readers.interface import listing
from flow2onnx.readers.saved_model.reader import MAIN_FILES

_SUFFIXES = {
    **dict.fromkeys((".pb", ".pbtxt", ".graphdef", ".prototxt"), "graphdef"),
    **dict.fromkeys((".keras", ".h5", ".hdf5"), "keras"),
    **dict.fromkeys((".tflite", ".lite"), "tflite"),
    ".json": "tfjs",
}
_FLAGS = "--saved-model, --graphdef, --checkpoint, --keras, --tflite or --tfjs"


def detect_format(path: Path) -> str:
    """One of the formats of `Provenance`. That format's reader takes `path` as it is."""
    if os.path.isdir(path):
        return _format_of_folder(path)
    is_part = path.name.endswith((".meta", ".index")) or ".data-0" in path.name
    if is_part or os.path.exists(f"{path}.index"):
        return "checkpoint"
    head = read_head(path, "the model")
    if not head:
        raise damaged(path, "it is empty")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith((HDF5_MAGIC, ZIP_MAGIC)):
        return "keras"
    if path.name in MAIN_FILES and not _is_graph_def(head):
        return "saved_model"
    if is_text(head) and _text_of(head).startswith("{"):
        return "tfjs"
    if os.path.exists(f"{path}.meta") and _tail(path) == TABLE_MAGIC:
        return "checkpoint"
    if head.startswith(b"\x1f\x8b"):
        raise ModelError(f"{path} is a compressed archive: unpack it, and name the model inside")
    if path.suffix.lower() == ".onnx":
        raise ModelError(f"{path} is an ONNX model already: to optimize it, run python -m flow2onnx.optimize")
    if path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    if _is_graph_def(head):
        return "graphdef"
    raise ModelError(f"{path} is in none of TensorFlow's formats: if it is, say which with {_FLAGS}")


def _text_of(head: bytes) -> str:
    return head.decode(text_encoding(head), "replace").lstrip()


def _is_graph_def(head: bytes) -> bool:
    """A GraphDef starts with a node, and a node with its name."""
    return _text_of(head).startswith("node") if is_text(head) else head[0] == 0x0A and b"\x0a" in head[2:7]


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(TABLE_MAGIC), 0))
        return file.read()


def _format_of_folder(folder: Path) -> str:
    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    if any(map(has, MAIN_FILES)):
        return "saved_model"
    if has("model.json"):
        return "tfjs"
    if has("config.json") and has("model.weights.h5"):
        return "keras"
    if any(folder.glob("*.meta")):
        return "checkpoint"
    files = [file for file in sorted(folder.glob("*")) if file.suffix in _SUFFIXES]
    models = [*files, *(file.parent for file in sorted(folder.glob("*/saved_model.pb")))]
    way_out = f"name one of {listing(models)}" if models else "name a SavedModel's folder, or a model's file"
    raise ModelError(f"the folder {folder} is no model: {way_out}")
