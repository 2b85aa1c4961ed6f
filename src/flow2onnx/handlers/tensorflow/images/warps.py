"""Reading images at computed positions: crops, projective transforms and glimpses."""

from collections.abc import Callable
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.images.resize import Axis, image_axes, round_half_up
from flow2onnx.handlers.tensorflow.math.random.draws import Fresh
from flow2onnx.handlers.tensorflow.nn.windows import with_rank
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.translate.registry import tf_op


class Pixels:
    """Channels-last images, read at positions that broadcast to [count, height, width, ...].

    `owners` says which image each of the `count` results comes from; by default, its own.
    """

    def __init__(self, b: Builder, images: Value, owners: Value | None = None) -> None:
        self.b = b
        batch, self.height, self.width, channels = b.dims(images)
        self.flat = b.reshape(images, [batch * self.height * self.width, channels])
        self.tops = (b.range(batch) if owners is None else owners) * self.height

    def at(self, y: Value, x: Value) -> Value:
        """The pixels at whole-numbered floats. A position outside gives some pixel of the image."""
        b = self.b
        row, column = (
            b.cast(b.where(_within(b, position, size), position, 0), INT64)
            for position, size in ((y, self.height), (x, self.width))
        )
        return b.gather(self.flat, (b.unsqueeze(self.tops, range(1, y.rank)) + row) * self.width + column)

    def filled(self, pixels: Value, y: Value, x: Value, fill: Value) -> Value:
        """`pixels`, but `fill` where the position is outside."""
        inside = _within(self.b, y, self.height) & _within(self.b, x, self.width)
        return self.b.where(self.b.unsqueeze(inside, [-1]), pixels, fill)

    def at_or(self, y: Value, x: Value, fill: Value) -> Value:
        return self.filled(self.at(y, x), y, x, fill)


@tf_op("CropAndResize")
def crop_and_resize(
    b: Builder,
    images: Value,
    boxes: Value,
    owners: Value,
    size: Value,
    *,
    method: str,
    extrapolation_value: float,
) -> Value:
    images, boxes = with_rank(b, images, 4), with_rank(b, boxes, 2)
    pixels = Pixels(b, images, b.cast(with_rank(b, owners, 1), INT64))
    y, x = (_crop_positions(b, boxes, axis) for axis in image_axes(b, images, size))
    if method == "nearest":
        crops = b.cast(pixels.at(round_half_up(b, y), round_half_up(b, x)), FLOAT32)
    elif method == "bilinear":
        crops = _bilinear(b, pixels.at, y, x, lambda position: b.op("Ceil", position))
    else:
        raise UnsupportedError(f"the method {method!r} is unknown; use bilinear or nearest")
    return pixels.filled(crops, y, x, b.const(extrapolation_value, FLOAT32))


@tf_op("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    b: Builder,
    images: Value,
    transforms: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Value:
    if interpolation not in ("NEAREST", "BILINEAR"):
        raise UnsupportedError(f"the interpolation {interpolation!r} is unknown; use NEAREST or BILINEAR")
    images = with_rank(b, images, 4)
    fill = b.cast(fill or b.const(0), images.dtype)
    rows, columns = image_axes(b, images, size)
    y, x, depth = _projected(b, with_rank(b, transforms, 2), rows, columns)
    # A point at infinity gets the fill value in every mode: put it outside after the others are inside.
    is_infinite = b.op("Equal", depth, 0)
    y, x = (
        b.where(is_infinite, -2, _brought_inside(b, position, b.cast(axis.old, FLOAT32), fill_mode))
        for position, axis in ((y, rows), (x, columns))
    )
    pixels = Pixels(b, images)
    if interpolation == "NEAREST":
        y, x = (round_half_up(b, b.op("Abs", position)) * b.op("Sign", position) for position in (y, x))
        return pixels.at_or(y, x, fill)
    if images.dtype == FLOAT32 and fill.is_const and fill.item() == 0 and b.supports("GridSample", FLOAT32):
        return _grid_sample(b, images, y, x)
    read = lambda row, column: pixels.at_or(row, column, fill)
    return b.cast(_bilinear(b, read, y, x, lambda position: b.op("Floor", position) + 1), images.dtype)


def _glimpses(
    version: int,
    b: Builder,
    images: Value,
    size: Value,
    offsets: Value,
    *,
    centered: bool,
    normalized: bool,
    uniform_noise: bool,
    noise: str,
) -> Value:
    def corner(offset: Value, old: Value, new: Value) -> Value:
        offset = offset * old if normalized else offset
        if version == 1 or (normalized and centered):
            return (offset / 2 + old / 2 if centered else offset) - new / 2
        return offset + old / 2 if centered else offset

    noise = noise or ("uniform" if uniform_noise else "gaussian")
    images, positions = with_rank(b, images, 4), []
    axes = image_axes(b, images, size)
    for i, axis in enumerate(axes):
        offset = b.gather(with_rank(b, offsets, 2), [i], 1)
        start = corner(offset, b.cast(axis.old, FLOAT32), b.cast(axis.new, FLOAT32))
        positions.append(b.unsqueeze(truncated(b, start) + axis.positions(b), [2 - i]))
    shape = b.vector([b.dim(images, 0), *(axis.new for axis in axes), b.dim(images, 3)])
    return Pixels(b, images).at_or(positions[0], positions[1], _noise(b, images, shape, noise))


tf_op("ExtractGlimpse")(partial(_glimpses, 1))
tf_op("ExtractGlimpseV2")(partial(_glimpses, 2))


def _noise(b: Builder, images: Value, shape: Value, kind: str) -> Value:
    """What a glimpse shows beyond the image."""
    if kind == "zero":
        return b.const(0, FLOAT32)
    if kind not in ("uniform", "gaussian"):
        raise UnsupportedError(f"the noise {kind!r} is unknown; use zero, uniform or gaussian")

    def over(op: str, x: Value) -> Value:
        return b.reduce(op, x, [1, 2, 3] if kind == "uniform" else [1, 2], keepdims=True)

    low, high = over("Min", images), over("Max", images)
    if kind == "uniform":
        return low + (high - low) * Fresh(b).uniform(shape, FLOAT32)
    mean = over("Mean", images)
    deviation = b.op("Sqrt", over("Mean", (images - mean) * (images - mean)))
    return b.op("Max", b.op("Min", mean + deviation * Fresh(b).normal(shape, FLOAT32), high), low)


def _within(b: Builder, position: Value, size: Value) -> Value:
    return (position >= 0) & (position <= b.cast(size - 1, FLOAT32))


def truncated(b: Builder, x: Value) -> Value:
    return b.cast(b.cast(x, INT64), FLOAT32)


def _bilinear(
    b: Builder, read: Callable[..., Value], y: Value, x: Value, after: Callable[[Value], Value]
) -> Value:
    """`after` gives the pixel that follows a position. The four neighbours get an axis of their own."""

    def neighbours(position: Value, is_after: list[bool]) -> tuple[Value, Value]:
        position = b.unsqueeze(position, [3])
        before = b.op("Floor", position)
        share = position - before
        return b.where(is_after, after(position), before), b.where(is_after, share, 1 - share)

    rows, row_weights = neighbours(y, [False, False, True, True])
    columns, column_weights = neighbours(x, [False, True, False, True])
    weights = b.unsqueeze(row_weights * column_weights, [3])
    return b.squeeze(weights @ b.cast(read(rows, columns), FLOAT32), [3])


def _crop_positions(b: Builder, boxes: Value, axis: Axis) -> Value:
    """In TensorFlow's order of operations, since a rounding error decides whether an edge is inside."""
    start, end = (b.gather(boxes, [i], 1) for i in (axis.index - 1, axis.index + 1))
    last, steps = b.cast(axis.old - 1, FLOAT32), b.cast(axis.new - 1, FLOAT32)
    positions = start * last + axis.positions(b) * ((end - start) * last / steps)
    if not steps.is_const or steps.item() == 0:
        positions = b.where(steps > 0, positions, (start + end) * 0.5 * last)
    return b.unsqueeze(positions, [3 - axis.index])


def _projected(b: Builder, transforms: Value, rows: Axis, columns: Axis) -> tuple[Value, Value, Value]:
    """Where each new pixel comes from, and what that was divided by."""
    y, x = b.unsqueeze(rows.positions(b), [1]), columns.positions(b)
    t = [b.gather(transforms, [[i]], 1) for i in range(8)]
    depth = t[6] * x + t[7] * y + 1
    return (t[3] * x + t[4] * y + t[5]) / depth, (t[0] * x + t[1] * y + t[2]) / depth, depth


def _brought_inside(b: Builder, position: Value, size: Value, mode: str) -> Value:
    if mode == "CONSTANT":
        return b.op("Clip", position, -2, size + 1)  # as far out as makes a difference
    distance = b.op("Abs", position)
    if mode == "REFLECT":
        rest = distance - size * 2 * b.op("Floor", distance / (size * 2))
        position = b.where(
            position < 0,
            b.where(rest > size, size * 2 - rest, rest - 1),
            b.where(rest < size, rest, size * 2 - rest - 1),
        )
    elif mode == "WRAP":
        turns = b.op("Floor", distance / b.op("Max", size - 1, 1))
        wrapped = b.where(position > size - 1, position - size * turns, position)
        position = b.where(position < 0, position + size * (turns + 1), wrapped)
    elif mode != "NEAREST":
        raise UnsupportedError(f"the fill mode {mode!r} is unknown; use CONSTANT, REFLECT, WRAP or NEAREST")
    return b.op("Clip", position, 0, size - 1)


def _grid_sample(b: Builder, images: Value, y: Value, x: Value) -> Value:
    points = b.concat([b.unsqueeze(x, [3]), b.unsqueeze(y, [3])], 3)
    grid = (points * 2 + 1) / b.cast(b.vector(b.dims(images, [2, 1])), FLOAT32) - 1
    if grid.shape[0] != images.shape[0]:
        grid = b.expand(grid, [b.dim(images, 0), 1, 1, 1])
    return b.channels_last(b.op("GridSample", b.channels_first(images), grid))
