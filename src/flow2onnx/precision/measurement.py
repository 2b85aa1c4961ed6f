"""The error of one output over many samples, and how far that figure can be trusted.

The samples are split into groups. How much the groups differ tells how far the figure could be from the one
that endless samples would give.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from flow2onnx.precision.search import decibels, power
from flow2onnx.runtimes import Array
from flow2onnx.verify.compare.agreement import Top1

# JSON has no infinity, so this figure stands for no error at all, and its negative for a flawed output.
DECIBEL_LIMIT = 200.0
FEWEST_SAMPLES = 4  # with fewer, the spread between them says too little
MOST_GROUPS = 32
# The fewest samples to calibrate on. With fewer, more than 1 new input in 13 leaves a calibrated range, and
# nothing shows by how much. The figure can then be 20 dB too high.
FEWEST_CALIBRATING = 12
TOO_FEW_SAMPLES = "has too few samples"
TOO_LITTLE_CALIBRATION = "was calibrated on too few samples"
_TOLERATED_DOUBT = 3.0  # dB: how far a stated figure may lie above its lower bound
_ELEMENTS_AT_ONCE = 2**15  # few enough to stay in the processor's cache
_MASK_ROUNDING = 0.01  # of its value: a masked element that is off by no more is still masked


@dataclass(frozen=True)
class Measurement:
    """One output of one variant of the model. All figures are ratios of signal to error, in dB."""

    name: str
    measured: float  # on the samples
    least: float  # a lower bound, at 95% confidence, for further inputs like the samples
    top1: float | None = None  # the share of equal integers, or of rows whose largest entry stays in place
    is_label: bool = False
    runtime: str = ""
    flaw: str = ""  # what is wrong with the output, if no number of dB can say it
    lack: str = ""  # what the samples lack, if they give no figure
    is_lowered: bool = True  # whether any lowered layer reaches the output

    @classmethod
    def flawed(cls, name: str, flaw: str) -> "Measurement":
        return cls(name, -DECIBEL_LIMIT, -DECIBEL_LIMIT, flaw=flaw)

    @property
    def stated(self) -> float:
        """The figure that the user is told: the measured one, lowered where that may be far too high."""
        return min(self.measured, self.least + _TOLERATED_DOUBT)

    @property
    def is_uncertain(self) -> bool:
        """Whether the stated figure is well below the measured one, so that more samples may raise it."""
        return self.stated < self.measured - _TOLERATED_DOUBT

    @property
    def score(self) -> float:
        """The figure that the search for layers to keep in float32 compares with the budget.

        It is the stated figure, unless the samples give none or show no error at all. Then it is the measured
        one, since only more samples could remove the doubt, and more layers in float32 could not.
        """
        return self.measured if self.lack or self.measured == DECIBEL_LIMIT else self.stated

    def untouched(self) -> "Measurement":
        """Return a copy for an output that is computed as in float32, and needs no samples to be trusted."""
        return replace(self, least=self.measured, is_lowered=False)

    def with_possible_error(self, error: float) -> "Measurement":
        """Return a copy whose bound is lowered by a further error, given as a share of the signal."""
        return replace(self, least=_limited_decibels(power(self.least) + error))


class _Sums:
    """Sums over some elements of an output, for each group of samples."""

    def __init__(self) -> None:
        # The first value. It is subtracted from all, or the variance beside a large mean would round away.
        self._shift: float | None = None
        # For each group: the count, the sum of the shifted values, that of their squares, and squared errors.
        self.groups: dict[int, Array] = defaultdict(lambda: np.zeros(4))

    def add(self, group: int, values: Array, errors: Array) -> None:
        if values.size:
            self._shift = float(values[0]) if self._shift is None else self._shift
            shifted = values - self._shift
            self.groups[group] += [
                values.size,
                shifted.sum(),
                np.square(shifted).sum(),
                np.square(errors).sum(),
            ]

    def columns(self) -> tuple[Array, Array, Array]:
        """Return each group's count, squared distances from the common mean, and squared errors."""
        counts, sums, squares, errors = np.reshape(list(self.groups.values()), (-1, 4)).T
        mean = sums.sum() / max(counts.sum(), 1)
        return counts, np.maximum(squares - 2 * mean * sums + counts * mean**2, 0), errors

    @property
    def first_value(self) -> float:
        return self._shift or 0.0


class AmountErrors:
    """Measures an output of amounts: floats, or integers such as pixels, for which a near miss is small.

    The figure is the variance of the expected values, over the mean squared error. Masked elements, such as
    logits that were set to -10000, are no part of the signal. One adds to the error only if it is off by more
    than `_MASK_ROUNDING`, so that its mask counts as lost.
    """

    def __init__(self) -> None:
        self._unmasked, self._masked = _Sums(), _Sums()
        self._lost_masks = 0.0  # the sum of the squared errors of the elements whose mask was lost
        self._top1 = Top1()
        self._integers = self._equal_integers = 0
        self._flaw = ""

    def add(self, group: int | None, actual: Array | None, expected: Array, masked: Array | None) -> None:
        """Add one batch. One without a `group` counts only if it shows a flaw."""
        if actual is None or actual.shape != expected.shape:  # as when a detector finds one box more
            self._flaw = "has another shape"
            return
        # This goes part by part. Float64 copies of a language model's logits can be larger than the model.
        found, wanted = actual.reshape(-1), expected.reshape(-1)
        is_masked = np.zeros(wanted.shape, bool) if masked is None else masked.reshape(-1)
        for start in range(0, wanted.size, _ELEMENTS_AT_ONCE):
            part = slice(start, start + _ELEMENTS_AT_ONCE)
            self._add_part(
                group, found[part].astype(np.float64), wanted[part].astype(np.float64), is_masked[part]
            )
        if self._flaw or group is None:
            return
        if expected.dtype.kind == "f":
            self._top1.add(actual, expected)
        else:
            self._integers += expected.size
            self._equal_integers += int((actual == expected).sum())

    def _add_part(self, group: int | None, found: Array, wanted: Array, is_masked: Array) -> None:
        is_finite = np.isfinite(wanted)
        if (np.isfinite(found) != is_finite).any() or (np.isinf(wanted) & (found != wanted)).any():
            self._flaw = "has NaN or infinity in other places"
        if self._flaw or group is None:
            return
        is_masked = is_masked & is_finite
        is_signal = is_finite & ~is_masked
        if is_signal.all():
            self._unmasked.add(group, wanted, found - wanted)
            return
        self._unmasked.add(group, wanted[is_signal], found[is_signal] - wanted[is_signal])
        masks, errors = wanted[is_masked], found[is_masked] - wanted[is_masked]
        self._masked.add(group, masks, errors)
        self._lost_masks += float(np.square(errors[np.abs(errors) > _MASK_ROUNDING * np.abs(masks)]).sum())

    def result(self, name: str) -> Measurement:
        if self._flaw:
            return Measurement.flawed(name, self._flaw)
        # If every element seems masked, those elements are measured instead. What looked like a mask is then
        # an offset that the model selects and adds to all of them, or else the output holds no signal.
        sums = self._unmasked if self._unmasked.groups else self._masked
        counts, signals, errors = sums.columns()
        if sums is self._masked and not signals.any():
            lack = "is empty or all masked"
        elif len(counts) < FEWEST_SAMPLES:
            lack = TOO_FEW_SAMPLES
        else:
            lack = "" if signals.any() else "does not vary"
        # The search needs a figure even for values that do not vary, so their size stands in for the signal.
        signal = float(signals.sum() or counts.sum() * sums.first_value**2)
        error = _ratio(float(errors.sum()), signal)
        if sums is self._unmasked:
            error += _ratio(self._lost_masks, signal + float(self._masked.columns()[1].sum()))
        measured = _limited_decibels(error)
        margin = 0.0 if lack or not errors.any() else _margin(errors, signals, float(counts.sum()))
        top1 = self._equal_integers / self._integers if self._integers else self._top1.share
        return Measurement(name, measured, measured - margin, top1, lack=lack)


class LogitErrors(AmountErrors):
    """Measures the logits of a language model, with each text as a group. The figure is the worst text's.

    Texts differ by a few dB, and a user feels the error in each answer, not in the mean of many.
    """

    def add(self, group: int | None, actual: Array | None, expected: Array, masked: Array | None) -> None:
        super().add(group, None if actual is None else centred(actual), centred(expected), masked)

    def result(self, name: str) -> Measurement:
        whole = super().result(name)
        if whole.flaw or whole.lack:
            return whole
        _, signals, errors = self._unmasked.columns()
        worst = _limited_decibels(max(map(_ratio, errors.tolist(), signals.tolist())))
        return replace(whole, measured=worst, least=min(whole.least, worst))


def centred(logits: Array) -> Array:
    """Subtract the mean logit of each position. No softmax sees it, so it is no signal and no error."""
    return np.asarray(logits - logits.mean(axis=-1, keepdims=True))


class LabelErrors:
    """Measures an output of integers, booleans or strings, each of which is either equal or wrong.

    The wrong labels are counted against those that differ from the most common one. That is how many a file
    would get wrong that always gives the same answer, which makes 0 dB as it does for floats. A tenth as many
    is 20 dB, and a hundredth 40 dB: the share of labels that change grows in line with the size of the error.
    """

    def __init__(self) -> None:
        self._groups: dict[int, Array] = defaultdict(lambda: np.zeros(2))  # labels, and wrong ones
        self._frequencies: Counter[object] = Counter()

    def add(self, group: int | None, actual: Array | None, expected: Array, masked: Array | None) -> None:
        """Add one batch. One without a `group` does not count."""
        if group is None:
            return
        if actual is not None and actual.shape == expected.shape:
            self._groups[group] += [expected.size, (actual != expected).sum()]
        else:
            # Another shape makes every label wrong, so this number is added to both counts.
            self._groups[group] += max(expected.size, 1 if actual is None else actual.size, 1)
        labels, counts = np.unique(expected, return_counts=True)
        self._frequencies.update(dict(zip(labels.tolist(), counts.tolist())))

    def result(self, name: str) -> Measurement:
        counts, wrongs = np.reshape([row for row in self._groups.values() if row[0]], (-1, 2)).T
        total, wrong = float(counts.sum()), float(wrongs.sum())
        uncommon = self._frequencies.total() - max(self._frequencies.values(), default=0)
        most_wrong = wrong + 3 + 1.65 * math.sqrt(wrong)  # about the 95% bound of a Poisson count
        if len(counts) < FEWEST_SAMPLES:
            lack = TOO_FEW_SAMPLES if total else "is empty"
        else:
            lack = "" if uncommon else "does not vary"
            # The labels of one sample, such as the pixels of a segmentation, tend to go wrong together.
            spread = math.sqrt(len(counts)) * float(np.std(wrongs - counts * wrong / total, ddof=1))
            most_wrong = max(most_wrong, wrong + _student_95(len(counts)) * spread)
        measured, least = (_limited_decibels((n / max(uncommon, 1)) ** 2) for n in (wrong, most_wrong))
        return Measurement(name, measured, least, 1 - wrong / total if total else None, True, lack=lack)


def _ratio(error: float, signal: float) -> float:
    if not error:
        return 0.0
    return error / signal if signal else math.inf


def _limited_decibels(error: float) -> float:
    """Turn a squared error over its signal into dB, within plus and minus `DECIBEL_LIMIT`: 0.01 is 20."""
    return min(max(decibels(error), -DECIBEL_LIMIT), DECIBEL_LIMIT) if error else DECIBEL_LIMIT


def _margin(errors: Array, signals: Array, values: float) -> float:
    """Return by how many dB the ratio of total signal to total error may be too high, at 95% confidence.

    `errors` and `signals` hold each group's sums of squares, over `values` elements in all. The ratio is
    certain if each group has the same share of the error as it has of the signal. A few groups can agree by
    chance, so the relative variance is taken to be at least that of normally distributed elements: 2 / values
    for each of the two sums.

    The margin is larger if only a few values decide the ratio. Errors often grow with the values, as those of
    a small probability do. So if an output is a single score, and one sample has nearly all of its signal,
    the ratio rests on that sample's error alone. By luck, that error can be 20 times smaller than is usual.
    """
    groups, differences = len(errors), errors / errors.sum() - signals / signals.sum()
    variance = max(groups * float(differences.var(ddof=1)), 4 / values)
    deciding_values = values / groups / float(np.square(signals / signals.sum()).sum())
    # In about 1 case of 20, the mean square of n normal errors is below 0.05 ** (2 / n) times their variance.
    by_luck = decibels(0.05) * 2 / deciding_values
    return max(10 * math.log10(1 + _student_95(groups) * math.sqrt(variance)), by_luck)


def _student_95(samples: int) -> float:
    """Return about the 95% quantile of Student's t distribution, for the mean of 4 or more samples."""
    return 1.645 + 2.1 / (samples - 1)
