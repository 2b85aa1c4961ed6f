"""The stage between the optimizer and the target, which lowers a model's precision within the budget."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.options import AUTO, Precision, Progress
from flow2onnx.precision.baseline import Baseline
from flow2onnx.precision.fastest import fastest
from flow2onnx.precision.judging import judging
from flow2onnx.precision.needs import needs_of
from flow2onnx.precision.one_scheme import Lowered, lower_to_scheme
from flow2onnx.precision.outputs import floats_behind_labels, not_floats
from flow2onnx.precision.schemes import refuse_what_cannot_be_lowered
from flow2onnx.precision.shared_weights import SharedWeights
from flow2onnx.targets import Target
from flow2onnx.targets.shared_weights import store_shared_weights_once
from flow2onnx.verify import Verdict

__all__ = ["Baseline", "Lowering", "lower_precision", "refuse_what_cannot_be_lowered"]


class Lowering(NamedTuple):
    """A float32 model, and what is asked for it."""

    builder: Builder
    target: Target
    precision: Precision
    baseline: Baseline


def lower_precision(models: Sequence[Lowering], progress: Progress) -> list[Lowered]:
    """Verify each float32 model, lower it, and hold the result to the budget.

    The models are the signatures of one source, and share their weights. If one of them turns out to need in
    float32 a weight that an earlier one has lowered, the earlier one is searched again without that weight.
    This ends, as each repetition follows from one more weight in float32.
    """
    for model in models:
        store_shared_weights_once(model.builder)
    shared = SharedWeights([model.builder for model in models], needs_of(models[0].precision.name))
    results: dict[int, Lowered] = {}

    def is_pending(index: int) -> bool:
        return index not in results or any(map(shared.is_needed_in_float32, results[index].nodes))

    while (index := next(filter(is_pending, range(len(models))), None)) is not None:
        results[index] = _lower(models[index], shared, progress)
        shared.note_result(results[index].builder)
    return [results[index] for index in range(len(models))]


def _lower(model: Lowering, shared: SharedWeights, progress: Progress) -> Lowered:
    """Verify one float32 model, and lower it to its precision, or for `auto` to the fastest.

    Outputs that are no floats, such as the index of a class, change little even under a large error. So the
    floats that they are computed from, such as logits, are `watched` and measured too.
    """
    precision = model.precision
    with judging(*model, progress) as judge:
        watched = floats_behind_labels(judge.flow, not_floats(judge.flow))
        prepared = judge.prepare(watched, needs_of(precision.name).fewest_to_hold_out)
        if isinstance(prepared, Verdict):
            judge.b.note(f"the file stays in float32, which has to match before {precision.name} can")
            return Lowered(judge.b, prepared)
        if precision.name != AUTO:
            return lower_to_scheme(judge, prepared, watched, shared)._replace(judged=prepared.samples.judged)
        best = fastest(judge, prepared, watched, shared)._replace(judged=prepared.samples.judged)
    if best.evidence is None:
        return best
    # Passing the winner as `--precision` must write the same file. If that would hold no samples out, while
    # `auto` has, the winner is searched again on all the samples.
    chosen = replace(precision, name=best.evidence.precision, is_plotted=False)
    if prepared.samples.holds_out and math.isinf(needs_of(chosen.name).fewest_to_hold_out):
        return _lower(model._replace(precision=chosen), shared, progress)._replace(survey=best.survey)
    return best
