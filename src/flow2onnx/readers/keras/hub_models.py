"""Reading a model of KerasHub that has been built, whether from a preset, from a Keras file or by the user.

KerasHub has two kinds of model. A *backbone* is a network without a head. A *task*, such as a text
classifier, is a backbone with a head, and may have a *preprocessor*. That holds a tokenizer, or an *image
converter*, which resizes and scales images. Calling a task does not run its preprocessor, so the ONNX file
takes what the preprocessor gives.
"""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flow2onnx.errors import UsageError
from flow2onnx.options import TEXT_GENERATION
from flow2onnx.readers import keras_interface
from flow2onnx.readers.frameworks import import_framework, quiet
from flow2onnx.readers.in_memory import read_keras_model
from flow2onnx.readers.keras.hub_classes import is_hub_object
from flow2onnx.readers.keras.language_models import is_causal_lm
from flow2onnx.readers.tokenizers.files import read_tokenizer_files
from flow2onnx.source.graph import SourceModel

_IMAGE_KEYS = ("images", "pixel_values")  # what KerasHub's models call the images in a dict of inputs


def is_hub_model(model: object) -> bool:
    """Tell whether this is a task or a backbone. KerasHub is not imported to find out."""
    hub = sys.modules.get("keras_hub")
    return hub is not None and isinstance(model, hub.models.Task | hub.models.Backbone)


def read_hub_model(
    model: Any,
    input_signature: object = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    image_converter: bool = False,
    converter: Any = None,
) -> SourceModel:
    """Trace what a model's `predict` does after the preprocessor. The keys of dicts name the tensors.

    With `image_converter`, the graph starts with the image converter. That is `converter` if it is given, as
    for a preset, which is loaded without its preprocessor. Otherwise it is the preprocessor's.
    """
    preprocessor = getattr(model, "preprocessor", None)
    converter = converter or getattr(preprocessor, "image_converter", None)
    if image_converter and converter is None:
        raise UsageError("KerasHub finds no image converter for this model: leave out --image-converter")

    def predict(x: Any) -> Any:
        if image_converter:
            x = _with_converted_images(x, converter)
        # An object detector has a step of its own, which also decodes the boxes.
        return model.predict_step(x) if is_hub_object(model.predict_step) else model(x, training=False)

    if input_signature is None and getattr(model, "inputs", None):
        input_signature = [_specs(model, takes_any_image=image_converter)]
    has_one_argument = image_converter or getattr(model, "inputs", None)
    read = read_keras_model(
        model, input_signature, inputs, outputs, True, predict if has_one_argument else None
    )
    notes = [_note_on_converter(converter)] if converter is not None and not image_converter else []
    if is_causal_lm(model):
        notes.append(
            "this file has no cache, so it computes the whole text for each new token;"
            f" --task {TEXT_GENERATION} writes a folder that generates text at full speed"
        )
    return replace(read, notes=[*read.notes, *notes], tokenizer_files=_tokenizer_files(model, preprocessor))


def _specs(model: Any, *, takes_any_image: bool) -> Any:
    """Return the specs of a model's inputs, nested as it takes them. In a dict, the keys name them."""
    tf = import_framework("tensorflow")
    specs = keras_interface.own_specs(model, tf.TensorSpec)
    nested = keras_interface.nested_inputs(model)
    if isinstance(nested, Mapping):
        specs = [tf.TensorSpec(x.shape, x.dtype, key) for key, x in keras_interface.keyed_leaves(nested)]
    packed = tf.nest.pack_sequence_as(nested, specs)
    return _with_converted_images(packed, _of_any_size) if takes_any_image else packed


def _of_any_size(spec: Any) -> Any:
    """Return the spec of float32 images with the same channels, and with an open height and width."""
    tf, keras = import_framework("tensorflow"), import_framework("keras")
    shape = [None] * len(spec.shape)
    channel_axis = -1 if keras.config.image_data_format() == "channels_last" else -3
    shape[channel_axis] = spec.shape[channel_axis]
    return tf.TensorSpec(shape, tf.float32, spec.name)


def _with_converted_images(x: Any, convert: Any) -> Any:
    """Apply `convert` to the images among a model's inputs, which are one tensor or a dict."""
    if not isinstance(x, Mapping):
        return convert(x)
    key = next((key for key in _IMAGE_KEYS if key in x), None)
    if key is None:
        raise UsageError(f"none of the inputs {', '.join(x)} holds images: leave out --image-converter")
    return {**x, key: convert(x[key])}


def _note_on_converter(converter: Any) -> str:
    """Say that the caller must prepare the images, since raw pixels would give wrong results and no error."""
    size = getattr(converter, "image_size", None)
    resized = f"resized to {size[0]} by {size[1]} and " if size else ""
    return (
        f"the file takes images as the preset's converter gives them, {resized}scaled;"
        " --image-converter puts those steps into the file"
    )


def _tokenizer_files(model: Any, preprocessor: Any) -> dict[str, bytes]:
    """Return the files of a task's tokenizer, as a preset holds them, or none if it has no tokenizer."""
    if not hasattr(preprocessor, "save_to_preset") or not _has_tokenizer(preprocessor):
        return {}
    keras = import_framework("keras")
    with tempfile.TemporaryDirectory(prefix="flow2onnx-") as scratch, quiet():
        preprocessor.save_to_preset(scratch)
        backbone = keras.saving.serialize_keras_object(model.backbone)
        Path(scratch, "config.json").write_text(json.dumps(backbone, indent=4), encoding="utf-8")
        return read_tokenizer_files(Path(scratch))


def _has_tokenizer(preprocessor: Any) -> bool:
    """Tell whether a layer of the preprocessor is a tokenizer. Some have several, under other names."""
    tokenizer_class = import_framework("keras_hub").tokenizers.Tokenizer
    return any(isinstance(layer, tokenizer_class) for layer in preprocessor._flatten_layers())
