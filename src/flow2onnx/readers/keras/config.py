"""Building a Keras model from a file as data: nothing in its config may run code or open other files.

Keras's own safe mode covers `.keras` files of Keras 3 alone, so we check every config before Keras sees it.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from flow2onnx.errors import Flow2OnnxError, ModelError, UnsupportedError
from flow2onnx.files import damaged, path_inside
from flow2onnx.readers.frameworks import import_framework, quiet, reason_of
from flow2onnx.readers.interface import listing
from flow2onnx.readers.keras.connections import unconnected_layer

_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")
_MODELS = ("Model", "Functional", "Sequential")
_OP_LAYERS = (
    "TFOpLambda",
    "SlicingOpLambda",
    "TensorFlowOpLayer",
    "InstanceMethod",
    "InstanceProperty",
    "ClassMethod",
)
_OUTSIDE_WORLD = re.compile(
    r"(^|\.)(io|data|raw_ops|summary)\.|file|print|py_?func|numpy_function|save|restore", re.I
)
_MATH_MODULES = re.compile(
    r"builtins|(tf_)?keras\.(src\.)?(activations|ops|backend|initializers|regularizers)|tensorflow\.python\.ops\.(gen_)?(nn|math|array)"
)
_TRAINING_ONLY = ("compile_config", "training_config")


def build_model(keras: ModuleType, config: object, path: Path, load: Callable[[dict[str, Any]], Any]) -> Any:
    """Check `config`, and call `load` with the custom objects that plug-ins have registered."""
    registered = dict(keras.utils.get_custom_objects())
    # A file names a class with its package only if it was registered when the file was written.
    custom = {name.rpartition(">")[2]: item for name, item in registered.items()} | registered
    objects = list(_objects(config))
    for item in objects:
        _check_is_data(item, custom, path)
        layers = item["config"].get("layers")
        if isinstance(layers, list) and (name := unconnected_layer(layers)) is not None:
            raise damaged(path, f"an input of the layer {name!r} comes from nowhere")
    if foreign := [item for item in objects if _is_foreign(item) and _name_of(item) not in custom]:
        raise _custom_objects(keras, foreign, path)
    try:
        with quiet():
            return load(custom)
    except Flow2OnnxError:
        raise
    except Exception as error:  # Keras reports a bad file with whatever exception it runs into
        layers = [
            item for item in objects if "name" in item["config"] and "inbound_nodes" not in item["config"]
        ]
        if unknown := [item for item in layers if not _is_known(keras, item, custom)]:
            raise _custom_objects(keras, unknown, path) from error
        raise ModelError(
            f"{keras.__name__} {keras.__version__} cannot load {path} ({reason_of(error)}): register custom "
            "objects in a module for --plugin, or export a SavedModel from the Keras that wrote the file"
        ) from error


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """Every serialized object, with a dict for its config."""
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += reversed(item)
        elif isinstance(item, dict):
            pending += [value for key, value in item.items() if key not in _TRAINING_ONLY]
            if isinstance(item.get("class_name"), str):
                settings = item.get("config")
                yield {**item, "config": settings if isinstance(settings, dict) else {"value": settings}}


def _name_of(item: Mapping[str, Any]) -> str:
    if item["class_name"] == "function":
        return str(item["config"].get("value"))
    return str(item.get("registered_name") or item["class_name"])


def _is_foreign(item: Mapping[str, Any]) -> bool:
    """Whether loading it would import a module that the file chooses."""
    module = item.get("module")
    is_function = item["class_name"] == "function" and module == "builtins"
    return bool(module) and not is_function and str(module).partition(".")[0] not in _OWN_PACKAGES


def _is_known(keras: ModuleType, item: Mapping[str, Any], custom: Mapping[str, Any]) -> bool:
    name = item["class_name"]
    built_in = name in _MODELS + _OP_LAYERS or hasattr(keras.layers, name) or item.get("module")
    return bool(built_in) or name.endswith("Policy") or _name_of(item) in custom


def _check_is_data(item: Mapping[str, Any], custom: Mapping[str, Any], path: Path) -> None:
    kind, config = item["class_name"].rpartition(">")[2], item["config"]
    function = config.get("function")
    if kind == "Lambda":
        is_code = lambda key: (
            config.get(f"{key}_type") in ("lambda", "function") and str(config.get(key)) not in custom
        )
        runs_code = any(map(is_code, ("function", "output_shape", "mask"))) or isinstance(function, list)
        runs_code |= isinstance(function, dict) and function.get("class_name") == "__lambda__"
    elif kind == "function":
        runs_code = (
            _name_of(item) not in custom
            and not _is_foreign(item)
            and not _MATH_MODULES.match(str(item.get("module")))
        )
    elif kind in ("TFOpLambda", "SlicingOpLambda"):
        runs_code = not _is_tensor_op(str(function))
    elif kind == "TensorFlowOpLayer":
        node = config.get("node_def")
        runs_code = not isinstance(node, dict) or bool(_OUTSIDE_WORLD.search(str(node.get("op"))))
    else:
        runs_code = kind in ("__lambda__", "TFSMLayer", "TorchModuleWrapper")
    if runs_code:
        raise UnsupportedError(
            f"the {kind} {config.get('name', _name_of(item))!r} in {path} would run code from the file: "
            "if you trust it, load it with Keras yourself, and pass the model to flow2onnx.convert.from_keras"
        )
    if isinstance(vocabulary := config.get("vocabulary"), str):
        path_inside(path, vocabulary if "://" in vocabulary else os.path.abspath(vocabulary))


def _is_tensor_op(name: str) -> bool:
    """Keras turns into layers only those functions of TensorFlow that dispatch on their tensors."""
    import_framework("tensorflow")
    from tensorflow.python.util.tf_export import get_symbol_from_name

    symbol = get_symbol_from_name(name)
    return hasattr(symbol, "_tf_fallback_dispatchers") and not _OUTSIDE_WORLD.search(name)


def _custom_objects(keras: ModuleType, items: list[dict[str, Any]], path: Path) -> UnsupportedError:
    names = listing(dict.fromkeys(map(_name_of, items)))
    return UnsupportedError(
        f"{path} uses custom layers or objects: {names}. Define them with "
        f"@{keras.__name__}.utils.register_keras_serializable() in a module, and pass that to --plugin"
    )
