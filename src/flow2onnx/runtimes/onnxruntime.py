"""Running an ONNX model in onnxruntime, the runtime that every file must run in.

`open_session` is the only place that sets up a session. `Runner` wraps one for a child process. The few
callers to whom a child would cost more than their work call `open_session` in the converter's own process.
So this module imports nothing heavy until it is used.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flow2onnx.runtimes import Arrays
from flow2onnx.runtimes.errors import import_runtime

NAME = "onnxruntime"
_EXTENSIONS_DOMAIN = "ai.onnx.contrib"  # the ops of the package onnxruntime-extensions
_ONLY_FATAL_ERRORS = 4  # a level of onnxruntime's log

SerializedModel: TypeAlias = Path | bytes  # an ONNX file, or its content


class Port(NamedTuple):
    """An input or an output, as the file declares it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # empty for a scalar, and for an unknown rank too


class FileInterface(NamedTuple):
    """What an ONNX file takes and gives."""

    inputs: list[Port]
    outputs: list[Port]
    defaults: list[Port]  # optional inputs, whose default values are initializers


def library() -> Any:
    """Import onnxruntime, or raise `Missing`."""
    return import_runtime("onnxruntime", NAME, "onnxruntime")


def version() -> str:
    return str(library().__version__)


def open_session(
    model: SerializedModel,
    *,
    optimized: bool = True,
    threads: int = 0,
    initializers: Mapping[str, Any] | None = None,
) -> Any:
    """Return an `InferenceSession` on the CPU that logs nothing.

    Without `optimized`, each node runs as it stands in the file. With `threads=0`, onnxruntime chooses how
    many threads to use. `initializers` are `OrtValue`s that replace the model's own of the same names. The
    session does not copy them, so the caller must keep them alive, and may change them between runs.

    onnxruntime-extensions takes a second to import, so it is loaded only after
    onnxruntime has failed for lack of its ops.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.intra_op_num_threads = threads
    # Idle threads would spin, and take the CPU from the source's runtime, which works at the same time.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in (initializers or {}).items():
        options.add_initializer(name, value)
    if initializers:
        options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy them
    arguments = {"providers": ["CPUExecutionProvider"], "enable_fallback": False}
    try:
        return onnxruntime.InferenceSession(model, options, **arguments)
    except Exception as error:  # onnxruntime's errors share no other base
        if _EXTENSIONS_DOMAIN not in str(error):
            raise
        options.register_custom_ops_library(_extensions_library(error))
    return onnxruntime.InferenceSession(model, options, **arguments)


def _extensions_library(error: Exception) -> str:
    """Return the path of onnxruntime-extensions' kernels, or say how to get them and quote `error`."""
    try:
        from onnxruntime_extensions import get_library_path
    except ImportError:
        advice = f"pip install 'flow2onnx[text]' for the ops of {_EXTENSIONS_DOMAIN}"
        raise RuntimeError(f"{advice}: {error}") from error
    return str(get_library_path())


class Runner:
    """An ONNX model in a session of onnxruntime.

    Without `optimized`, each node runs as it stands in the file. `initializers` replace the model's own of
    the same names.
    """

    def __init__(
        self, model: SerializedModel, optimized: bool = True, initializers: Arrays | None = None
    ) -> None:
        to_value = library().OrtValue.ortvalue_from_numpy
        self._initializers = {name: to_value(array) for name, array in (initializers or {}).items()}
        self._session = open_session(model, optimized=optimized, initializers=self._initializers)

    def interface(self) -> FileInterface:
        """Return the model's inputs and outputs as plain data, which can leave the child process."""
        session = self._session
        return FileInterface(
            inputs=_ports(session.get_inputs()),
            outputs=_ports(session.get_outputs()),
            defaults=_ports(session.get_overridable_initializers()),
        )

    def run(self, feed: Arrays) -> Arrays:
        """Return all the outputs. One that is a sequence or a map becomes several arrays."""
        names = [port.name for port in self._session.get_outputs()]
        results: Arrays = {}
        for name, value in zip(names, self._session.run(None, feed)):
            results |= _flattened(name, value)
        return results


def _ports(declarations: list[Any]) -> list[Port]:
    return [Port(each.name, each.type, each.shape) for each in declarations]


def _flattened(name: str, value: Any) -> Arrays:
    """Turn an output of any ONNX type into named arrays, so that it can be compared as tensors are.

    A sequence or a map gives its length under `name`, and each item under `name[key]`. So the sequence
    `y = [a, b]` becomes `{"y": 2, "y[0]": a, "y[1]": b}`. An empty optional counts as an empty sequence.
    """
    if not isinstance(value, list | dict | None):
        return {name: np.asarray(value)}
    items = value if isinstance(value, dict) else dict(enumerate(value or ()))
    arrays = {name: np.array(len(items))}
    for key, item in items.items():
        arrays |= _flattened(f"{name}[{key}]", item)
    return arrays
