"""Refusing what holds weights but no model. Each message shows the few lines that convert it all the same."""

import os
from pathlib import Path

from flow2onnx.errors import ModelError, WeightsOnlyError

_TREE_FILE = "_METADATA"  # in which Orbax describes a tree of arrays
_FROM_SAFETENSORS = """\
    weights = safetensors.numpy.load_file({path!r})
    for variable in model.weights:  # a Keras model, built by its own code
        variable.assign(weights[variable.path])  # or by the file's own names
    flow2onnx.export(model, "model.onnx")"""
_FROM_ORBAX = """\
    state = orbax.checkpoint.StandardCheckpointer().restore({path!r}, nnx.state(model))
    nnx.update(model, state)  # a Flax NNX module, built by its own code
    flow2onnx.export(model, "model.onnx", input_signature=[example_input])"""


def refuse_safetensors(file: Path, head: bytes) -> None:
    """Refuse a file in the format safetensors, which starts with a length in eight bytes, and then JSON."""
    if head[4:10] != b'\0\0\0\0{"':
        return
    if os.path.lexists(file.parent / "config.json"):
        raise ModelError(
            f"{file} holds weights only: name its folder, {file.parent}, which has the model's config too"
        )
    raise WeightsOnlyError(f"{file} holds weights only", _FROM_SAFETENSORS.format(path=str(file)))


def refuse_folder_of_weights(folder: Path) -> None:
    """Refuse an Orbax checkpoint, and a Hugging Face folder whose weights KerasHub does not read."""
    if os.path.lexists(folder / "tf_model.h5"):
        raise ModelError(
            f"{folder} holds only the weights of a Hugging Face model: load it with transformers, and save"
            " it with save_pretrained(FOLDER, saved_model=True)"
        )
    if os.path.lexists(folder / "config.json") and any(folder.glob("pytorch_model*.bin")):
        raise ModelError(
            f"{folder} holds its weights as a pickle, which could run code: load it with transformers, and"
            " save it with save_pretrained(FOLDER, safe_serialization=True)"
        )
    if checkpoint := _orbax_checkpoint(folder):
        code = _FROM_ORBAX.format(path=os.path.abspath(checkpoint))
        raise WeightsOnlyError(f"{folder} is an Orbax checkpoint, which holds weights only", code)


def _orbax_checkpoint(folder: Path) -> Path | None:
    """Return the folder that Orbax restores a tree of arrays from, or None if there is none.

    That is `folder` itself or, if a `CheckpointManager` wrote it, `STEP/ITEM`. We take the last step, and of
    its items one that does not seem to be the optimizer's.
    """

    def preference(item: Path) -> tuple[int, bool]:
        step = item.parent.name
        return int(step) if step.isdecimal() else 0, not item.name.startswith("opt")

    trees = [
        file.parent for levels in ("", "*/", "*/*/") for file in sorted(folder.glob(levels + _TREE_FILE))
    ]
    return max(trees, key=preference, default=None)
