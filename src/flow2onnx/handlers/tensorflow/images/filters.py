"""Resizing in which each new pixel is a weighted sum of a run of old ones, one axis after the other.

The runs and their weights are [new size, taps]. They fold to constants where the sizes are static.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.images.resize import Axis, coordinate_mode, image_axes, onnx_resize
from flow2onnx.handlers.tensorflow.nn.windows import with_rank
from flow2onnx.ir import Value, dims
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.translate.registry import tf_op

_CUBIC_STEPS = 1024  # TensorFlow looks bicubic weights up in a table of this many steps per pixel


@tf_op("ResizeBicubic")
def resize_bicubic(
    b: Builder, x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    x = b.cast(with_rank(b, x, 4), FLOAT32)
    axes, mode = image_axes(b, x, size), coordinate_mode(align_corners, half_pixel_centers)
    sharpness = -0.5 if half_pixel_centers else -0.75
    # Only where every position is a step of the table does ONNX's exact cubic agree.
    if not align_corners and all(a.whole_factor and _CUBIC_STEPS % (2 * a.whole_factor) == 0 for a in axes):
        return onnx_resize(
            b,
            x,
            axes,
            mode="cubic",
            coordinate_transformation_mode=mode,
            cubic_coeff_a=sharpness,
            exclude_outside=half_pixel_centers,
        )
    for axis in axes:
        step, positions = axis.step(b, align_corners), _column(b, axis)
        centres = (positions + 0.5) * step - 0.5 if half_pixel_centers else positions * step
        whole, offsets = b.op("Floor", centres), np.array([-1, 0, 1, 2], FLOAT32)
        fraction = b.op("Round", (centres - whole) * _CUBIC_STEPS) / _CUBIC_STEPS
        sources, weights = whole + offsets, _keys_cubic(b, b.op("Abs", fraction - offsets), sharpness)
        if half_pixel_centers:
            weights = _normalized(b, weights, _is_inside(b, axis, sources))
        x = _weighted_sum(b, x, axis, sources, weights)
    return x


@tf_op("ResizeArea")
def resize_area(b: Builder, x: Value, size: Value, *, align_corners: bool) -> Value:
    x = b.cast(with_rank(b, x, 4), FLOAT32)
    axes = image_axes(b, x, size)
    blocks = [old and new and dims.divide_exactly(old, new) for old, new in (axis.known for axis in axes)]
    if not align_corners and all(isinstance(block, int) and block > 0 for block in blocks):
        return b.channels_last(b.op("AveragePool", b.channels_first(x), kernel_shape=blocks, strides=blocks))
    for axis in axes:
        step, positions = axis.step(b, align_corners), _column(b, axis)
        start, end = positions * step, (positions + 1) * step
        sources = b.op("Floor", start) + _counting(b, b.op("Ceil", step) + 1)
        overlap = b.op("Relu", b.op("Min", sources + 1, end) - b.op("Max", sources, start))
        # A tap with no weight reads the last pixel that has one, so that it brings in no NaN.
        x = _weighted_sum(b, x, axis, b.op("Min", sources, b.op("Ceil", end) - 1), overlap / step)
    return x


@tf_op("ScaleAndTranslate")
def scale_and_translate(
    b: Builder, x: Value, size: Value, scale: Value, translation: Value, *, kernel_type: str, antialias: bool
) -> Value:
    if kernel_type.lower() not in _KERNELS:
        raise UnsupportedError(f"the kernel {kernel_type!r} is unknown; use one of {', '.join(_KERNELS)}")
    radius, kernel = _KERNELS[kernel_type.lower()]
    x = b.cast(with_rank(b, x, 4), FLOAT32)
    for i, axis in enumerate(image_axes(b, x, size)):
        step = b.op("Reciprocal", b.gather(scale, i))
        stretch = b.op("Max", step, 1) if antialias else b.const(1, FLOAT32)
        centres = (_column(b, axis) + 0.5) * step - step * b.gather(translation, i)
        reach, old = stretch * radius, b.cast(axis.old, FLOAT32)
        first = b.op("Clip", b.op("Ceil", centres - reach - 0.5), 0, old - 1)
        last = b.op("Clip", b.op("Floor", centres + reach - 0.5), 0, old - 1)
        sources = first + _counting(b, b.op("Min", b.op("Ceil", reach) * 2 + 1, old))
        weights = kernel(b, b.op("Abs", (sources + 0.5 - centres) * b.op("Reciprocal", stretch)))
        counts = (sources <= last) & (centres >= 0) & (centres <= old)
        x = _weighted_sum(b, x, axis, sources, _normalized(b, weights, counts))
    return x


def _column(b: Builder, axis: Axis) -> Value:
    return b.unsqueeze(axis.positions(b), [1])


def _counting(b: Builder, count: Value) -> Value:
    return b.cast(b.range(count), FLOAT32)


def _is_inside(b: Builder, axis: Axis, sources: Value) -> Value:
    return (sources >= 0) & (sources < b.cast(axis.old, FLOAT32))


def _normalized(b: Builder, weights: Value, counts: Value) -> Value:
    """The weights that count, scaled to a sum of 1; or all 0, if they have no sum to speak of."""
    weights = b.where(counts, weights, 0)
    total = b.reduce("Sum", weights, [1], keepdims=True)
    return b.where(b.op("Abs", total) < 1000 * float(np.finfo(FLOAT32).tiny), 0, weights / total)


def _weighted_sum(b: Builder, x: Value, axis: Axis, sources: Value, weights: Value) -> Value:
    taps = b.gather(x, axis.clamped(b, sources), axis.index)
    return b.reduce("Sum", taps * b.unsqueeze(weights, range(2, 5 - axis.index)), [axis.index + 1])


def _cubic(b: Builder, distance: Value, near: list[float], far: list[float]) -> Value:
    """Two polynomials, highest power first: one up to a distance of 1, the other up to 2."""
    inner, outer = (((distance * p[0] + p[1]) * distance + p[2]) * distance + p[3] for p in (near, far))
    return b.where(distance < 1, inner, b.where(distance < 2, outer, 0))


def _keys_cubic(b: Builder, distance: Value, a: float = -0.5) -> Value:
    return _cubic(b, distance, [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a])


def _lanczos(b: Builder, distance: Value, radius: int) -> Value:
    angle = distance * math.pi
    wave = b.op("Sin", angle) * b.op("Sin", angle / radius) * radius / (angle * angle)
    return b.where(distance > 1e-3, b.where(distance > radius, 0, wave), 1)


# Each kernel's radius, and its weight at a distance.
_KERNELS: dict[str, tuple[float, Callable[[Builder, Value], Value]]] = {
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius=radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda b, d: b.where(d < 1.5, b.op("Exp", d * d * -2), 0)),
    "box": (1, lambda b, d: (b.op("Sign", 0.5 - d) + 1) / 2),
    "triangle": (1, lambda b, d: b.op("Relu", 1 - d)),
    "keyscubic": (2, _keys_cubic),
    "mitchellcubic": (2, partial(_cubic, near=[7 / 6, -2, 0, 8 / 9], far=[-7 / 18, 2, -10 / 3, 16 / 9])),
}
