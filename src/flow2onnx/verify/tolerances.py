"""Deciding whether a tensor of the file counts as equal to the source's.

Two runtimes round differently, so *amounts* (floats, and integers that are quantized floats) may differ a
little. Labels, indices and text must be equal. An amount may be off by its *slack*:

    relative * |value| + of_mean * (the tensor's mean magnitude) + absolute

The middle term is for values near zero that are differences of large ones. In a float32 tensor whose mean
magnitude is 10, a value of 100 may be off by 0.011, and a value of 0 by 0.001.

A deep network magnifies rounding beyond that. So a comparison can be given a *spread*, which is how far the
source itself moves each value when its inputs change by a rounding error. The slack and a few spreads
together are the value's *allowance*. `compare/rounding_noise.py` measures spreads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from flow2onnx.runtimes import Array
from flow2onnx.verify.verdict import Difference

# Stands for an output that one side lacks, such as an item of a sequence. No real output has this shape.
ABSENT = np.empty((0,) * 9)
_HUGE = 1e8  # A mask value such as -1e9 must not count as a typical one.
_ALLOWED_SPREADS = 3  # A value may be off by so many times what rounding moves it in the source.


@dataclass(frozen=True)
class Tolerance:
    """The terms of the slack, for a model that computes in one precision."""

    relative: float
    of_mean: float
    absolute: float
    perturbation: float  # The relative change of an input that stands for a rounding error.
    steps: int = 0  # A quantized output may also be off by so many quantization steps.
    scales: Mapping[str, float] = field(default_factory=dict)  # The step of each quantized input and output.
    is_users_choice: bool = False  # Then no spread is added to the slack.

    @property
    def is_quantized(self) -> bool:
        return self.steps > 0

    def overridden(self, rtol: float | None, atol: float | None) -> Self:
        """Return this tolerance with `--rtol` and `--atol` applied.

        `rtol` alone sets both `relative` and `of_mean`, and drops the absolute term. With `atol`, the slack
        is that of `numpy.allclose`: `relative * |value| + atol`.
        """
        if rtol is None and atol is None:
            return self
        relative = self.relative if rtol is None else rtol
        if atol is None:
            return replace(self, relative=relative, of_mean=relative, absolute=0.0, is_users_choice=True)
        return replace(self, relative=relative, of_mean=0.0, absolute=atol, steps=0, is_users_choice=True)

    def is_amount(self, name: str, array: Array) -> bool:
        """Tell whether an output holds amounts, which may be a little off, unlike labels and text."""
        return array.dtype.kind == "f" or name in self.scales

    def slack(self, name: str, expected: Array) -> Array:
        """Return how far each value of an output of amounts may be off. Integers are measured in steps."""
        if expected.dtype.kind != "f":
            return np.asarray(self.absolute + self.steps)
        quantization = self.steps * self.scales.get(name, 0.0)
        fixed = self.absolute + quantization + self.of_mean * typical_magnitude(expected)
        return np.asarray(fixed + self.relative * _magnitudes(expected))


# The absolute term is for onnxruntime's Sigmoid and Tanh, which are good to about 2e-7.
FULL = Tolerance(relative=1e-4, of_mean=1e-4, absolute=3e-7, perturbation=1e-5)
# This is a tenth of `FULL`. If a small float32 model meets `FULL` but not this, its ops are checked one by
# one, since later layers may have shrunk the error of a wrong op.
STRICT = Tolerance(relative=1e-5, of_mean=1e-5, absolute=3e-7, perturbation=1e-5)
HALF = Tolerance(relative=5e-3, of_mean=5e-3, absolute=1e-4, perturbation=2e-3)
BFLOAT16 = Tolerance(relative=2e-2, of_mean=2e-2, absolute=1e-4, perturbation=8e-3)
QUANTIZED = Tolerance(relative=2e-2, of_mean=2e-2, absolute=0.0, perturbation=1e-2, steps=2)


def _magnitudes(array: Array) -> Array:
    """Return the absolute values, as float32 or wider. NaN and infinity count as 0."""
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return np.asarray(np.nan_to_num(np.abs(wide), posinf=0))


def typical_magnitude(array: Array) -> float:
    """Return the mean absolute value. Huge values are left out, unless there are no others."""
    magnitudes = _magnitudes(array)
    ordinary = magnitudes[magnitudes < _HUGE]
    counted = ordinary if ordinary.size else magnitudes
    return float(counted.mean(dtype=np.float64)) if counted.size else 0.0


def largest_magnitude(array: Array) -> float:
    """Return the largest finite absolute value, or 0 if there is none."""
    return float(_magnitudes(array).max(initial=0))


def distance(actual: Array, expected: Array) -> Array:
    """Return the absolute difference of each pair of elements.

    It is 0 between two NaNs and between equal infinities. It is infinite between NaN and a number, and
    between unequal strings or booleans.
    """
    if expected.dtype.kind not in "fiu":
        return np.where(actual == expected, 0.0, np.inf)
    wide = np.promote_types(expected.dtype, np.float32)
    with np.errstate(all="ignore"):
        gaps = np.abs(actual.astype(wide, copy=False) - expected.astype(wide, copy=False))
    if expected.dtype.kind != "f":
        # Two large integers that differ may be equal as floats.
        return np.where(actual == expected, 0.0, np.maximum(gaps, 1))
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def relative_error(actual: Array, expected: Array) -> float:
    """Return how far two tensors differ, as about the smallest `--rtol` that would let them match.

    One number lets us compare the errors of different tensors. It is infinite if the types or the shapes
    differ, and if tensors of integers, booleans or strings differ at all.
    """
    if type_and_shape(actual) != type_and_shape(expected):
        return np.inf
    gaps = distance(actual, expected)
    if not gaps.any():
        return 0.0
    if expected.dtype.kind != "f":
        return np.inf
    # This is each value's slack under `FULL`, divided by that tolerance's relative term.
    floor = FULL.absolute / FULL.relative
    sizes = np.add(_magnitudes(expected), typical_magnitude(expected) + floor, dtype=np.float64)
    return float((gaps / sizes).max())


def type_and_shape(array: Array) -> str:
    """Describe an array without its values, as in "float32[2, 3]"."""
    element_type = "string" if array.dtype.hasobject else array.dtype
    return f"{element_type}{list(array.shape)}"


def compare(
    name: str, actual: Array, expected: Array, tolerance: Tolerance, spread: Array | None = None
) -> Difference:
    """Compare one output of the file with the source's. With a `spread`, each value gets its allowance.

    The result goes into reports, and an output may repeat a value of the user's samples. So it quotes no
    value, and gives the largest difference to only a few digits.
    """
    if type_and_shape(actual) != type_and_shape(expected):
        detail = f"is {type_and_shape(actual)}, but the source gives {type_and_shape(expected)}"
        return Difference(name, False, None, detail)
    gaps = distance(actual, expected)
    largest = float(gaps.max(initial=0))
    if not largest:
        return Difference(name, True, 0.0)
    is_off = gaps > _allowance(name, expected, tolerance, spread)
    reported = rounded(largest) if np.isfinite(largest) else None
    if not is_off.any():
        return Difference(name, True, reported)
    return Difference(name, False, reported, _describe_mismatch(actual, expected, gaps, is_off))


def _describe_mismatch(actual: Array, expected: Array, gaps: Array, is_off: Array) -> str:
    """Say how many values are off, by how much, and where the worst of them is."""
    worst = np.unravel_index(np.argmax(np.where(is_off, gaps, -1)), gaps.shape)
    is_finite = np.isfinite(gaps[worst])
    detail = f"is off by up to {gaps[worst]:.3g}" if is_finite else "differs"
    detail += f" in {is_off.sum():,} of {is_off.size:,} values"
    if gaps.ndim:
        detail += f", such as that at {[int(index) for index in worst]}"
    if expected.dtype.kind == "f" and not is_finite:
        detail += f", which is {_kind(actual[worst])} where the source gives {_kind(expected[worst])}"
    return detail


def rounded(difference: float) -> float:
    """Round a difference to the three digits that a report gives of it."""
    return float(f"{difference:.3g}")


def _kind(number: float) -> str:
    """Say what a float is without giving its value away: "a number", "NaN", "+inf" or "-inf"."""
    if np.isfinite(number):
        return "a number"
    return "NaN" if np.isnan(number) else f"{number:+}"


def _allowance(name: str, expected: Array, tolerance: Tolerance, spread: Array | None) -> Array:
    """Return how far each value may be off.

    A label must be equal, unless rounding changes it in the source too, in which case it may be anything. An
    amount gets the tensor's median spread on top of its own, since the few runs that measure a spread may
    have moved that one value little by chance.
    """
    if not tolerance.is_amount(name, expected):
        return np.zeros(()) if spread is None else np.where(spread, np.inf, 0)
    slack = tolerance.slack(name, expected)
    if spread is None or tolerance.is_users_choice:
        return slack
    return np.asarray(slack + _ALLOWED_SPREADS * (spread + np.median(spread)))


def allowance_needed(name: str, actual: Array, expected: Array, tolerance: Tolerance, spread: Array) -> float:
    """Return the largest allowance among the values that match only thanks to `spread`."""
    needs_spread = distance(actual, expected) > _allowance(name, expected, tolerance, None)
    return float(np.max(_allowance(name, expected, tolerance, spread), initial=0, where=needs_spread))


def spread_for_allowance(gaps: Array) -> Array:
    """Return the spread that allows a value to be off by its entry of `gaps`, and by their median."""
    return np.asarray(gaps / _ALLOWED_SPREADS)


def spread_of(base: Array, neighbours: Sequence[Array]) -> Array | None:
    """Return the spread of an output: how far each value of `base` is from the furthest of `neighbours`.

    `neighbours` are the same output for slightly changed inputs. Return None if one has another shape.
    """
    if any(other.shape != base.shape for other in neighbours):
        return None
    return np.asarray(np.max([distance(other, base) for other in neighbours], axis=0))
