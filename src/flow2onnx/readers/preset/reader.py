"""Reading a preset: we check its files, KerasHub builds the model, and TensorFlow traces that to a graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.keras.config import build_model
from flow2onnx.readers.keras.hub_models import read_hub_model
from flow2onnx.readers.keras.language_models import as_causal_lm, read_language_model
from flow2onnx.readers.keras.user_code import UserCode
from flow2onnx.readers.preset.download import DESCRIPTIONS, WEIGHTS, local_folder
from flow2onnx.readers.preset.folder import Preset
from flow2onnx.readers.preset.loading import (
    Loaded,
    load_image_converter,
    load_model,
    refuse_unknown_architecture,
)
from flow2onnx.readers.preset.plain_json import json_in_utf8
from flow2onnx.readers.tokenizers import tokenizer_of_preset
from flow2onnx.readers.tokenizers.files import read_tokenizer_files
from flow2onnx.source.graph import SourceModel

LABELS_KEY = "labels"  # in the file's metadata


def read_preset(
    path: Path,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    plugins: Sequence[str] = (),
    trust_code: bool = False,
    image_converter: bool = False,
    task: str | None = None,
) -> SourceModel:
    """Read the preset in a folder, or at an address `hf://OWNER/NAME`.

    `plugins` may define custom layers, and `trust_code` lets code in the configs run. With `image_converter`,
    the model starts with the preset's resizing and scaling. With `task`, it is read as a language model.
    """
    preset = _checked_preset(path)
    keras = import_framework("keras")
    code = UserCode(plugins, trust_code)

    def load(custom_objects: dict[str, object]) -> tuple[Loaded, Any]:
        # KerasHub takes neither the custom objects nor `safe_mode`, so both reach Keras as scopes.
        safe_mode = import_framework("keras.src.saving.serialization_lib").SafeModeScope(not trust_code)
        with keras.saving.custom_object_scope(custom_objects), safe_mode, json_in_utf8(preset):
            return load_model(preset), load_image_converter(preset)

    # Only the configs of KerasHub's own presets are checked for code and for custom classes. KerasHub never
    # lets Keras deserialize a foreign config.
    configs = [preset.config, preset.task_config, preset.optional_config("image_converter.json")]
    with code.names_for_lambdas(keras):
        loaded, converter = build_model(
            keras, configs if preset.is_own else [], preset.folder / "config.json", code, load
        )
        if task:
            # A foreign model whose head does not load must not get the embedding in its place.
            whole = loaded.model if loaded.why_backbone else as_causal_lm(loaded.model)
            model = read_language_model(whole, partial(tokenizer_of_preset, preset.folder), preset.config)
        else:
            model = read_hub_model(loaded.model, None, inputs, outputs, image_converter, converter)

    labels = None if loaded.why_backbone or not hasattr(loaded.model, "num_classes") else preset.labels()
    notes = (
        [f"this is the backbone alone, without a head: {loaded.why_backbone}"] if loaded.why_backbone else []
    )
    return replace(
        model,
        original=replace(model.original, format="preset", files=preset.files()),
        notes=[*notes, *model.notes],
        metadata={LABELS_KEY: labels} if labels else {},
        stored_types=preset.stored_types(),
        tokenizer_files={} if task else read_tokenizer_files(preset.folder),
    )


def _checked_preset(path: Path) -> Preset:
    """Open a preset and check its files. Its weights are fetched only if KerasHub can use them."""
    import_framework("keras_hub")
    described = Preset.open(local_folder(path, DESCRIPTIONS))
    with json_in_utf8(described):
        refuse_unknown_architecture(described)
    preset = Preset.open(local_folder(path, DESCRIPTIONS + WEIGHTS))
    preset.check_weights()
    return preset
