"""Choosing which layers are lowered to a smaller type, such as float16 or int8, and which stay in float32.

The budget is `min_snr`, the ratio of signal to error in dB that every output must reach. A scheme is one
precision, and makes variants: copies of the model with some layers lowered. A layer is heavy if it is a
matrix product or has weights, so that lowering it saves time or space.

The layers are ranked on the calibration samples. The judged samples, which for int8 are held out from
calibration, then decide how many of the most harmful layers are kept in float32.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.builder.constants import element_count
from flow2onnx.ir import Node, Value
from flow2onnx.options import Progress
from flow2onnx.precision import search
from flow2onnx.precision.dataflow import Dataflow
from flow2onnx.precision.masks import Masks
from flow2onnx.precision.measurement import (
    DECIBEL_LIMIT,
    FEWEST_CALIBRATING,
    TOO_LITTLE_CALIBRATION,
    Measurement,
)
from flow2onnx.precision.meter import Meter
from flow2onnx.precision.outputs import outputs_behind
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.samples import Samples
from flow2onnx.precision.scheme import Scheme, is_heavy
from flow2onnx.runtimes.errors import RunError

# The work that one trial of the ranking may take. It sets the number of batches in a trial, within the bounds
# below. The work of a batch is the number of the model's weights plus the uses of the batch's elements.
_RANKING_WORK = 6 * 10**7
_FEWEST_BATCHES, _MOST_BATCHES = 2, 16
_USES_OF_AN_INPUT = 64  # a rough count of how often a network touches each element
_WORK_OF_A_NODE = 5 * 10**4  # each trial copies each node and loads it in onnxruntime
_WORK_OF_ALL_TRIALS = 6 * 10**9  # this limits the number of trials in the ranking
_TRIALS_OF_A_LARGE_MODEL = 48  # the ranking may always take this many trials, even if they exceed that work
_CALLS_PER_BATCH = 4  # a model with state gets this many times the calls, as its errors take time to show
# The error of clipping is estimated from a few extremes and may be too low, so it is multiplied by this.
_CLIPPING_SAFETY = 4
# With fewer calibration samples than this, that factor grows cubically: 8 times for half as many.
_ENOUGH_CALIBRATING = 24
# With more calibration batches than this, so little is clipped that its error is not estimated.
_AMPLE_CALIBRATION = 256
_TRIALS_OF_CLIPPING = 18  # the ranking by the error of clipping takes about this many trials at most


class Choice(NamedTuple):
    """A variant of the model, and how it measured."""

    lowered: Collection[Node]
    kept: dict[Node, float]  # each float32 layer, with the worst output's dB if it alone is lowered
    outputs: Sequence[Measurement]
    decibels_with_none_kept: float  # the score of the worst output if all layers are lowered
    widened: Collection[Node] = ()  # the lowered layers that have the scheme's wider type


@dataclass
class Trials:
    """Measures variants of a model, each of which has some of the scheme's layers lowered."""

    scheme: Scheme
    flow: Dataflow
    watched: Sequence[Value]  # tensors that are held to the budget beside the outputs
    samples: Samples
    masks: Masks
    meter: Meter
    min_snr: float
    progress: Progress

    def choose(self) -> Choice:
        """Return the variant that meets the budget with the fewest layers in float32.

        The least harmful heavy layer is always lowered, since the variant would gain nothing otherwise. So
        the result may miss the budget, which the caller sees from its `outputs`.
        """
        scheme = self.scheme
        scheme.round_weights(partial(self.progress, "rounding the weights"))
        outputs = self._measure(scheme.layers, "measuring the error")
        with_all_lowered = _least_score(outputs)
        if with_all_lowered >= self.min_snr:
            return Choice(scheme.layers, {}, outputs, with_all_lowered)

        ranking = self._rank()
        choice, missed = self._fewest_kept(ranking, outputs)
        if clipping := self._rank_by_clipping(missed):
            with_clipping = (search.Ranked(layer, error + clipping[layer]) for layer, error in ranking)
            other, _ = self._fewest_kept(sorted(with_clipping, key=lambda entry: -entry.error), outputs)
            return max(choice, other, key=self._merit)
        return choice

    def _merit(self, choice: Choice) -> tuple[bool, int]:
        """Order variants by whether they meet the budget, and then by their number of lowered layers."""
        return _least_score(choice.outputs) >= self.min_snr, len(choice.lowered)

    def _fewest_kept(
        self, ranking: Sequence[search.Ranked[Node]], outputs: Sequence[Measurement]
    ) -> tuple[Choice, Choice]:
        """Return the variant that meets the budget with the fewest remedies, and that with one remedy less.

        If none meets the budget, the first is the *last resort*, in which only one heavy layer is still
        lowered. `outputs` were measured with all layers lowered.
        """
        scheme, with_all_lowered = self.scheme, _least_score(outputs)
        remedies = scheme.remedies(ranking)
        alone = {layer: search.decibels(error) for layer, error in ranking}
        heavy = [index for index, each in enumerate(remedies) if is_heavy(scheme.main_node(each.layer))]
        most = max(heavy, default=len(remedies) - 1)  # taking more would leave no heavy layer lowered

        @cache
        def keeping(count: int) -> Choice:
            """Measure the variant with the first `count` remedies. Each keeps a layer or widens its type."""
            kept = {each.layer: alone[each.layer] for each in remedies[:count] if not each.widens}
            widened = [each.layer for each in remedies[:count] if each.layer not in kept]
            lowered = scheme.worth_lowering([layer for layer in scheme.layers if layer not in kept])
            if count == 0 and most > 0:  # this one was measured above, and is not the last resort
                return Choice(lowered, kept, outputs, with_all_lowered)
            stage = f"keeping {len(kept)} in float32" + f" and {len(widened)} in more bits" * bool(widened)
            found = self._measure(lowered, stage, widened, is_last_resort=count == most)
            return Choice(lowered, kept, found, with_all_lowered, widened)

        count = search.fewest_to_keep(
            [remedy.error for remedy in remedies],
            lambda count: search.power(_least_score(keeping(count).outputs)),
            search.power(self.min_snr),
            most=most,
        )
        return keeping(count), keeping(max(count - 1, 0))

    def _measure(
        self,
        lowered: Collection[Node],
        stage: str,
        widened: Collection[Node] = (),
        *,
        is_last_resort: bool = False,
    ) -> list[Measurement]:
        """Measure the outputs on the judged samples, with these layers lowered.

        Clipping takes long to estimate, so that is done only for a variant that may become the result: one
        that meets the budget so far, or the last resort, which is returned even if it misses the budget.
        """
        variant = partial(self.scheme.variant, lowered, self.watched, widened)
        outputs = self.meter.measure(variant, partial(self.progress, stage))
        if is_last_resort or _least_score(outputs) >= self.min_snr:
            outputs = self._with_doubt_about_clipping(outputs, lowered)
        untouched = self.flow.outputs.keys() - outputs_behind(self.flow, self.scheme.nodes_of(lowered))
        return [each.untouched() if each.name in untouched else each for each in outputs]

    def _with_doubt_about_clipping(
        self, outputs: list[Measurement], lowered: Collection[Node]
    ) -> list[Measurement]:
        """Reduce each output's least dB by the estimated error from inputs outside the calibrated ranges.

        Such inputs are rare and their errors large, so a few judged samples mostly show none. The estimate
        comes from a model that the scheme makes for this purpose, run on the calibration samples. With too
        few of those, the outputs are marked as having no figure.
        """
        samples = self.samples
        if len(samples.calibration) > _AMPLE_CALIBRATION:
            return outputs
        clipping = self.scheme.clipping(lowered, self.watched)
        if clipping is None:
            return outputs
        if samples.count(samples.calibration) < FEWEST_CALIBRATING:
            return [each if each.flaw else replace(each, lack=TOO_LITTLE_CALIBRATION) for each in outputs]
        errors = self._errors_of_clipping(clipping)
        return [each.with_possible_error(errors.get(each.name, 0.0)) for each in outputs]

    def _errors_of_clipping(self, clipping: Builder) -> dict[str, float]:
        """Run a model of `Scheme.clipping`, and return the error that each output is taken to have."""
        samples = self.samples
        self.progress("estimating the error of clipping")
        try:
            clipped = self.meter.interface.measure(Probe(clipping).run, samples.calibration_calls(self.masks))
        except RunError:  # such as an index that the clipping took out of range
            return {}
        scarcity = max(_ENOUGH_CALIBRATING / samples.count(samples.calibration), 1)
        safety = _CLIPPING_SAFETY * scarcity**3
        return {each.name: search.power(each.measured) * safety for each in clipped if not each.flaw}

    def _rank_by_clipping(self, missed: Choice) -> dict[Node, float]:
        """Return each layer's error from clipping, if that has made this variant miss the budget.

        The usual ranking cannot see this error, as its samples lie within the calibrated ranges. Each trial
        here runs all the calibration samples, so they are made only where they are likely to pay.
        """

        def error_of(layers: Collection[Node]) -> float:
            clipping = self.scheme.clipping(layers, self.watched)
            return max(self._errors_of_clipping(clipping).values(), default=0.0) if clipping else 0.0

        allowed = search.power(self.min_snr)
        is_in_doubt = all(each.measured >= self.min_snr for each in missed.outputs) and any(
            each.is_uncertain for each in missed.outputs
        )
        if not is_in_doubt or error_of(missed.lowered) < allowed:
            return {}
        return dict(search.rank([self.scheme.layers], error_of, allowed, _TRIALS_OF_CLIPPING))

    def _rank(self) -> list[search.Ranked[Node]]:
        """Sort the layers by the error that lowering each alone causes, the largest first.

        This uses a few calibration samples. The judged ones only decide how many layers are kept.
        """
        scheme, samples = self.scheme, self.samples
        graph = scheme.original.model.graph
        weights = sum(map(element_count, graph.constants()))
        inputs = sum(getattr(array, "size", 0) for array in next(samples.feeds([0])).values())
        of_a_batch = 1 + weights + _USES_OF_AN_INPUT * inputs
        count = min(max(_RANKING_WORK // of_a_batch, _FEWEST_BATCHES), _MOST_BATCHES)
        of_a_trial = count * of_a_batch + _WORK_OF_A_NODE * len(graph.nodes)
        most_trials = max(_WORK_OF_ALL_TRIALS // of_a_trial, _TRIALS_OF_A_LARGE_MODEL)
        calls = list(
            samples.calibration_calls(self.masks, count * (_CALLS_PER_BATCH if samples.has_state else 1))
        )
        trials = itertools.count(1)

        def error_of(layers: Collection[Node]) -> float:
            """Return the worst output's squared error over its signal, with just these layers lowered."""
            self.progress(f"ranking the layers, trial {next(trials)}")
            try:
                outputs = self.meter.interface.measure(
                    Probe(scheme.simulation(layers, self.watched)).run, calls
                )
            except RunError:  # such as an index that rounding took out of range
                return search.power(-DECIBEL_LIMIT)
            return search.power(min((each.measured for each in outputs), default=DECIBEL_LIMIT))

        return search.rank(scheme.kinds(), error_of, search.power(self.min_snr), most_trials)


def _least_score(outputs: Iterable[Measurement]) -> float:
    return min((output.score for output in outputs), default=DECIBEL_LIMIT)
