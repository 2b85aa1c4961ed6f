"""The fewest layers to keep in float32, so that the rest meet the budget.

Errors are powers here: the squared error over the signal's. Those of separate layers roughly add up.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

Layer = TypeVar("Layer")
# The error of the model's outputs, with just these layers lowered.
Error = Callable[[Collection[Layer]], float]

_GUESSES = 3  # after these the search halves, so that its length is logarithmic whatever the errors do


class Ranked(NamedTuple, Generic[Layer]):
    layer: Layer
    error: float


def power(decibels: float) -> float:
    return float(10 ** (-min(max(decibels, -300), 300) / 10))


def decibels(error: float) -> float:
    return -10 * math.log10(error)


def rank(layers: Sequence[Layer], error_of: Error[Layer], allowed: float) -> list[Ranked[Layer]]:
    """The layers by the error that each causes alone, the largest first.

    Most layers cause little, so runs of them are tried first. Only a run that uses more than half its
    share of the budget is taken apart, and the layers of any other share its error evenly.
    """
    length = math.isqrt(len(layers))
    ranked = []
    for start in range(0, len(layers), length):
        run = layers[start : start + length]
        error = error_of(run)
        if len(run) > 1 and error > allowed * len(run) / len(layers) / 2:
            ranked += [Ranked(layer, error_of([layer])) for layer in run]
        else:
            ranked += [Ranked(layer, error / len(run)) for layer in run]
    return sorted(ranked, key=lambda entry: -entry.error)


def fewest_to_keep(
    errors: Sequence[float], error_keeping: Callable[[int], float], allowed: float, most: int
) -> int:
    """How many of the ranked layers to keep. Keeping none is too few. Gives `most` if even that is."""
    predicted = [*accumulate(reversed(errors), initial=0.0)][::-1]  # for each number that is kept
    too_few, enough = 0, most + 1
    last, guesses = 0, 0
    while enough - too_few > 1:
        if guesses < _GUESSES:
            # The last measurement tells how far the sum of the layers' errors is from the truth.
            factor = error_keeping(last) / predicted[last] if last and predicted[last] else 1
            guess = next(count for count, error in enumerate(predicted) if error * factor <= allowed)
            last, guesses = min(max(guess, too_few + 1), enough - 1), guesses + 1
        else:
            last = (too_few + enough) // 2
        if error_keeping(last) <= allowed:
            enough = last
        else:
            too_few = last
    return min(enough, most)
