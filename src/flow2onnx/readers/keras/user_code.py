"""The code that loading a Keras model may use: that of plug-ins, and the file's own if it is trusted.

A Keras file only names a custom layer or function, and does not hold its code. The user supplies that in a
Python module with `--plugin`, and we hand it to Keras as *custom objects*, a dict by name.
"""

import builtins
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from flow2onnx.readers.frameworks import import_framework, quiet
from flow2onnx.readers.keras.hub_classes import is_hub_object


class UserCode(NamedTuple):
    """What the user has supplied and allowed, with `--plugin` and `--trust-code`."""

    plugins: Sequence[str] = ()  # modules or Python files, which have been imported already
    is_trusted: bool = False  # whether code in the file may run

    def objects(self, keras: ModuleType) -> dict[str, object]:
        """Return the custom objects by name: those registered with Keras, and those that plug-ins define."""
        registered = dict(keras.utils.get_custom_objects())
        # Keras registers a class as "package>Name". A file has just "Name" if the class was not registered
        # when the file was written, so both spellings must be found.
        # That does not hold for KerasHub's, some of which have the same name as a layer of Keras.
        unqualified = {
            name.rpartition(">")[2]: item for name, item in registered.items() if not is_hub_object(item)
        }
        defined = {
            name: item
            for module in self._modules()
            for name, item in vars(module).items()
            if _is_for_keras(item, module)
        }
        return defined | unqualified | registered

    @contextmanager
    def names_for_lambdas(self, keras: ModuleType) -> Iterator[None]:
        """Lend the usual global names, and those of the plug-ins, to the Lambda layers of a trusted file.

        A Lambda's function is saved without the globals of its module, so `lambda x: tf.abs(x)` would not
        find `tf`. While this block runs, such names are among Python's builtins, where every function finds
        them.
        """
        if not self.is_trusted:
            yield
            return
        tf = import_framework("tensorflow")
        names = {"tf": tf, "tensorflow": tf, "np": np, "numpy": np, "keras": keras, "K": keras.backend}
        names["ops"] = getattr(keras, "ops", None)
        for module in self._modules():
            names |= vars(module)
        with quiet():  # which also keeps other conversions from loading a model meanwhile
            lent = {
                name: item
                for name, item in names.items()
                if not hasattr(builtins, name) and not name.startswith("__")
            }
            vars(builtins).update(lent)
            try:
                yield
            finally:
                for name in lent:
                    delattr(builtins, name)

    def _modules(self) -> list[ModuleType]:
        """Return the module of each plug-in. A Python file was imported under its name without the suffix."""
        return [sys.modules[Path(name).stem if name.endswith(".py") else name] for name in self.plugins]


def _is_for_keras(item: object, plugin: ModuleType) -> bool:
    """Tell whether a global of a plug-in may be a custom object: a class for Keras, or its own function.

    A file must not reach whatever else the plug-in has imported, such as `os.system` or Keras's own Lambda.
    """
    if inspect.isclass(item):
        is_built_in = item.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow")
        return hasattr(item, "from_config") and not is_built_in
    return inspect.isfunction(item) and item.__module__ == plugin.__name__
