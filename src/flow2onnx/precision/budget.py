"""Spending the error budget: which layers of a scheme are lowered, and which stay in float32."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import NamedTuple

from flow2onnx.ir import Node, Value
from flow2onnx.options import Progress
from flow2onnx.precision import search
from flow2onnx.precision.evidence import OutputError
from flow2onnx.precision.meter import DECIBEL_LIMIT, Meter, compare, least_decibels
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.samples import Feeds
from flow2onnx.precision.scheme import Scheme, is_heavy
from flow2onnx.verify.runners.child_process import RunError

# Each layer is tried on as many batches as this many weights and inputs allow, within the bounds below.
_RANKING_WORK = 6 * 10**7
_FEWEST_BATCHES, _MOST_BATCHES = 2, 16
_USES_OF_AN_INPUT = 64  # a rough count of how often a network touches each element


class Choice(NamedTuple):
    lowered: Collection[Node]
    kept: dict[Node, float]  # each with the dB of the outputs if it alone is lowered
    outputs: Sequence[OutputError]
    decibels_with_none_kept: float


def choose(
    scheme: Scheme, min_snr: float, meter: Meter, feeds: Feeds, watched: Sequence[Value], progress: Progress
) -> Choice:
    """The fewest layers are kept that meet the budget. If no number does, as many as leave a heavy one."""

    def measure(lowered: Collection[Node], stage: str) -> list[OutputError]:
        return meter.measure(lambda: scheme.variant(lowered, watched), partial(progress, stage))

    outputs = measure(scheme.layers, "measuring the error")
    first = least_decibels(outputs)
    if first >= min_snr:
        return Choice(scheme.layers, {}, outputs, first)

    ranking = _rank(scheme, min_snr, feeds, watched, progress)
    heavy = [index for index, (layer, _) in enumerate(ranking) if is_heavy(scheme.main_node(layer))]

    @cache
    def keeping(count: int) -> Choice:
        kept = {layer: search.decibels(error) for layer, error in ranking[:count]}
        lowered = scheme.worth_lowering([layer for layer in scheme.layers if layer not in kept])
        found = measure(lowered, f"keeping {count} in float32") if count else outputs
        return Choice(lowered, kept, found, first)

    count = search.fewest_to_keep(
        [error for _, error in ranking],
        lambda count: search.power(least_decibels(keeping(count).outputs)),
        search.power(min_snr),
        most=max(heavy, default=len(ranking) - 1),
    )
    return keeping(count)


def _rank(
    scheme: Scheme, min_snr: float, feeds: Feeds, watched: Sequence[Value], progress: Progress
) -> list[search.Ranked[Node]]:
    """On a few of the calibration samples, so that the held-out ones only decide how many are kept."""
    weights = sum(constant.array().size for constant in scheme.original.model.graph.constants())
    inputs = sum(getattr(array, "size", 0) for array in feeds.some(1)[0].values())
    affordable = _RANKING_WORK // (1 + weights + _USES_OF_AN_INPUT * inputs)
    some = feeds.some(min(max(affordable, _FEWEST_BATCHES), _MOST_BATCHES))
    expected = list(map(Probe(scheme.variant((), watched)).run, some))
    places = {layer: index for index, layer in enumerate(scheme.layers)}

    def error_of(layers: Collection[Node]) -> float:
        progress("ranking the layers", min(places[layer] for layer in layers) / len(places))
        try:
            probe = Probe(scheme.variant(layers, watched))
            return search.power(least_decibels(compare(zip(map(probe.run, some), expected))))
        except RunError:  # such as an index that rounding took out of range
            return search.power(-DECIBEL_LIMIT)

    return search.rank(scheme.layers, error_of, search.power(min_snr))
