"""How close a lower precision stays to the source, over any number of samples."""

import math
from dataclasses import dataclass

import numpy as np

from flow2onnx.verify.runners import Array

_MOST_DECIBELS = 200.0  # stands for no error at all, since JSON has no infinity
_MASK = 1e8  # a value of this size stands for infinity, and would drown every error


@dataclass
class Agreement:
    """Of one output. It keeps only sums."""

    _count: int = 0
    _mean: float = 0.0
    _signal: float = 0.0  # the squared distances of the expected values from their mean
    _error: float = 0.0
    _rows: int = 0
    _agreeing_rows: int = 0

    def add(self, actual: Array, expected: Array) -> None:
        """The arrays have one shape."""
        is_finite = np.abs(expected, dtype=np.float64) < _MASK
        wanted = expected[is_finite].astype(np.float64)
        if not wanted.size:
            return
        count, shift = self._count + wanted.size, float(wanted.mean()) - self._mean
        self._signal += float(wanted.var()) * wanted.size + shift**2 * self._count * wanted.size / count
        self._mean += shift * wanted.size / count
        self._count = count
        self._error += float(np.square(actual[is_finite] - wanted).sum())
        if expected.ndim and expected.shape[-1] > 1:
            chosen = np.take_along_axis(expected, actual.argmax(-1)[..., None], -1)[..., 0]
            self._rows += chosen.size
            self._agreeing_rows += int((chosen == expected.max(-1)).sum())  # a tie has several right answers

    @property
    def decibels(self) -> float:
        """The ratio of the signal's variance to the mean squared error."""
        if not self._error:
            return _MOST_DECIBELS
        signal = self._signal or self._count * self._mean**2  # a single number has no variance
        if not (signal and math.isfinite(self._error)):
            return -_MOST_DECIBELS
        return 10 * math.log10(signal / self._error)

    @property
    def top1(self) -> float | None:
        """The share of rows with the same largest entry on the last axis. None if there is no such choice."""
        return self._agreeing_rows / self._rows if self._rows else None
