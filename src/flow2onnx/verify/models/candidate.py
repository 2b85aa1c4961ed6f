"""An ONNX model in onnxruntime, made to take and give what its source does."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from flow2onnx.readers.source import spellings_of
from flow2onnx.verify.compare.tolerances import form
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.runners import Array, Arrays, rounds
from flow2onnx.verify.runners.child_process import Child, RunError
from flow2onnx.verify.runners.onnxruntime import Interface, OnnxRunner, Port
from flow2onnx.verify.settings import Boundary


class Misfit(RunError):
    """The file's inputs or outputs are not the source's."""


class Candidate:
    """Takes the place of what `child` ran before. Raises `RunError` if onnxruntime cannot load the model."""

    def __init__(
        self,
        child: Child,
        model: Path | bytes,
        reference: Reference,
        boundary: Boundary,
        *,
        optimized: bool = True,
    ) -> None:
        child.load(OnnxRunner, model, optimized)
        self._child, self._patience, self._boundary = child, reference.patience, boundary
        source = reference.graph.model
        self._state: Mapping[str, str] = source.provenance.options.get("state", {})
        interface: Interface = child.call("interface")
        inputs = [*(spec.name for spec in reference.specs), *self._state]
        self._inputs = _ports(inputs, boundary.renamed_inputs, interface.inputs + interface.defaults, "input")
        self._outputs = _ports(source.outputs, boundary.renamed_outputs, interface.outputs, "output")
        if unfed := [port.name for port in interface.inputs if port not in self._inputs.values()]:
            raise Misfit(f"the file has an input {unfed[0]!r}, which the source lacks")

    def run(self, feed: Arrays) -> Arrays:
        state: Arrays = {}
        for each in rounds(feed) if self._state else [feed]:
            results = self._run_once(each | state)
            state = {name: results[output] for name, output in self._state.items()}
        return results

    def _run_once(self, feed: Arrays) -> Arrays:
        boundary = self._boundary
        sent = {self._inputs[name].name: array for name, array in laid_out(feed, boundary).items()}
        received: Arrays = self._child.call("run", sent, patience=self._patience)
        results: Arrays = {}
        for name, port in self._outputs.items():
            array = received[port.name]
            if port.type.startswith("tensor"):
                _check_declaration(port, array)
            else:
                items = (key for key in received if key.startswith(f"{port.name}["))
                results |= {name + key.removeprefix(port.name): received[key] for key in items}
            results[name] = _moved(array, 1, -1) if _is_among(name, boundary.outputs_as_nchw) else array
        return results


def laid_out(feed: Arrays, boundary: Boundary) -> Arrays:
    moved = {name for name in feed if _is_among(name, boundary.inputs_as_nchw)}
    return {name: _moved(array, -1, 1) if name in moved else array for name, array in feed.items()}


def _is_among(name: str, names: Iterable[str]) -> bool:
    return not set(names).isdisjoint(spellings_of(name))


def _ports(names: Iterable[str], renamed: Mapping[str, str], ports: list[Port], role: str) -> dict[str, Port]:
    by_name, found = {port.name: port for port in ports}, {}
    for name in names:
        wanted = renamed.get(name, name)
        if not (matches := [by_name[each] for each in spellings_of(wanted) if each in by_name]):
            raise Misfit(
                f"the file has no {role} {wanted!r}, only {', '.join(map(repr, by_name)) or 'none'};"
                f" if it has another name for it, pass --rename-{role}s"
            )
        found[name] = matches[0]
    return found


def _moved(array: Array, source: int, target: int) -> Array:
    return np.ascontiguousarray(np.moveaxis(array, source, target)) if array.ndim > 2 else array


def _check_declaration(port: Port, array: Array) -> None:
    """onnxruntime only warns of this, and whoever reads the file relies on it."""
    is_true = len(port.shape) == array.ndim and all(
        dim == size for dim, size in zip(port.shape, array.shape) if isinstance(dim, int)
    )
    if port.shape and not is_true:
        raise Misfit(f"the file declares its output {port.name!r} as {port.shape}, but gives {form(array)}")
