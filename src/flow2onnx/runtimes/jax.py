"""Running a function that `jax.export` serialized in JAX itself, as the reference for its conversion."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.runtimes import Arrays
from flow2onnx.runtimes.errors import import_runtime


def library() -> Any:
    """Import JAX for the CPU, or raise `Missing`. JAX reads these settings as it is imported."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["JAX_ENABLE_X64"] = "1"  # or else JAX narrows a 64-bit input before the module sees it
    import_runtime("jax.export", "JAX", "'flow2onnx[jax]'")
    return import_runtime("jax", "JAX", "'flow2onnx[jax]'")


class JaxRunner:
    """An exported function, given as its file or as its bytes.

    JAX takes and returns nested containers, and we use flat names. `inputs` and `outputs` name the leaves of
    the arguments and of the results, in JAX's order. A result whose name is None is left out. `variables`
    has the saved values of those that the function takes after its inputs, and gives after its outputs.
    """

    def __init__(
        self, model: Path | bytes, inputs: Sequence[str], outputs: Sequence[str | None], variables: Arrays
    ) -> None:
        self._jax = library()
        self._inputs = inputs
        self._outputs = outputs
        self._saved = variables
        self._variables = variables
        data = model.read_bytes() if isinstance(model, Path) else model
        exported = self._jax.export.deserialize(bytearray(data))
        if "cpu" not in exported.platforms:
            # JAX would refuse to run it here. The code for the first platform is what was converted, and
            # only custom calls tie that code to a device. So we declare that platform to be the CPU.
            exported = replace(exported, platforms=("cpu", *exported.platforms[1:]))
        self._exported = exported

    def run(self, feed: Arrays) -> Arrays:
        """Nest the inputs as the function expects them, call it, and return its results by name."""
        tree = self._jax.tree
        leaves = [*(feed[name] for name in self._inputs), *self._variables.values()]
        arguments, keywords = tree.unflatten(self._exported.in_tree, leaves)
        results = [np.asarray(result) for result in tree.leaves(self._exported.call(*arguments, **keywords))]
        self._variables = dict(zip(self._saved, results[len(self._outputs) :]))
        return {name: result for name, result in zip(self._outputs, results) if name}

    def run_sequence(self, feeds: Sequence[Arrays]) -> Arrays:
        """Start from the saved variables, run each feed in turn, and return the outputs of the last."""
        self._variables = self._saved
        for feed in feeds[:-1]:
            self.run(feed)
        return self.run(feeds[-1])

    def variables(self) -> Arrays:
        """Return the values that the last call has left in the variables."""
        return self._variables
