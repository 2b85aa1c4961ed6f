"""Checking a detector that finds nothing in noise.

A *filter* keeps the rows whose score passes a constant threshold: it is a non-max suppression, or a
comparison that feeds a boolean mask. On noise, all scores may be below 0.02 where the threshold is 0.5. Every
output is then empty, and would be so for a wrong file too.

So we move the threshold, in the source and in the file alike, to just below the few highest scores. These
then drive the rest of the graph, and the outputs can be compared. The scores in front of the filter are
compared as well. `instruments/filters.py` makes the change in the file, where a filter is recognized by the
value of its threshold.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.child_process import Child, ChildRunner
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.onnxruntime import SerializedModel
from flow2onnx.runtimes.tensorflow import TensorFlowRunner
from flow2onnx.source.graph import Ref, SourceInput, SourceModel, SourceNode
from flow2onnx.source.inlining import Inlined
from flow2onnx.verify.compare.comparison import Comparison
from flow2onnx.verify.compare.rounding_noise import RoundingNoise
from flow2onnx.verify.instruments import FILTERS
from flow2onnx.verify.models.candidate import Candidate
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.models.tensorflow.programs import exported_program
from flow2onnx.verify.samples.hints.op_groups import SUPPRESSIONS
from flow2onnx.verify.samples.hints.uses import Uses
from flow2onnx.verify.samples.spec import Sample
from flow2onnx.verify.verdict import Verdict

# The ops that may stand between a comparison and the Where that turns its flags into row numbers.
_PASS_FLAGS = frozenset(
    "LogicalAnd LogicalOr Any Cast Reshape Squeeze ExpandDims Identity IdentityN StridedSlice".split()
)
_ORDERINGS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_MOST_PASSING = 30
_LEAST_GAP = 1e-4  # Scores that pass differ by this share of themselves, so that rounding keeps their order.
_MOST_FILTERS_IN_A_ROW = 3
_MOST_SAMPLES_TRIED = 3


class _Filter(NamedTuple):
    """A node of the source that compares scores with a constant threshold."""

    node: SourceNode
    scores: Ref
    position: int  # of the threshold among the node's inputs
    threshold: float
    keeps_high: bool  # False if it keeps the scores below the threshold.


def check_behind_filters(
    comparison: Comparison, candidate: Candidate, child: Child, model: SerializedModel
) -> Verdict | None:
    """Compare one sample with the thresholds moved, and return the verdict if that is a mismatch.

    Otherwise, whatever the sample showed is added to `comparison`. The changed file is loaded in `child`.
    If the thresholds cannot be moved on either side, nothing changes.
    """
    reference = comparison.reference
    filters = list(_find_filters(reference.graph))
    if not filters or not reference.runs_in_tensorflow:
        return None
    with suppress(RunError, Flow2OnnxError), Child(environment=reference.environment()) as source_child:
        source = _AdjustableSource(reference, filters, source_child)
        for feed, _ in comparison.compared[:_MOST_SAMPLES_TRIED]:
            if moved := source.move_thresholds(feed):
                runner = child.open(FILTERS, model, moved, limits=reference.limits)
                return _compare_with_moved_thresholds(comparison, source, candidate, runner, feed)
    return None


class _AdjustableSource:
    """The graph as we read it, in TensorFlow, with thresholds that can be moved."""

    def __init__(self, reference: Reference, filters: Sequence[_Filter], child: Child) -> None:
        self.moved: dict[float, float] = {}  # The new value of each threshold, by its old value.
        self._filters = filters
        self._outputs = list(reference.graph.model.outputs)
        changed = _with_thresholds_as_inputs(reference.graph.model, filters)
        program = exported_program(changed)
        self._runner = child.open(TensorFlowRunner, program, reference.op_libraries, limits=reference.limits)
        self.reference = replace(reference, graph=reference.graph._replace(model=changed))
        self.reference.run = self.run

    def move_thresholds(self, feed: Arrays) -> dict[float, float]:
        """Move the threshold of each filter that no score passes on this feed, and return `moved`.

        A second filter gets scores only once the first is open, so this takes several runs.
        """
        self.moved = {}
        thresholds = dict.fromkeys((each.threshold, each.keeps_high) for each in self._filters)
        for _ in range(_MOST_FILTERS_IN_A_ROW):
            results = self._run_with_scores(feed)
            moved_before = len(self.moved)
            for old, keeps_high in thresholds:
                sign = 1 if keeps_high else -1  # With it, every filter keeps the high scores.
                scores = sign * self._scores(results, old)
                is_closed = old not in self.moved and scores.size and scores.max() <= sign * old
                new = _threshold_below_highest(scores) if is_closed else None
                if new is not None:
                    self.moved[old] = sign * new
            if len(self.moved) == moved_before:
                break
        return self.moved

    def run(self, feed: Arrays) -> Arrays:
        """Return the scores in front of each moved threshold, and the model's own outputs."""
        results = self._run_with_scores(feed)
        scores = {_scores_label(old): self._scores(results, old) for old in self.moved}
        return scores | {name: results[name] for name in self._outputs}

    def _run_with_scores(self, feed: Arrays) -> Arrays:
        """Run the changed graph with the thresholds as they are now."""
        thresholds = {}
        for number, each in enumerate(self._filters):
            value = self.moved.get(each.threshold, each.threshold)
            thresholds[_threshold_input(number)] = np.array(value, np.float32)
        return self._runner.run(self.reference.source_feed(feed) | thresholds)

    def _scores(self, results: Arrays, threshold: float) -> Array:
        """Gather the scores of all filters with this threshold. A tensor that several read counts once."""
        outputs: dict[Ref, str] = {}
        for number, each in enumerate(self._filters):
            if each.threshold == threshold:
                outputs[each.scores] = _scores_output(number)
        return _pooled([results[name] for name in outputs.values()])


def _compare_with_moved_thresholds(
    comparison: Comparison, source: _AdjustableSource, candidate: Candidate, runner: ChildRunner, feed: Arrays
) -> Verdict | None:
    """Compare the changed source with the changed file, which `runner` holds, on one feed."""

    def run_file(feed: Arrays) -> Arrays:
        outputs = candidate.in_runner(runner).run(feed)
        return outputs | {_scores_label(old): _pooled(runner.call("scores", old)) for old in source.moved}

    expected, actual = source.run(feed), run_file(feed)
    if any(actual[label].shape != expected[label].shape for label in map(_scores_label, source.moved)):
        return None  # The file filters in other places than the source, so the two were not changed alike.
    with ExitStack() as stack:
        noise = RoundingNoise(source.reference, stack)
        behind = Comparison(source.reference, comparison.tolerance, noise, run_file, locate=lambda _: None)
        behind.evidence = comparison.evidence
        mismatch = behind.first_mismatch([Sample(feed, expected)])
    # The note gives only the old values. A new one lies between two scores, and so tells of the user's data.
    old_values = ", ".join(f"{old:g}" for old in source.moved)
    note = f"no sample passed the filters, so their thresholds were moved on both sides, from {old_values}"
    if mismatch:
        return replace(mismatch, notes=(*mismatch.notes, note))
    comparison.add_note(note)
    return None


def _find_filters(graph: Inlined) -> Iterator[_Filter]:
    """Yield the filters on float32 scores. Those in branches and loops cannot be fed, and are left out."""
    uses = Uses(graph.model.nodes)
    body_prefixes = tuple(body.prefix for bodies in graph.bodies.values() for body in bodies)
    for node in graph.model.nodes.values():
        if node.name.startswith(body_prefixes) or node.attrs.get("T", np.float32) != np.float32:
            continue
        if node.op in SUPPRESSIONS:
            position = 5 if node.op == "CombinedNonMaxSuppression" else 4  # of its score_threshold
            threshold = uses.number(node, position)
            if threshold is not None:
                yield _Filter(node, node.inputs[1], position, threshold, keeps_high=True)
        elif node.op in _ORDERINGS and _selects_rows(uses, node):
            for position in (0, 1):
                threshold = uses.number(node, position)
                if threshold is not None:
                    # Both `scores > t` and `t < scores` keep the high scores.
                    keeps_high = node.op.startswith("Greater") == (position == 1)
                    yield _Filter(node, node.inputs[1 - position], position, threshold, keeps_high)


def _selects_rows(uses: Uses, comparison: SourceNode) -> bool:
    """Tell whether a comparison's flags go to a Where, as they do in `tf.boolean_mask`."""
    consumers = uses.downstream(comparison.name, lambda node: node.op in _PASS_FLAGS)
    return any(node.op == "Where" for node in consumers)


def _with_thresholds_as_inputs(model: SourceModel, filters: Sequence[_Filter]) -> SourceModel:
    """Return the model with a new input for each filter's threshold, and a new output for its scores."""
    nodes, inputs, outputs = dict(model.nodes), list(model.inputs), dict(model.outputs)
    for number, each in enumerate(filters):
        name = _threshold_input(number)
        operands = list(each.node.inputs)
        operands[each.position] = Ref(name)
        nodes[each.node.name] = replace(each.node, inputs=operands)
        inputs.append(SourceInput(name, Ref(name), np.dtype(np.float32), ()))
        outputs[_scores_output(number)] = each.scores
    return replace(model, nodes=nodes, inputs=inputs, outputs=outputs)


def _threshold_below_highest(scores: Array) -> float | None:
    """Return a threshold that lets the highest scores pass, as many of them as lie well apart.

    It lies halfway between the last score that passes and the next: 0.025 for 0.04, 0.03, 0.02 and 0.02.
    Return None if even the two highest are tied.
    """
    top = np.sort(scores)[::-1][: _MOST_PASSING + 1].astype(np.float64)
    is_apart_from_next = np.append(-np.diff(top) > _LEAST_GAP * np.abs(top[:-1]), False)
    count = int(np.argmin(is_apart_from_next))  # This finds the first False.
    return float(top[count - 1 : count + 1].mean()) if count else None


def _pooled(scores: Sequence[Array]) -> Array:
    """Put scores into one sorted vector, since the file may lay them out otherwise than the source."""
    return np.sort(np.concatenate([array.ravel() for array in scores]))


def _threshold_input(number: int) -> str:
    return f"threshold_of_filter_{number}"


def _scores_output(number: int) -> str:
    return f"scores_of_filter_{number}"


def _scores_label(threshold: float) -> str:
    """Name the scores as an output of the comparison. The user sees this name if they differ."""
    return f"scores in front of the threshold {threshold:g}"
