"""Finding the fewest layers to keep in float32, so that the rest meet the budget.

An *error* here is a ratio of powers: the squared error of an output over its squared signal. The errors of
separate layers roughly add up. A *run* is a sequence of consecutive layers.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

Layer = TypeVar("Layer")
# The error of the model's outputs, with just these layers lowered.
Error = Callable[[Collection[Layer]], float]

_GUESSES = 3  # after these the search bisects, so that its length is logarithmic whatever the errors do
_FIRST_STRIDE = 3  # how far the count may move in the first step after the guesses, and the factor per step
_MOST_DECIBELS = 300  # keeps a power finite and above 0
_PARTS = 3  # into which a run is cut. With this many, the fewest trials single out one layer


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


def rank(
    kinds: Sequence[Sequence[Layer]], error_of: Error[Layer], allowed: float, most_trials: int
) -> list[Ranked[Layer]]:
    """Sort the layers by the error that each causes alone, the largest first.

    Most layers cause little error, so runs of them are measured first. The worst run is then cut into
    shorter ones, again and again, until the runs of several layers together cause at most half of the
    `allowed` error. The layers of such a run share its error evenly.

    A *trial* is one call of `error_of`. Its time grows with the model's size, so the time for a trial of each
    layer would grow with the square of that size. The cutting therefore also ends after about `most_trials`.
    The runs may then still be long. So the layers come in groups, the `kinds`, within which the errors are
    likely to be alike. A run holds layers of only one kind, unless there are too many kinds for the trials.
    """
    layers = [layer for kind in kinds for layer in kind]
    length = max(math.isqrt(len(layers)), math.ceil(len(layers) * _PARTS / most_trials))
    kinds = kinds if len(kinds) * _PARTS <= most_trials else [layers]
    runs = [run for kind in kinds for run in _measured_parts(kind, math.ceil(len(kind) / length), error_of)]
    trials = len(runs)
    while trials < most_trials:
        whole = [run for run in runs if len(run.layers) > 1]
        if sum(run.error for run in whole) <= allowed / 2:
            break
        worst = max(whole, key=lambda run: run.error)
        count = len(worst.layers)
        parts = _measured_parts(worst.layers, count if count < 2 * _PARTS else _PARTS, error_of)
        place = runs.index(worst)
        runs[place : place + 1] = parts
        trials += len(parts)
    ranked = [Ranked(layer, run.error / len(run.layers)) for run in runs for layer in run.layers]
    return sorted(ranked, key=lambda entry: -entry.error)


def _measured_parts(layers: Sequence[Layer], count: int, error_of: Error[Layer]) -> list[_Run[Layer]]:
    """Cut the layers into so many runs of about equal length, and measure each."""
    ends = [len(layers) * part // count for part in range(count + 1)]
    return [_Run(layers[start:end], error_of(layers[start:end])) for start, end in pairwise(ends)]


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
    last, guesses, stride = 0, 0, _FIRST_STRIDE
    while enough - too_few > 1:
        if guesses < _GUESSES:
            # The last measurement tells how far the sum of the layers' errors is from the truth.
            factor = error_keeping(last) / predicted[last] if last and predicted[last] else 1
            guess = next(count for count, error in enumerate(predicted) if error * factor <= allowed)
            last = min(max(guess, too_few + 1), enough - 1)
            guesses += 1
        else:
            # The answer is mostly near the last guess, so the middle is approached in growing strides.
            middle = (too_few + enough) // 2
            last = min(max(middle, last - stride), last + stride)
            stride *= _FIRST_STRIDE
        if error_keeping(last) <= allowed:
            enough = last
        else:
            too_few = last
    return min(enough, most)
