"""Reading a preset's configs and checking its files of weights, without importing KerasHub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np

from flow2onnx.errors import ModelError
from flow2onnx.files import damaged, files_matching, path_inside, read_head, read_json
from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.keras.containers import check_weights
from flow2onnx.source.graph import DType

_INDEXES = ("model.weights.json", "model.safetensors.index.json")  # which list the shards of a large model
_WEIGHTS = ("model*.weights.h5", "task.weights.h5", "model*.safetensors")
_SIXTEEN_BITS: list[DType] = [np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)]


@dataclass(frozen=True)
class Preset:
    """The folder of a preset, and its configs."""

    folder: Path
    config: dict[str, Any]  # of the backbone in KerasHub's own preset, and else of the whole model
    task_config: dict[str, Any] | None  # only KerasHub's own preset of a task has one

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the configs, and refuse a folder whose `config.json` is of no kind that KerasHub knows."""
        config = read_json(folder / "config.json")
        if not config.keys() & {"registered_name", "model_type", "architecture"}:
            raise ModelError(
                f"{folder} is no preset, as its config.json was written by neither KerasHub, transformers nor"
                " timm: load its weights into the model's code, and export that"
            )
        preset = cls(folder, config, None)
        return cls(folder, config, preset.optional_config("task.json")) if preset.is_own else preset

    @property
    def is_own(self) -> bool:
        """Whether KerasHub saved it."""
        return "registered_name" in self.config

    @property
    def architecture(self) -> str:
        """The class of the model that was saved, such as "BertForMaskedLM", or timm's name for it."""
        if self.is_own:
            return str((self.task_config or self.config).get("class_name"))
        classes = self.config.get("architectures")
        if isinstance(classes, list) and classes:
            return str(classes[0])
        return str(self.config.get("architecture") or self.config.get("model_type"))

    def optional_config(self, name: str) -> dict[str, Any] | None:
        """Read a JSON file of the preset, or return None if it has no such file."""
        return read_json(self.file(name)) if os.path.lexists(self.folder / name) else None

    def file(self, name: str) -> Path:
        """Return the path of one of the preset's files, which must lie inside its folder."""
        return path_inside(self.folder / "config.json", name)

    def files(self) -> list[Path]:
        """Return the files that make up the model, with `config.json` first."""
        return files_matching(self.folder, ("config.json", "task.json", "image_converter.json", *_WEIGHTS))

    def labels(self) -> str | None:
        """Return the names of a classifier's classes as a JSON list, or None if the preset has none."""
        labels = self.config.get("id2label") or self.config.get("label_names")
        if isinstance(labels, dict):
            labels = [labels.get(str(number)) for number in range(len(labels))]
        is_complete = isinstance(labels, list) and all(isinstance(label, str) for label in labels)
        return json.dumps(labels) if is_complete else None

    def stored_types(self) -> list[DType]:
        """Return the 16-bit float types that the config names. KerasHub loads such weights as float32.

        These types are only tried: a weight is stored in one only if no number changes. So it does no harm
        if the config names a type for another reason.
        """
        text = json.dumps(self.config)  # each library has its own keys for it, also in nested configs
        return [dtype for dtype in _SIXTEEN_BITS if f'"{dtype.name}"' in text]

    def check_weights(self) -> None:
        """Refuse weights that are missing, that are no real download, or that lie outside the folder."""
        files = [*self._shards(), *files_matching(self.folder, _WEIGHTS)]
        if not files:
            raise ModelError(
                f"{self.folder} has no weights that KerasHub reads: it needs model.safetensors, or the"
                " model.weights.h5 that save_to_preset writes"
            )
        for file in files:
            read_head(self.file(file.relative_to(self.folder).as_posix()), "the file of weights")
        if self.is_own:
            check_weights(self.folder)
        else:
            for file in files:
                _check_safetensors(file)

    def embedder_steps(self) -> set[str]:
        """Return the class names in the `modules.json` of sentence-transformers, or none without the file."""
        if not os.path.lexists(self.folder / "modules.json"):
            return set()
        file = self.file("modules.json")
        try:
            return {step["type"].rpartition(".")[2] for step in json.loads(file.read_bytes())}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(file, "it is no list of steps") from error

    def _shards(self) -> list[Path]:
        """Return the files that an index lists. Keras's index may give a list of files for one entry."""
        shards = set()
        for name in _INDEXES:
            if index := self.optional_config(name):
                places = index.get("weight_map")
                if not isinstance(places, dict):
                    raise damaged(self.folder / name, "it has no weight_map")
                for place in places.values():
                    shards |= set(map(str, place if isinstance(place, list) else [place]))
        return [self.file(name) for name in sorted(shards)]


def _check_safetensors(file: Path) -> None:
    """Refuse a file whose header is broken, or lists more bytes than the file has."""
    safetensors = import_framework("safetensors")
    try:
        with safetensors.safe_open(file, "np"):
            pass
    except safetensors.SafetensorError as error:
        raise damaged(file, str(error)) from error
