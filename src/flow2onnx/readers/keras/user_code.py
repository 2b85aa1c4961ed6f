"""The code that loading a Keras model may use: that of plug-ins, and the file's own if it is trusted."""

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


class UserCode(NamedTuple):
    plugins: Sequence[str] = ()  # which are loaded already
    is_trusted: bool = False  # whether code in the file may run

    def objects(self, keras: ModuleType) -> dict[str, object]:
        """The custom objects by name: those that are registered, and those that plug-ins define."""
        registered = dict(keras.utils.get_custom_objects())
        # A file names a class with its package only if it was registered when the file was written.
        unqualified = {name.rpartition(">")[2]: item for name, item in registered.items()}
        defined = {
            name: item
            for module in self._modules()
            for name, item in vars(module).items()
            if _is_for_keras(item, module)
        }
        return defined | unqualified | registered

    @contextmanager
    def names_for_lambdas(self, keras: ModuleType) -> Iterator[None]:
        """A Lambda is saved without its module's globals, so lend it the usual ones and those of plug-ins."""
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
                name: item for name, item in names.items() if not hasattr(builtins, name) and name[:2] != "__"
            }
            vars(builtins).update(lent)
            try:
                yield
            finally:
                for name in lent:
                    delattr(builtins, name)

    def _modules(self) -> list[ModuleType]:
        return [sys.modules[Path(name).stem if name.endswith(".py") else name] for name in self.plugins]


def _is_for_keras(item: object, plugin: ModuleType) -> bool:
    """A file must not reach whatever else a plug-in imports, such as `os.system` or Keras's own Lambda."""
    if inspect.isclass(item):
        is_built_in = item.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow")
        return hasattr(item, "from_config") and not is_built_in
    return inspect.isfunction(item) and item.__module__ == plugin.__name__
