"""The models of the sweep: every concrete task and backbone in `keras_hub.models`."""

import inspect

import keras_hub
from keras_hub.models import Backbone, Task

from tools.probe.keras_hub.results import Entry


def entries() -> list[Entry]:
    """List the models by family. A class that has several names comes once, under its own."""
    found = []
    for _, cls in inspect.getmembers(keras_hub.models, inspect.isclass):
        if issubclass(cls, Backbone | Task) and (family := _family(cls)):
            found.append(Entry(family, cls.__name__))
    return sorted(set(found))


def class_named(name: str) -> type:
    """Return an exported class by its own name, which need not be the one that it is exported under."""
    classes = inspect.getmembers(keras_hub.models, inspect.isclass)
    return next(cls for _, cls in classes if cls.__name__ == name)


def _family(cls: type) -> str | None:
    """Return the name of the family's package, or None for an abstract base, which is in no such package."""
    *packages, _ = cls.__module__.removeprefix("keras_hub.src.models.").split(".")
    return packages[0] if packages else None
