"""The range of each activation on the samples, and the quantization parameters that cover it.

onnxruntime only runs the model. Its own calibrator is not used, because that measures and rounds differently
from release to release, and the file should not depend on which one is installed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.scheme import watch_name, watching
from flow2onnx.precision.tails import Tail, estimate_tail
from flow2onnx.runtimes import Arrays

_LARGEST_END = float(np.finfo(FLOAT32).max) / 2  # so that the width of a range is a float32 too

OnOutputs = Callable[[int, Arrays], object]  # takes the position of a feed, and the model's outputs for it


class Range(NamedTuple):
    """The lowest and the highest value of each channel. A tensor without channels counts as one channel."""

    low: Array
    high: Array


class Seen(NamedTuple):
    """What calibration saw of one tensor."""

    ranges: Sequence[Range]  # one for each group of samples; how they differ shows how far new inputs may go
    elements: int  # about how many values it held, over all samples

    @property
    def range(self) -> Range:
        return _joined(self.ranges)


class Quantization(NamedTuple):
    """An activation's quantization parameters. They apply after each channel is multiplied by its factor."""

    scale: Array
    zero_point: Array
    factors: Array | None  # they stretch narrow channels over more of the range; see `equalization.py`
    tails: tuple[Tail, Tail]  # how far new inputs may pass the low and the high end; see `tails.py`


def quantization_for(value: Value, seen: Seen, factors: Array | None, *, is_symmetric: bool) -> Quantization:
    """Return a scale and a zero point that cover the whole range of the samples, and some room beyond it.

    Room is added as long as it saves more error from clipping new inputs than it adds by coarser rounding.
    A range narrower than the samples' would gain little on inputs like them, and lose on others.
    """
    stretch = np.ones(1, FLOAT32) if factors is None else factors.ravel()
    # Both ends are counted outwards from 0, so the low end is negated here, and again in `ends`.
    lows = [-float((each.low * stretch).min()) for each in seen.ranges]
    highs = [float((each.high * stretch).max()) for each in seen.ranges]
    width = max(lows) + max(highs)
    low_limit, high_limit = _limits(value)
    low = estimate_tail(lows, width, seen.elements, low_limit)
    high = estimate_tail(highs, width, seen.elements, high_limit)
    ends = float(np.float32(low.end)), float(np.float32(high.end))
    scale, zero_point = _scale_and_zero_point(*ends, is_symmetric=is_symmetric)
    return Quantization(scale, zero_point, factors, (low, high))


def _scale_and_zero_point(below: float, above: float, *, is_symmetric: bool) -> tuple[Array, Array]:
    """Spread the range from `-below` to `above` over uint8, or symmetrically over int8 from -127 to 127.

    The range from -1 to 4.1 gives the scale 0.02, and the zero point 50. One of no width gets the scale 1.
    """
    scale = max(below, above) / 127 if is_symmetric else (below + above) / 255
    if scale < np.finfo(FLOAT32).tiny:
        scale = 1.0
    zero_point = np.array(0, np.int8) if is_symmetric else np.array(round(below / scale), np.uint8)
    return np.array(scale, FLOAT32), zero_point


def _limits(value: Value) -> tuple[float, float]:
    """Return the magnitudes of the lower and the upper bound of the Clip that computes the tensor.

    Each is `_LARGEST_END` if there is no such constant bound. The range gets no room beyond these, since
    runtimes fuse a Clip into the integer kernel only if the quantized range lies within its bounds.
    """
    clip = value.made_by("Clip")
    bounds = [clip.optional(1), clip.optional(2)] if clip else [None, None]
    low, high = (abs(float(bound.item())) if bound and bound.is_const else _LARGEST_END for bound in bounds)
    return low, high


def has_channels(value: Value) -> bool:
    """Tell whether the tensor has an axis 1 of fixed size, which then counts its channels."""
    return len(value.known_shape or ()) > 1 and isinstance(value.shape[1], int)


def run_watching(
    b: Builder, tensors: Sequence[Value], feeds: Iterable[Arrays], on_outputs: OnOutputs
) -> Iterator[dict[Value, Array]]:
    """Run the model on each feed, and yield these tensors. `on_outputs` is given the model's own outputs."""
    probe = Probe(watching(b, tensors).builder)
    for index, feed in enumerate(feeds):
        arrays = probe.run(feed)
        watched = {value: arrays.pop(watch_name(place)) for place, value in enumerate(tensors)}
        on_outputs(index, arrays)
        yield watched
        watched.clear()  # so that the tensors of two runs are never in memory together


class Ranges:
    """Collects the range of each of some tensors, on each group of runs.

    The groups' ranges are kept apart, since `tails.py` estimates from their differences how far new inputs
    may go. Every range is widened to include 0, which a quantized tensor must be able to hold.
    """

    def __init__(self, tensors: Iterable[Value]) -> None:
        self._by_group: dict[Value, dict[int, Range]] = {value: {} for value in tensors}
        self._sizes: list[int] = []  # of the tensors, in the first run
        self._runs = 0

    def add(self, arrays: Mapping[Value, Array], group: int) -> None:
        """Add the tensors of one run."""
        self._sizes = self._sizes or [arrays[value].size for value in self._by_group]
        self._runs += 1
        for value, by_group in self._by_group.items():
            seen = _range_of(arrays[value], per_channel=has_channels(value))
            by_group[group] = _joined([by_group.get(group, seen), seen])

    def seen(self) -> dict[Value, Seen]:
        """Return what was seen of each tensor. One whose range is too wide for float32 is left out."""
        found = {
            value: Seen(list(by_group.values()), max(size, 1) * self._runs)
            for (value, by_group), size in zip(self._by_group.items(), self._sizes)
        }
        return {value: each for value, each in found.items() if np.abs(each.range).max() < _LARGEST_END}


def _range_of(array: Array, *, per_channel: bool) -> Range:
    """Return an array's range, widened to include 0, per index of axis 1 or as a whole. NaN is ignored."""
    channels = array if per_channel else array.reshape(-1, 1)
    axes = (0, *range(2, channels.ndim))
    return Range(np.fmin.reduce(channels, axes, initial=0), np.fmax.reduce(channels, axes, initial=0))


def _joined(ranges: Iterable[Range]) -> Range:
    """Return the range that covers all of these."""
    lows, highs = zip(*ranges)
    return Range(reduce(np.fmin, lows), reduce(np.fmax, highs))
