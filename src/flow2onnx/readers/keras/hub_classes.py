"""Letting a Keras config name KerasHub's classes, but not its helper functions.

KerasHub registers its models and layers with Keras as it is imported, so such a file needs no plug-in. But it
registers its helper functions too, and some of those write files or upload folders. A config must not be
able to call them.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from flow2onnx.readers.frameworks import import_framework, quiet

_PACKAGES = ("keras_hub", "keras_nlp")  # the second is KerasHub's earlier name
_ACTIVATIONS = ("gelu_approximate",)  # the only functions of KerasHub that a layer's config names


def is_hub_item(item: Mapping[str, Any]) -> bool:
    """Tell whether a serialized object in a config says that it comes from KerasHub."""
    module, registered_name = str(item.get("module")), str(item.get("registered_name"))
    return module.partition(".")[0] in _PACKAGES or registered_name.partition(">")[0] in _PACKAGES


def is_hub_object(class_or_function: object) -> bool:
    """Tell whether KerasHub defines this class or function."""
    return str(getattr(class_or_function, "__module__", "")).partition(".")[0] in _PACKAGES


def unregistered_classes(items: Iterable[Mapping[str, Any]]) -> dict[str, object]:
    """Import KerasHub if an item comes from it, and return the classes that items name only by their module.

    KerasHub does not register the inner layers of its models. A name that leads to no class which can be
    built from a config is left out, and so is refused later like any unknown layer.
    """
    classes: dict[str, object] = {}
    for item in filter(is_hub_item, items):
        import_framework("keras_hub")
        found = getattr(sys.modules.get(str(item.get("module"))), item["class_name"], None)
        if isinstance(found, type) and is_hub_object(found) and hasattr(found, "from_config"):
            classes[str(item.get("registered_name") or item["class_name"])] = found
    return classes


@contextmanager
def without_hub_helpers(keras: ModuleType) -> Iterator[None]:
    """Take KerasHub's helper functions out of the registry of Keras, for as long as the block runs."""
    registry = keras.utils.get_custom_objects()
    with quiet():  # its lock keeps other threads from loading a model while the registry is changed
        helpers = {name: item for name, item in registry.items() if _is_helper(item)}
        for name in helpers:
            del registry[name]
        try:
            yield
        finally:
            registry.update(helpers)


def _is_helper(item: Any) -> bool:
    return is_hub_object(item) and not isinstance(item, type) and item.__name__ not in _ACTIVATIONS
