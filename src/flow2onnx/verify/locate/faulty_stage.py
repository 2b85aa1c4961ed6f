"""Finding the stage of a conversion that brought a mismatch in.

Each suspect is taken out in turn, and the failing sample is tried on what is left:

- If the file is right without onnxruntime's own optimizer, that is at fault.
- If the graph is wrong before any of our passes, a handler or the reader is.
- If it becomes wrong at some pass, which a bisection finds, that pass is.
- If it is right after all passes, the writer is.
"""

import bisect
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.edits import dependencies
from flow2onnx.ir.graph import Origin
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import RunError, Stopped
from flow2onnx.runtimes.onnxruntime import SerializedModel
from flow2onnx.targets import ONNXRUNTIME
from flow2onnx.verify.boundary import Boundary
from flow2onnx.verify.compare.failure import Ambiguity, Failure
from flow2onnx.verify.locate.inner_tensors import compute, is_computed
from flow2onnx.verify.locate.inside_modules import SearchIntoModules
from flow2onnx.verify.models.candidate import Candidate, laid_out
from flow2onnx.verify.models.onnx_original import onnx_original
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.replay import Replay
from flow2onnx.verify.tolerances import compare, relative_error
from flow2onnx.verify.verdict import Cause, CauseKind, LayerErrors

_FINGERPRINT_SIZE = 256  # values
_TOTAL_CHANGE = 1.0  # The relative error of a tensor that is like no earlier one.


@dataclass
class StageSearch:
    """The search for the cause of one failure. It runs ONNX graphs in `child`."""

    reference: Reference
    boundary: Boundary
    failure: Failure
    child: Child

    def cause(self, model: SerializedModel, replay: Replay | None) -> Cause | Ambiguity | None:
        """Return the cause of the failure, or the tie that excuses the file.

        Without `replay`, no stage can run again. The result is then None, unless onnxruntime's optimizer is
        at fault.
        """
        only_in_translation = self.failure.only_in_translation
        if only_in_translation and onnx_original(self.reference.graph.model) is not None:
            return None  # An ONNX model is not translated.
        if self._runs_right(model, self.boundary):
            return Cause(
                CauseKind.ONNXRUNTIME,
                "the file is right as it stands, and wrong once onnxruntime has optimized it: run it with"
                " graph_optimization_level ORT_DISABLE_ALL, or try another --opset or --no-optimize",
            )
        if replay is None:
            return None

        def is_wrong_after(pass_count: int) -> bool:
            return not self._builds_right(replay, replay.after_passes(pass_count))

        if is_wrong_after(0):
            return self._blame_translation(replay)
        if only_in_translation:
            return None
        # Find the fewest passes after which the graph is wrong. If it never is, that is one more than all.
        all_passes = len(replay.pass_names)
        pass_count = bisect.bisect_left(range(all_passes + 1), True, lo=1, key=is_wrong_after)
        if pass_count > all_passes:
            return Cause(CauseKind.WRITER, "the graph is right, but the file that was written from it is not")
        return self._blame_pass(replay, pass_count)

    def _builds_right(self, replay: Replay, b: Builder) -> bool:
        """Write a graph to a temporary file, and tell whether that passes on the failing sample."""
        # The graph still has the source's names, where an output may be named like an input.
        names = {name: f"output {index}" for index, name in enumerate(b.model.output_names)}
        b.model.output_names = list(names.values())
        boundary = replace(self.boundary, renamed_inputs={}, renamed_outputs=names)
        with TemporaryDirectory(prefix="flow2onnx-", ignore_cleanup_errors=True) as folder:
            try:
                return self._runs_right(replay.write_trial(b, Path(folder), ONNXRUNTIME).path, boundary)
            finally:
                self.child.unload()

    def _runs_right(self, model: SerializedModel, boundary: Boundary) -> bool:
        """Tell whether a file passes on the failing sample, with onnxruntime's optimizer switched off."""
        try:
            candidate = Candidate(self.child, model, self.reference, boundary, optimize=False)
            return self.failure.is_right(candidate.run(self.failure.sample.feed))
        except Stopped:
            raise  # Running out of time or memory tells neither way.
        except RunError:
            return False

    def _blame_translation(self, replay: Replay) -> Cause | Ambiguity:
        """Find out why the graph is wrong before any pass, by comparing its tensors with TensorFlow."""
        reference, source = self.reference, self.reference.graph.model
        if onnx_original(source) is not None:
            description = "the model is wrong before any pass has run: reading it changed it"
            return Cause(CauseKind.READER, description)
        opset = replay.after_passes(0).opset
        failing = {name: source.outputs[name] for name in self.failure.outputs if name in source.outputs}
        with Child(environment=reference.environment()) as source_child:
            search = SearchIntoModules(reference, opset, self.failure.sample.feed, self.child, source_child)
            finding = search.trace(failing or source.outputs)
        if finding.cause:
            return finding.cause
        if finding.tie_note:
            return Ambiguity(finding.tie_note, finding.outputs)
        unchecked_ops = {source.nodes[ref.node].op for ref in search.unchecked}
        return self._cause_if_all_ops_agree(finding.outputs, unchecked_ops)

    def _cause_if_all_ops_agree(self, outputs_as_read: Arrays, unchecked_ops: set[str]) -> Cause:
        """Name what is left if every handler agrees with TensorFlow on the graph as we read it.

        `outputs_as_read` are TensorFlow's for that graph. If they are not those of the source's own runtime,
        we have misread the model.
        """
        reference, tolerance = self.reference, self.reference.tolerance
        if reference.written_variables:
            return Cause(
                CauseKind.UNKNOWN,
                "in a first call, every op that the outputs depend on agrees with the source, which leaves"
                " how the state is updated, and rounding errors that grow from call to call",
            )
        if unchecked_ops:
            ops = ", ".join(sorted(unchecked_ops))
            return Cause(
                CauseKind.UNKNOWN,
                f"every op that TensorFlow has agrees with it, which leaves rounding, the reader, and {ops}",
            )
        expected = self.failure.sample.expected
        differences = (compare(name, y, expected[name], tolerance) for name, y in outputs_as_read.items())
        if not all(difference.matches for difference in differences):
            source_format = reference.graph.model.original.format
            return Cause(
                CauseKind.READER,
                f"every handler agrees with TensorFlow on the graph as it was read, so {reference.name}"
                f" takes the model to mean something else than the reader of {source_format} does",
            )
        return Cause(
            CauseKind.ROUNDING,
            f"no op is wrong, as every tensor is within {tolerance.relative:g} of TensorFlow's;"
            " if that is good enough, raise --rtol or --atol",
        )

    def _blame_pass(self, replay: Replay, pass_count: int) -> Cause:
        """Blame the last of the first `pass_count` passes, and name the first op whose result it changed."""
        name = replay.pass_names[pass_count - 1]
        before, after = replay.after_passes(pass_count - 1), replay.after_passes(pass_count)
        origin, layers = self._first_change(before, after)
        where = f", first at the {origin.op} op {origin.name!r}" if origin.name else ""
        description = (
            f"the optimizer pass {name!r} makes a right graph wrong{where}; --no-optimize converts without it"
        )
        return Cause(CauseKind.PASS, description, name, origin.name, origin.op, layers)

    def _first_change(self, before: Builder, after: Builder) -> tuple[Origin, LayerErrors]:
        """Return the origin of the first tensor that a pass has spoiled, and the change of every tensor.

        A pass also makes new tensors that are right, such as the inner results of a fusion. So a tensor is
        blamed only if changed tensors lead from it all the way to a failing output.
        """
        feed = laid_out(self.failure.sample.feed, self.boundary)
        fingerprints = self._fingerprints(before, feed)

        # `compute` lowers the graph and replaces its outputs, so its structure is noted first.
        values = _computed_values(after)
        outputs = dict(zip(after.model.output_names, after.model.graph.outputs))
        origins = {value: value.node.origin for value in values if value.node}
        operands = {value: dependencies(value.node) for value in values if value.node}
        arrays, failing_origin = compute(after, values, feed, self.child)
        errors = {value: _change(arrays[value], fingerprints) for value in values if value in arrays}

        # Walk back from the failing outputs, through changed tensors only.
        changed: set[Value] = set()
        pending = [outputs[name] for name in self.failure.outputs if name in outputs]
        while pending:
            value = pending.pop()
            is_off = errors.get(value, _TOTAL_CHANGE) > self.reference.tolerance.relative
            if is_off and value in operands and value not in changed:
                changed.add(value)
                pending += operands[value]
        first = next((origins[value] for value in errors if value in changed), failing_origin)
        layers = tuple((origins[value].name, origins[value].op, error) for value, error in errors.items())
        return first or Origin(), layers

    def _fingerprints(self, b: Builder, feed: Arrays) -> dict[int, list[Array]]:
        """Run a graph, and return the fingerprints of its tensors, by their number of elements."""
        arrays, _ = compute(b, _computed_values(b), feed, self.child)
        by_size = defaultdict(list)
        for array in arrays.values():
            by_size[array.size].append(_fingerprint(array))
        return by_size


def _computed_values(b: Builder) -> list[Value]:
    """List the tensors of the main graph that can be fetched from onnxruntime, in the order of the nodes."""
    return [value for node in b.model.graph.nodes for value in node.outputs if is_computed(b, value)]


def _fingerprint(array: Array) -> Array:
    """Sum up a tensor as a few hundred of its sorted values, which stay the same in any layout."""
    step = max(array.size // _FINGERPRINT_SIZE, 1)
    return np.sort(array, axis=None)[::step].copy()


def _change(array: Array, earlier: dict[int, list[Array]]) -> float:
    """Return the relative error of a tensor against the most similar tensor from before the pass.

    A pass replaces nodes and changes layouts, so tensors can be paired only by their values. `earlier` holds
    the fingerprints from before the pass, by their tensors' sizes.
    """
    fingerprint = _fingerprint(array)
    errors = [relative_error(fingerprint, other) for other in earlier.get(array.size, [])]
    return min([_TOTAL_CHANGE, *errors])
