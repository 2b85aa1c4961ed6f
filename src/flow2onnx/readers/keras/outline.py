"""The outline of a Keras model, for `flow2onnx inspect`.

It comes from the config alone, so it needs no Keras, and runs nothing from the file. An *item* is one
serialized object in the config, as `config.py` explains.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flow2onnx.options import Source
from flow2onnx.readers.keras.config import (
    code_refusal,
    custom_refusal,
    is_from_other_package,
    name_of,
    objects_in,
    runs_code,
)
from flow2onnx.readers.keras.containers import read_config
from flow2onnx.readers.keras.hub_classes import is_hub_item
from flow2onnx.readers.outline import Outline, Problem, SignatureOutline, TensorOutline


def outline(source: Source) -> Outline:
    """Describe the Keras model in a file or a folder."""
    path = source.path
    version, config = read_config(path)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return outline_of_config(version, config, path, files)


def outline_of_config(version: str, config: dict[str, Any], path: Path, files: Sequence[Path]) -> Outline:
    """Describe a model's inputs, outputs and layers, and what in it needs `--trust-code` or a plug-in."""
    objects = list(objects_in(config))
    problems = problems_in(config, path)
    layers = [layer for item in objects for layer in _layers_of(item)]
    ops = Counter(layer["class_name"] for layer in layers if layer["class_name"] != "InputLayer")
    notes = [f"Keras {version} wrote it"]
    if not any(item.get("module") for item in objects):
        notes.append("this file does not say which of its layers are custom; any that are need a --plugin")
    interface = _interface(objects[0]) if objects else SignatureOutline()
    return Outline(
        files, {}, interface, ops, has_own_ops=True, needs_keras=True, problems=problems, notes=notes
    )


def problems_in(config: dict[str, Any], path: Path) -> list[Problem]:
    """Return what in a config needs `--trust-code` or a plug-in."""
    problems = []
    for item in objects_in(config):
        name = str(item["config"].get("name", name_of(item)))
        # A Lambda's bytecode is an item of its own, but only the layer is reported. Without TensorFlow we
        # cannot check the function of an op layer, and take it for a tensor op.
        if item["class_name"] != "__lambda__" and runs_code(item, {}, lambda _: True):
            problems.append(Problem(item["class_name"], name, str(code_refusal(item, path))))
        elif _needs_a_plugin(item):
            problems.append(Problem(name_of(item), name, str(custom_refusal([item], path))))
    return problems


def _needs_a_plugin(item: dict[str, Any]) -> bool:
    """Tell whether an item is a custom object. In older files, only a name like "Package>Name" shows it."""
    is_custom = is_from_other_package(item) or (">" in name_of(item) and not item.get("module"))
    return is_custom and not is_hub_item(item)


def _layers_of(model: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the layers of an item that is a model, and none for any other.

    The first versions of Keras wrote the config of a Sequential model as the bare list of its layers.
    """
    layers = model["config"].get("layers", model["config"].get("value"))
    items = layers if isinstance(layers, list) else []
    return [
        next(objects_in(item))
        for item in items
        if isinstance(item, dict) and isinstance(item.get("class_name"), str)
    ]


def _interface(model: dict[str, Any]) -> SignatureOutline:
    """Return a model's inputs, which are the layers that state a shape, and the names of its outputs.

    A Sequential model lists no output layers. It has one input, and its last layer is its output.
    """
    settings = [layer["config"] for layer in _layers_of(model)]
    inputs = [
        _input(config) for config in settings if "batch_shape" in config or "batch_input_shape" in config
    ]
    if "output_layers" in model["config"]:
        names = list(_layer_names(model["config"]["output_layers"]))
    else:
        names = [str(config.get("name")) for config in settings[-1:]]
        inputs = inputs[:1]
    return SignatureOutline(inputs, [TensorOutline(name) for name in names])


def _input(config: dict[str, Any]) -> TensorOutline:
    """Describe the input that a layer's settings declare. The key for the shape depends on the version."""
    dims = config.get("batch_shape") or config.get("batch_input_shape")
    dtype = config.get("dtype")
    shape = tuple(dim if isinstance(dim, int) else None for dim in dims) if isinstance(dims, list) else None
    return TensorOutline(str(config.get("name")), dtype if isinstance(dtype, str) else None, shape)


def _layer_names(tensors: object) -> Iterator[str]:
    """Yield the layer of each tensor in a nest of lists and dicts. A tensor is `[layer, call, output]`."""
    match tensors:
        case [str(name), int(), int()]:
            yield name
        case list(items):
            for item in items:
                yield from _layer_names(item)
        case dict(items):
            for item in items.values():
                yield from _layer_names(item)
