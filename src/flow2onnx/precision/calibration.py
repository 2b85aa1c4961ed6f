"""The range of each activation on the samples, and the 8-bit grid that covers it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, MinMaxCalibrater
from onnxruntime.quantization.quant_utils import compute_scale_zp

from flow2onnx.builder import Builder
from flow2onnx.builder.clone import Clone
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.probe import Probe, as_run_errors
from flow2onnx.precision.scheme import watch_name
from flow2onnx.targets.onnxruntime.session import open_session
from flow2onnx.verify.runners import Arrays

_MASK = 1e8  # a tensor that reaches this holds a stand-in for infinity


class Range(NamedTuple):
    """Of each channel, or of the tensor as one channel."""

    low: Array
    high: Array


class Grid(NamedTuple):
    """How a tensor is rounded, after each channel has been multiplied by its factor if it has `factors`."""

    scale: Array
    zero_point: Array
    factors: Array | None


def grid_for(measured: Range, factors: Array | None, *, is_symmetric: bool) -> Grid:
    """Over the whole range. A narrower one gains little on inputs like the samples, and loses on others."""
    steps = np.array([-127, 127], np.int8) if is_symmetric else np.array([0, 255], np.uint8)
    zero_point, scale = compute_scale_zp(measured.low.min(), measured.high.max(), *steps, is_symmetric)
    return Grid(scale, zero_point, factors)


def has_channels(value: Value) -> bool:
    """Whether axis 1 has a fixed size."""
    return len(value.known_shape or ()) > 1 and isinstance(value.shape[1], int)


def measure_ranges(b: Builder, tensors: Sequence[Value], feeds: Iterable[Arrays]) -> dict[Value, Range]:
    """With onnxruntime's calibrator. A tensor whose range no grid can cover is left out."""
    clone, names = Clone(b), [watch_name(index) for index in range(len(tensors))]
    for name, value in zip(names, tensors):
        copy = clone.values[value]
        clone.builder.output(copy if has_channels(value) else clone.builder.reshape(copy, [-1, 1]), name)
    probe = Probe(clone.builder)

    class Calibrator(MinMaxCalibrater):  # type: ignore[misc]
        def select_tensors_to_calibrate(self, model: object) -> tuple[Sequence[str], None]:
            return names, None

        def merge_range(self, old: Mapping[str, Range], new: Mapping[str, Range]) -> Mapping[str, Range]:
            return new  # it cannot merge ranges per channel, which is done below

    with TemporaryDirectory() as folder:
        plain, augmented = Path(folder, "plain.onnx"), Path(folder, "augmented.onnx")
        plain.write_bytes(probe.skeleton)
        calibrator = Calibrator(plain, augmented_model_path=str(augmented), per_channel=True)
        calibrator.augment_graph()
        calibrator.infer_session = open_session(augmented, optimized=False)
    ranges = dict.fromkeys(tensors, Range(np.zeros(1, FLOAT32), np.zeros(1, FLOAT32)))
    for feed in feeds:  # one call each, as it keeps every result until the end of a call
        with as_run_errors():
            calibrator.collect_data(_Reader(probe.weights | feed))
        for name, (value, (low, high)) in zip(names, ranges.items()):
            seen = calibrator.compute_data()[name]
            ranges[value] = Range(np.fmin(low, seen.lowest), np.fmax(high, seen.highest))
    return {value: found for value, found in ranges.items() if np.abs(found).max() < _MASK}


class _Reader(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: Arrays) -> None:
        self._pending = [feed]

    def get_next(self) -> Arrays | None:
        return self._pending.pop() if self._pending else None
