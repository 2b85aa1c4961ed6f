"""The outline of a Keras model, from its config alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flow2onnx.options import Source
from flow2onnx.readers.keras.config import (
    code_refusal,
    custom_refusal,
    is_foreign,
    name_of,
    objects_in,
    runs_code,
)
from flow2onnx.readers.keras.containers import read_config
from flow2onnx.readers.outline import Outline, Problem, SignatureOutline, TensorOutline


def outline(source: Source) -> Outline:
    path = source.path
    return outline_of_config(*read_config(path), path, sorted(path.iterdir()) if path.is_dir() else [path])


def outline_of_config(version: str, config: dict[str, Any], path: Path, files: Sequence[Path]) -> Outline:
    objects, problems = list(objects_in(config)), []
    for item in objects:
        name = str(item["config"].get("name", name_of(item)))
        # A Lambda's bytecode is an object of its own, which need not be told again.
        if item["class_name"] != "__lambda__" and runs_code(item, {}, lambda _: True):
            problems.append(Problem(item["class_name"], name, str(code_refusal(item, path))))
        elif is_foreign(item) or (">" in name_of(item) and not item.get("module")):
            problems.append(Problem(name_of(item), name, str(custom_refusal([item], path))))
    layers = [layer for item in objects for layer in _layers_of(item)]
    ops = Counter(layer["class_name"] for layer in layers if layer["class_name"] != "InputLayer")
    notes = [f"Keras {version} wrote it"]
    if not any(item.get("module") for item in objects):
        notes.append("this file does not say which of its layers are custom; any that are need a --plugin")
    interface = _interface(objects[0]) if objects else SignatureOutline()
    return Outline(
        files, {}, interface, ops, has_own_ops=True, needs_keras=True, problems=problems, notes=notes
    )


def _layers_of(model: dict[str, Any]) -> list[dict[str, Any]]:
    """The first versions of Keras wrote a Sequential's config as the bare list of its layers."""
    layers = model["config"].get("layers", model["config"].get("value"))
    items = layers if isinstance(layers, list) else []
    return [
        next(objects_in(item))
        for item in items
        if isinstance(item, dict) and isinstance(item.get("class_name"), str)
    ]


def _interface(model: dict[str, Any]) -> SignatureOutline:
    settings = [layer["config"] for layer in _layers_of(model)]
    inputs = [
        _input(config) for config in settings if "batch_shape" in config or "batch_input_shape" in config
    ]
    if "output_layers" in model["config"]:
        names = list(_layer_names(model["config"]["output_layers"]))
    else:
        names, inputs = [str(config.get("name")) for config in settings[-1:]], inputs[:1]
    return SignatureOutline(inputs, [TensorOutline(name) for name in names])


def _input(config: dict[str, Any]) -> TensorOutline:
    dims, dtype = config.get("batch_shape") or config.get("batch_input_shape"), config.get("dtype")
    shape = tuple(dim if isinstance(dim, int) else None for dim in dims) if isinstance(dims, list) else None
    return TensorOutline(str(config.get("name")), dtype if isinstance(dtype, str) else None, shape)


def _layer_names(tensors: object) -> Iterator[str]:
    """A tensor is written as its layer's name and two numbers, in any nesting of lists and dicts."""
    match tensors:
        case [str(name), int(), int()]:
            yield name
        case list() | dict():
            for item in tensors.values() if isinstance(tensors, dict) else tensors:
                yield from _layer_names(item)
