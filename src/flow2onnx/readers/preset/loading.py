"""Letting KerasHub build the model of a preset: its task if all its weights load, and else its backbone.

A *task* is a backbone with a head. A preset is KerasHub's *own* if KerasHub saved it, and *foreign* if it
comes from transformers or timm.
"""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.readers.frameworks import import_framework, reason_of
from flow2onnx.readers.preset.folder import Preset
from flow2onnx.readers.preset.plain_json import PRESET_UTILS
from flow2onnx.readers.preset.unloaded import unloaded_weights, watching_assignments
from flow2onnx.source.interface import listing

# The task of KerasHub for each kind of class in transformers, by how the class's name ends.
_TASKS = {
    "ForCausalLM": "CausalLM",
    "LMHeadModel": "CausalLM",
    "ForConditionalGeneration": "CausalLM",  # which is also the base of KerasHub's Seq2SeqLM
    "ForImageClassification": "ImageClassifier",
    "ForMaskedLM": "MaskedLM",
    "ForSequenceClassification": "TextClassifier",
}
# The steps of a sentence-transformers model that KerasHub's TextEmbedder has too. It would skip any other.
_EMBEDDER_STEPS = {"Transformer", "Pooling", "Normalize"}


class Loaded(NamedTuple):
    """A model whose weights all come from its files."""

    model: Any
    why_backbone: str = ""  # why the head is missing, or empty if the model has all that was saved


def refuse_unknown_architecture(preset: Preset) -> None:
    """Refuse a foreign preset for which KerasHub has no model. That needs only its config."""
    try:
        import_framework(PRESET_UTILS).get_preset_loader(os.path.abspath(preset.folder))
    except (ValueError, AttributeError) as error:
        raise UnsupportedError(
            f"KerasHub has no model for the architecture {preset.architecture}: load it with its own library,"
            " and export it from there, as docs/hugging-face.md shows"
        ) from error


def load_model(preset: Preset) -> Loaded:
    """Build the task without its preprocessor, or only the backbone if the head cannot be loaded.

    Refuse the preset if a weight of the backbone is not loaded, since that weight would stay random.
    """
    with watching_assignments() as assigned:
        task = _load_task(preset)
        backbone = _load_backbone(preset) if task is None else task.backbone
    if task is not None and not unloaded_weights(task, assigned, is_own_preset=preset.is_own):
        return Loaded(task)
    if unloaded := unloaded_weights(backbone, assigned, is_own_preset=preset.is_own):
        raise ModelError(
            f"KerasHub loads no values for the weights {listing(unloaded)} from {preset.folder}, and would"
            " draw them at random: build the model with all its weights, and save it with save_to_preset"
        )
    if task is not None:
        return Loaded(backbone, f"KerasHub loads no weights for the head of {preset.architecture}")
    if _has_head(preset):
        return Loaded(backbone, f"KerasHub has no task that loads this {preset.architecture}")
    return Loaded(backbone)


def _load_task(preset: Preset) -> Any:
    """Return the preset's task, or None if it has none, or if KerasHub has none of that kind."""
    models = import_framework("keras_hub").models
    location = os.path.abspath(preset.folder)  # a relative path could be taken for a preset on Kaggle
    if preset.task_config:
        task_class = import_framework("keras").saving.get_registered_object(
            preset.task_config.get("registered_name")
        )
        if not hasattr(task_class, "from_preset"):
            raise ModelError(f"{preset.file('task.json')} names no task of KerasHub: save the preset again")
        return task_class.from_preset(location, preprocessor=None, compile=False, **_named_dtype(preset))
    name = _task_name(preset)
    if name is None:
        return None
    # A text classifier needs `num_classes`, which is 2 by default in transformers. An image classifier must
    # not get it: KerasHub reads it from the config, and skips the weights of the head if it is passed.
    classes = {"num_classes": len(preset.config.get("id2label") or "01")} if name == "TextClassifier" else {}
    # KerasHub raises errors of several kinds for a task that it lacks, so all are ignored. If the files are
    # at fault, loading the backbone fails next and reports that.
    with suppress(Exception):
        return getattr(models, name).from_preset(location, preprocessor=None, compile=False, **classes)
    return None


def _named_dtype(preset: Preset) -> dict[str, str]:
    """Return the `dtype` argument for `from_preset` if the config has the dtype as a string, or else nothing.

    KerasHub expects a dict there, and fails on a string such as Moonshine's unless the argument is passed.
    """
    dtype = preset.config["config"].get("dtype")
    return {"dtype": dtype} if isinstance(dtype, str) else {}


def _task_name(preset: Preset) -> str | None:
    """Return the kind of KerasHub's task that does what a foreign preset's model does, if there is one."""
    if preset.is_own:
        return None
    if steps := preset.embedder_steps():
        return "TextEmbedder" if steps <= _EMBEDDER_STEPS and _has_plain_pooling(preset) else None
    if "model_type" not in preset.config:  # only a config of timm lacks this key
        return "ImageClassifier" if preset.config.get("num_classes") else None
    return next((task for ending, task in _TASKS.items() if preset.architecture.endswith(ending)), None)


def _has_plain_pooling(preset: Preset) -> bool:
    """Tell whether an embedder takes the first token, the mean or the maximum, and no mix of them.

    KerasHub would take the mean in the place of any other pooling.
    """
    settings = preset.optional_config("1_Pooling/config.json") or {}
    modes = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True]
    return [mode for mode in modes if mode != "include_prompt"] in (
        ["cls_token"],
        ["mean_tokens"],
        ["max_tokens"],
    )


def _has_head(preset: Preset) -> bool:
    """Tell whether a foreign preset was saved with more than a backbone, as in `BertForQuestionAnswering`."""
    if preset.is_own:
        return False
    return bool(_task_name(preset) or preset.embedder_steps()) or "For" in preset.architecture


def _load_backbone(preset: Preset) -> Any:
    """Return the preset's backbone."""
    backbone_class = import_framework("keras_hub").models.Backbone
    location = os.path.abspath(preset.folder)
    if preset.is_own:
        # KerasHub drops the saved dtype of a backbone, and with it the record of which layers are quantized.
        dtype = preset.config["config"].get("dtype")
        is_quantized = isinstance(dtype, dict) and dtype.get("class_name") != "DTypePolicy"
        return backbone_class.from_preset(
            location, **({"dtype": dtype} if is_quantized else _named_dtype(preset))
        )
    try:
        return backbone_class.from_preset(location)
    except Exception as error:  # KerasHub reports a bad file with whatever exception it runs into
        raise UnsupportedError(
            f"KerasHub cannot load {preset.folder} ({reason_of(error)}): load the model with its own library,"
            " and export it from there, as docs/hugging-face.md shows"
        ) from error


def load_image_converter(preset: Preset) -> Any:
    """Return the layer that resizes and scales the preset's images, or None if KerasHub finds none."""
    if preset.is_own:
        config = preset.optional_config("image_converter.json")
        return config and import_framework("keras").saving.deserialize_keras_object(config)
    with suppress(ValueError, KeyError, FileNotFoundError):  # there is none, or its settings are missing
        return import_framework("keras_hub").layers.ImageConverter.from_preset(os.path.abspath(preset.folder))
    return None
