"""Checking a Keras config, and letting Keras build the model only if that runs no code from the file.

A config is JSON in which each layer, function or other object is a dict such as

    {"module": "keras.layers", "class_name": "Dense", "config": {"name": "dense", "units": 8}}

We call such a dict an *item*. Keras imports the module and calls the class, and a Lambda layer even holds
Python bytecode. Keras's own safe mode covers only the `.keras` files of Keras 3, so we check every config
before Keras sees it. With `--trust-code`, the file's own code may run.

A *custom object* is a class or function that is not part of Keras. It must come from KerasHub, or from
the user's plug-ins.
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
from flow2onnx.readers.keras.connections import unconnected_layer
from flow2onnx.readers.keras.hub_classes import unregistered_classes, without_hub_helpers
from flow2onnx.readers.keras.tied_embeddings import tying_as_saved
from flow2onnx.readers.keras.user_code import UserCode
from flow2onnx.source.interface import listing

_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")
_MODELS = ("Model", "Functional", "Sequential")
# The layers with which Keras 2 wraps a TensorFlow op that a model applies directly to a tensor.
_OP_LAYERS = (
    "TFOpLambda",
    "SlicingOpLambda",
    "TensorFlowOpLayer",
    "InstanceMethod",
    "InstanceProperty",
    "ClassMethod",
)
# The members of ragged and sparse tensors that Keras 2 wraps in the last three of those.
_TENSOR_MEMBERS = re.compile(
    r"(with_|flat_|with_flat_)?values|(nested_)?(row_[a-z]+|value_rowids)|with_row_splits_dtype|nrows|indices"
    r"|(bounding|dense)_shape|merge_dims|to_tensor|to_sparse"
)
# The names of functions and ops that may touch files, print, or call Python code.
_OUTSIDE_WORLD = re.compile(
    r"(^|\.)(io|data|raw_ops|summary)\.|file|print|py_?func|numpy_function|save|restore", re.I
)
# The modules whose functions a config may name, as for an activation. Keras writes `builtins` as the module
# of a function that it looks up by name, among the custom objects and its own.
_MATH_MODULES = re.compile(
    r"builtins|(tf_)?keras\.(src\.)?(activations|ops|backend|initializers|regularizers|losses|metrics)"
    r"|tensorflow\.python\.ops\.(gen_)?(nn|math|array)"
)
# We load with `compile=False`, so Keras does not build what the outermost model has under these keys. It does
# compile a model inside that one.
_TRAINING_ONLY = ("compile_config", "training_config")
# The settings that KerasHub's tokenizers take either as their content, or as the name of a file to read.
_TEXT_OR_FILE = ("merges", "proto", "special_tokens", "language_tokens")


def build_model(
    keras: ModuleType, config: object, path: Path, code: UserCode, load: Callable[[dict[str, object]], object]
) -> Any:
    """Check `config`, and return the model that `load` builds when it is given the custom objects by name."""
    objects = list(objects_in(config))
    from_hub = unregistered_classes(objects)
    with without_hub_helpers(keras), tying_as_saved(keras, objects):
        custom = _checked_custom_objects(objects, from_hub | code.objects(keras), path, code)
        return _load(keras, objects, custom, path, load)


def _checked_custom_objects(
    objects: list[dict[str, Any]], custom: dict[str, object], path: Path, code: UserCode
) -> dict[str, object]:
    """Refuse an item that would run code or that nothing defines. Return `custom` under the file's names."""
    # A file names a registered class as "Package>Name". A plug-in's class `Name` will do for that, even if
    # the plug-in does not register it.
    short_names = {name: name.rpartition(">")[2] for name in map(name_of, objects)}
    custom = {name: custom[short] for name, short in short_names.items() if short in custom} | custom
    for item in objects:
        if not code.is_trusted and runs_code(item, custom, _is_tensor_op):
            raise code_refusal(item, path)
        _check_settings(item["config"], path)
    missing = [item for item in objects if is_from_other_package(item) and name_of(item) not in custom]
    if missing:
        raise custom_refusal(missing, path)
    return custom


def _load(
    keras: ModuleType,
    objects: list[dict[str, Any]],
    custom: dict[str, object],
    path: Path,
    load: Callable[[dict[str, object]], object],
) -> object:
    """Call `load`. If Keras fails, the likeliest cause is a layer that it does not know, so name those."""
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
            raise custom_refusal(unknown, path) from error
        raise ModelError(
            f"{keras.__name__} {keras.__version__} cannot load {path} ({reason_of(error)}): define custom "
            "objects in a module for --plugin, or export a SavedModel from the Keras that wrote the file"
        ) from error


def _check_settings(settings: Mapping[str, Any], path: Path) -> None:
    """Refuse a layer whose vocabulary file lies outside the folder, or a model whose layers do not connect.

    Keras opens a vocabulary relative to the working folder, so that is the path that we check.
    """
    vocabulary = settings.get("vocabulary")
    if isinstance(vocabulary, str):
        path_inside(path, vocabulary if "://" in vocabulary else os.path.abspath(vocabulary))
    for key in _TEXT_OR_FILE:
        if isinstance(value := settings.get(key), str) and os.path.lexists(value):
            path_inside(path, os.path.abspath(value))
    layers = settings.get("layers")
    if isinstance(layers, list):
        name = unconnected_layer(layers)
        if name is not None:
            raise damaged(path, f"an input of the layer {name!r} comes from nowhere")


def objects_in(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every item in a config, each before the items that it holds.

    The "config" of each is a dict. Where the file has anything else, such as a function's name, that is put
    under the key "value".
    """
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += reversed(item)
        elif isinstance(item, dict):
            skipped = _TRAINING_ONLY if item is config else ()
            pending += [value for key, value in item.items() if key not in skipped]
            if isinstance(item.get("class_name"), str):
                settings = item.get("config")
                yield {**item, "config": settings if isinstance(settings, dict) else {"value": settings}}


def name_of(item: Mapping[str, Any]) -> str:
    """Return the name under which Keras looks an item up among the custom objects."""
    if item["class_name"] == "function":
        return str(item["config"].get("value"))
    return str(item.get("registered_name") or item["class_name"])


def is_from_other_package(item: Mapping[str, Any]) -> bool:
    """Tell whether loading an item would import a module that is not part of Keras or TensorFlow."""
    module = item.get("module")
    is_function = item["class_name"] == "function" and module == "builtins"
    return bool(module) and not is_function and str(module).partition(".")[0] not in _OWN_PACKAGES


def _is_known(keras: ModuleType, item: Mapping[str, Any], custom: Mapping[str, Any]) -> bool:
    """Tell whether Keras can find an item's class: it is built in, names its module, or is in `custom`."""
    name = item["class_name"]
    is_built_in = name in _MODELS + _OP_LAYERS or hasattr(keras.layers, name) or name.endswith("Policy")
    return is_built_in or bool(item.get("module")) or name_of(item) in custom


def runs_code(
    item: Mapping[str, Any], custom: Mapping[str, object], is_tensor_op: Callable[[str], bool]
) -> bool:
    """Tell whether loading or calling an item could run code that the file chooses, and not only tensor math.

    What `custom` defines is the user's own code, and so is allowed. `is_tensor_op` tells whether a function
    of TensorFlow, given by name, is one that Keras may have wrapped in a layer.
    """
    kind = item["class_name"].rpartition(">")[2]
    config = item["config"]
    function = config.get("function")
    if kind == "Lambda":
        return _lambda_holds_code(config, custom)
    if kind == "function":
        # A function of another package is refused too, but as a custom object that is missing.
        is_math = _MATH_MODULES.match(str(item.get("module")))
        return name_of(item) not in custom and not is_from_other_package(item) and not is_math
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        return bool(_OUTSIDE_WORLD.search(str(function))) or not is_tensor_op(str(function))
    if kind in ("InstanceMethod", "InstanceProperty"):
        return not _TENSOR_MEMBERS.fullmatch(str(config.get("attr_name")))
    if kind == "ClassMethod":
        return config.get("cls_symbol") != "RaggedTensor" or not str(config.get("method_name")).startswith(
            "from_"
        )
    if kind == "TensorFlowOpLayer":
        node = config.get("node_def")
        return not isinstance(node, dict) or bool(_OUTSIDE_WORLD.search(str(node.get("op"))))
    return kind in ("__lambda__", "TFSMLayer", "TorchModuleWrapper")


def _lambda_holds_code(config: Mapping[str, Any], custom: Mapping[str, object]) -> bool:
    """Tell whether a Lambda layer holds bytecode, or names a function that the user has not supplied.

    Bytecode is an item of the class `__lambda__`, or in older files a list. The layer's output shape and its
    mask may be functions too.
    """
    function = config.get("function")
    if isinstance(function, list):
        return True
    if isinstance(function, dict) and function.get("class_name") == "__lambda__":
        return True
    return any(
        config.get(f"{key}_type") in ("lambda", "function") and str(config.get(key)) not in custom
        for key in ("function", "output_shape", "mask")
    )


def _is_tensor_op(name: str) -> bool:
    """Tell whether `name`, such as "math.add", is a function of TensorFlow that dispatches on its tensors.

    Keras turns only such functions into layers, so a file that names any other was not written by Keras.
    """
    import_framework("tensorflow")
    from tensorflow.python.util.tf_export import get_symbol_from_name

    return hasattr(get_symbol_from_name(name), "_tf_fallback_dispatchers")


def code_refusal(item: Mapping[str, Any], path: Path) -> UnsupportedError:
    """Return the error for an item that would run code from a file which the user has not trusted."""
    kind = item["class_name"].rpartition(">")[2]
    name = item["config"].get("name", name_of(item))
    return UnsupportedError(
        f"the {kind} {name!r} in {path} would run code from the file: if you trust it, pass --trust-code"
    )


def custom_refusal(items: list[dict[str, Any]], path: Path) -> UnsupportedError:
    """Return the error for custom objects that no plug-in defines."""
    return UnsupportedError(
        f"{path} uses custom layers or objects: {listing(dict.fromkeys(map(name_of, items)))}. "
        "Define or import them under these names in a Python file, and pass that to --plugin"
    )
