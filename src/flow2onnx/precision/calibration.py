"""The 8-bit grid of each activation, and the means that correct a layer's bias."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, MinMaxCalibrater
from onnxruntime.quantization.quant_utils import compute_scale_zp

from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.probe import Probe, as_run_errors
from flow2onnx.precision.scheme import watch_name
from flow2onnx.targets.onnxruntime.session import open_session
from flow2onnx.verify.runners import Arrays

_SHARES = np.geomspace(1, 0.25, 13)  # of the measured range, that a grid may cover
_MOST_OUTLIERS = 4096  # that are looked at, per tensor and sample
_MASK = 1e8  # a tensor that reaches this holds a stand-in for infinity


class Grid(NamedTuple):
    scale: Array
    zero_point: Array


class Activation:
    """What the samples showed of one tensor."""

    def __init__(self, low: float, high: float, *, is_symmetric: bool) -> None:
        self.low, self.high, self._is_symmetric = min(low, 0), max(high, 0), is_symmetric
        if is_symmetric:
            self.low, self.high = min(low, -high), max(high, -low)
        self._errors = np.zeros(len(_SHARES))  # squared, for each share
        self._channel_sums: Array | float = 0.0
        self._count = 0

    def add(self, array: Array, *, has_channels: bool) -> None:
        """A narrower grid rounds all values more finely, and clips the few that lie outside it."""
        if has_channels and array.size:
            self._channel_sums += array.mean(axis=(0, *range(2, array.ndim)))
            self._count += 1
        outliers = array[(array < self.low * _SHARES[-1].item()) | (array > self.high * _SHARES[-1].item())]
        stride = 1 + outliers.size // _MOST_OUTLIERS
        some = outliers[::stride, None]
        clipping = np.square(some - np.clip(some, self.low * _SHARES, self.high * _SHARES)).sum(axis=0)
        rounding = np.square((self.high - self.low) * _SHARES / 255) / 12
        self._errors += stride * clipping + np.count_nonzero(array != 0) * rounding

    @property
    def channel_means(self) -> Array:
        return np.asarray(self._channel_sums / max(self._count, 1))

    @property
    def grid(self) -> Grid:
        """The one with the least squared error."""
        ends = np.array([self.low, self.high]) * _SHARES[self._errors.argmin()]
        steps = np.array([-127, 127], np.int8) if self._is_symmetric else np.array([0, 255], np.uint8)
        zero_point, scale = compute_scale_zp(*ends.astype(FLOAT32), *steps, self._is_symmetric)
        return Grid(scale, zero_point)


def calibrate(
    probe: Probe, has_channels: Sequence[bool], feeds: Iterable[Arrays], *, is_symmetric: bool
) -> list[Activation | None]:
    """For each tensor that the probe watches. None for one whose range no grid can cover.

    `feeds` is gone through twice. `has_channels` tells for each tensor whether to average along axis 1.
    """
    names = [watch_name(index) for index in range(len(has_channels))]
    activations = [
        Activation(low, high, is_symmetric=is_symmetric) if max(abs(low), abs(high)) < _MASK else None
        for low, high in _ranges(probe, names, feeds)
    ]
    for feed in feeds:
        arrays = probe.run(feed)
        for activation, name, averages in zip(activations, names, has_channels):
            if activation:
                activation.add(arrays[name], has_channels=averages)
    return activations


class _Reader(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: Arrays) -> None:
        self._pending = [feed]

    def get_next(self) -> Arrays | None:
        return self._pending.pop() if self._pending else None


def _ranges(probe: Probe, names: Sequence[str], feeds: Iterable[Arrays]) -> list[tuple[float, float]]:
    class Calibrater(MinMaxCalibrater):  # type: ignore[misc]
        def select_tensors_to_calibrate(self, model: object) -> tuple[Sequence[str], None]:
            return names, None

    with TemporaryDirectory() as folder:
        plain, augmented = Path(folder, "plain.onnx"), Path(folder, "augmented.onnx")
        plain.write_bytes(probe.skeleton)
        calibrater = Calibrater(plain, augmented_model_path=str(augmented))
        calibrater.augment_graph()
        calibrater.infer_session = open_session(augmented, optimized=False)
    for feed in feeds:  # one call each, as it keeps every result until the end of a call
        with as_run_errors():
            calibrater.collect_data(_Reader(probe.weights | feed))
    ranges = calibrater.compute_data()
    return [(ranges[name].lowest.item(), ranges[name].highest.item()) for name in names]
