"""One input for each model, as its preprocessor would make it.

The verifier makes its own samples. This one shows whether KerasHub can call the model at all, and whether
the file agrees with the model that was saved.
"""

import keras
import numpy as np

from flow2onnx.runtimes import Arrays
from tools.probe.keras_hub.recipes.sizes import LENGTH, SIDE, VOCABULARY

BATCH = 2
_PATCHES_PER_SIDE = 4
_IMAGE_POSITIONS = np.arange(1, 5)  # the four tokens of a text that stand for its image

# The sizes of the open dims after the batch, where they are neither the length of a text nor an image's side.
_OPEN_SIZES = {
    "boxes": (1,),
    "box_labels": (1,),
    "encoder_input_values": (1500,),
    "labels": (3,),
    "mask_positions": (3,),
    "masks": (1, 16, 16),
    "points": (3,),
}


def feed_for(model: keras.Model) -> Arrays:
    """Return an array for each input of a functional model, by the name that it has in the ONNX file."""
    rng = np.random.default_rng(0)
    tensors = model.input
    if not isinstance(tensors, dict):
        tensors = {tensor.name: tensor for tensor in keras.tree.flatten(tensors)}
    feed = {name: _array_for(name, tensor, rng).astype(tensor.dtype) for name, tensor in tensors.items()}
    if "pixel_position_ids" in feed:
        feed |= _patches_with_positions(rng)
    if "image_grid_thw" in feed:
        feed |= _patches_with_grid(feed["pixel_values"].shape[2:], rng)
    return feed


def _array_for(name: str, tensor: keras.KerasTensor, rng: np.random.Generator) -> np.ndarray:
    shape = _shape(name, tensor)
    if name == "vision_indices":
        return np.tile(_IMAGE_POSITIONS, (BATCH, 1))
    if name == "vision_mask":
        return np.tile(np.isin(np.arange(LENGTH), _IMAGE_POSITIONS), (BATCH, 1))
    if name == "input_features_mask":  # Here, True marks the padding.
        return np.zeros(shape)
    if name.endswith("_mask"):
        mask = np.ones(shape)
        mask[-1, ..., -3:] = 0
        return mask
    if name == "num_steps":
        return np.full(shape, 2)
    if name == "position_ids":
        return np.tile(np.arange(LENGTH), (BATCH, 1))
    if name == "mask_positions":
        return rng.integers(0, LENGTH, shape)
    if name in ("segment_ids", "labels", "box_labels"):
        return rng.integers(0, 2, shape)
    if "int" in tensor.dtype:
        return rng.integers(1, VOCABULARY - 2, shape)
    return rng.uniform(0, 1, shape)


def _shape(name: str, tensor: keras.KerasTensor) -> tuple[int, ...]:
    open_dims = tensor.shape[1:].count(None)
    if name in _OPEN_SIZES:
        sizes = _OPEN_SIZES[name]
    elif name == "images" and open_dims == 1:
        sizes = (1,)  # images in each text
    elif name.startswith("input_features") and open_dims == 2:
        sizes = (1, 16)  # clips of sound in each text, and their frames
    else:
        sizes = (LENGTH,) if open_dims == 1 else (2 * SIDE,) * open_dims
    remaining = iter(sizes)
    return (BATCH, *(dim or next(remaining) for dim in tensor.shape[1:]))


def _patches_with_positions(rng: np.random.Generator) -> Arrays:
    """Return one image for each text as Gemma 4 takes it: flat patches, and the column and row of each."""
    rows, columns = np.divmod(np.arange(_PATCHES_PER_SIDE**2, dtype=np.int32), _PATCHES_PER_SIDE)
    patch_size = 3 * (SIDE // _PATCHES_PER_SIDE) ** 2
    return {
        "pixel_position_ids": np.tile(np.stack([columns, rows], -1), (BATCH, 1, 1, 1)),
        "pixel_values": rng.random((BATCH, 1, len(rows), patch_size), np.float32),
    }


def _patches_with_grid(patch_shape: tuple[int, ...], rng: np.random.Generator) -> Arrays:
    """Return one image for each text as Qwen 3.5 takes it: patches, and their frames, rows and columns."""
    return {
        "image_grid_thw": np.tile(np.int32([1, _PATCHES_PER_SIDE, _PATCHES_PER_SIDE]), (BATCH, 1, 1)),
        "pixel_values": rng.random((BATCH, _PATCHES_PER_SIDE**2, *patch_shape), np.float32),
    }
