"""Finding the fewest layers to keep in float32, so that the rest meet the budget.

An *error* here is a ratio of powers: the squared error of an output over its squared signal. The errors of
separate layers roughly add up. A *run* is a sequence of consecutive layers.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

Layer = TypeVar("Layer")
# The error of the model's outputs, with just these layers lowered.
Error = Callable[[Collection[Layer]], float]

_GUESSES = 3  # after these the search bisects, so that its length is logarithmic whatever the errors do
_MOST_DECIBELS = 300  # keeps a power finite and above 0
_MANY_LAYERS = 256  # from this many on, ranking takes most of the time, so it measures fewer single layers
_SHORT_RUN = 6  # a run of at most so many layers is cut into single ones


class Ranked(NamedTuple, Generic[Layer]):
    layer: Layer
    error: float


class _Run(NamedTuple, Generic[Layer]):
    """Layers that follow each other, and the error if they are all lowered."""

    layers: Sequence[Layer]
    error: float


def power(decibels: float) -> float:
    """Return the error power that a ratio of signal to error stands for: 20 dB is 0.01."""
    limited = min(max(decibels, -_MOST_DECIBELS), _MOST_DECIBELS)
    return float(10 ** (-limited / 10))


def decibels(error: float) -> float:
    """Return the ratio of signal to error for an error power. This undoes `power`."""
    return -10 * math.log10(error)


def rank(layers: Sequence[Layer], error_of: Error[Layer], allowed: float) -> list[Ranked[Layer]]:
    """Sort the layers by the error that each causes alone, the largest first.

    Most layers cause little error, so runs of them are measured first, and only some runs are split. The
    layers of an unsplit run share its error evenly. All unsplit runs together cause at most half of the
    `allowed` error.
    """
    runs = _measured_runs(layers, error_of)
    if len(layers) < _MANY_LAYERS:
        runs = [
            part for run in runs for part in _split_if_over_its_share(run, error_of, allowed / len(layers))
        ]
    else:
        runs = _with_the_worst_split(runs, error_of, allowed / 2)
    ranked = [Ranked(layer, run.error / len(run.layers)) for run in runs for layer in run.layers]
    return sorted(ranked, key=lambda entry: -entry.error)


def _measured_runs(layers: Sequence[Layer], error_of: Error[Layer], length: int = 0) -> list[_Run[Layer]]:
    """Cut the layers into runs of this length, by default the square root of their count. Measure each."""
    length = length or math.isqrt(len(layers))
    runs = (layers[start : start + length] for start in range(0, len(layers), length))
    return [_Run(run, error_of(run)) for run in runs]


def _split_if_over_its_share(run: _Run[Layer], error_of: Error[Layer], per_layer: float) -> list[_Run[Layer]]:
    """Measure a run layer by layer if it uses more than half its share of the budget."""
    is_over = len(run.layers) > 1 and run.error > per_layer * len(run.layers) / 2
    return _measured_runs(run.layers, error_of, 1) if is_over else [run]


def _with_the_worst_split(
    runs: list[_Run[Layer]], error_of: Error[Layer], allowed: float
) -> list[_Run[Layer]]:
    """Cut the worst run into shorter ones, again and again, until the runs cause at most `allowed` in all.

    A run of one layer does not count. This takes far fewer trials than measuring whole runs layer by layer.
    """
    while True:
        whole = [run for run in runs if len(run.layers) > 1]
        if sum(run.error for run in whole) <= allowed:
            return runs
        worst = max(whole, key=lambda run: run.error)
        place = runs.index(worst)
        length = 1 if len(worst.layers) <= _SHORT_RUN else 0
        runs = [*runs[:place], *_measured_runs(worst.layers, error_of, length), *runs[place + 1 :]]


def fewest_to_keep(
    errors: Sequence[float], error_keeping: Callable[[int], float], allowed: float, most: int
) -> int:
    """Return how many layers from the top of the ranking have to stay in float32, but at most `most`.

    `errors` are those of the ranked layers. `error_keeping(n)` measures the model with the first n layers in
    float32. It should cache its results, since it may be asked for a count twice. The caller has already
    found that keeping 0 layers misses the budget.

    Each measurement is slow, so the first counts to be tried are guessed from the sums of the errors. With
    the errors [8, 4, 1, 1] and 3 allowed, the guess is 2, which leaves 1 + 1. If that meets the budget, 1 is
    measured too, to show that 2 is the fewest.
    """
    predicted = [*accumulate(reversed(errors), initial=0.0)][::-1]  # the error left with 0, 1, 2... kept
    too_few, enough = 0, most + 1
    last, guesses = 0, 0
    while enough - too_few > 1:
        if guesses < _GUESSES:
            # The last measurement tells how far the sum of the layers' errors is from the truth.
            factor = error_keeping(last) / predicted[last] if last and predicted[last] else 1
            guess = next(count for count, error in enumerate(predicted) if error * factor <= allowed)
            last = min(max(guess, too_few + 1), enough - 1)
            guesses += 1
        else:
            last = (too_few + enough) // 2
        if error_keeping(last) <= allowed:
            enough = last
        else:
            too_few = last
    return min(enough, most)
