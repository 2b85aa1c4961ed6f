"""Ops that make a tensor by repeating values, such as Fill and Tile, or by counting, such as Range."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.run_time_checks import check_at_run_time, check_size
from flow2onnx.builder.shape_values import elements
from flow2onnx.builder.value_facts import is_from_data, size_behind_float
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT64, STRING, DType, is_float
from flow2onnx.translate.registry import tf_op


def zero_of(b: Builder, dtype: DType) -> Value:
    """Return the scalar that TensorFlow takes for zero in this type. For strings that is the empty string."""
    return b.const("" if dtype == STRING else np.zeros((), dtype))


def is_zero(x: Value) -> bool:
    """Tell whether `x` is a constant of numeric zeros. -0.0 does not count, since its sign would be lost."""
    return x.is_const and x.dtype != STRING and not any(x.array().tobytes())


@tf_op("Fill")
def fill(b: Builder, shape: Value, value: Value) -> Value:
    return b.expand(b.reshape(value, []), shape)


@tf_op("ZerosLike")
def zeros_like(b: Builder, x: Value) -> Value:
    return b.expand(zero_of(b, x.dtype), b.shape(x))


@tf_op("OnesLike")
def ones_like(b: Builder, x: Value) -> Value:
    return b.expand(np.ones((), x.dtype), b.shape(x))


@tf_op("Empty")
def empty(b: Builder, shape: Value, *, dtype: DType, init: bool) -> Value:
    """Return zeros, which also serve where `init` is false and the content is left undefined."""
    return b.expand(zero_of(b, dtype), shape)


@tf_op("Tile")
def tile(b: Builder, x: Value, multiples: Value) -> Value:
    """Repeat `x` along each axis. A scalar has no axes, so it stays as it is."""
    if x.known_shape == ():
        return x
    if x.known_shape is not None:
        multiples = b.reshape(multiples, [x.rank])
    return b.op("Tile", x, b.vector(multiples))


@tf_op("BroadcastTo")
def broadcast_to(b: Builder, x: Value, shape: Value) -> Value:
    """Broadcast `x` to `shape`.

    ONNX's Expand broadcasts both ways, so inference cannot always tell that the result has exactly this
    shape.
    """
    return b.assume(b.expand(x, shape), elements(shape))


@tf_op("BroadcastArgs")
def broadcast_args(b: Builder, left: Value, right: Value) -> Value:
    """Return the shape that two shapes broadcast to: [3, 1] and [4] give [3, 4]."""
    rank = b.op("Max", b.dim(left, 0), b.dim(right, 0))
    left, right = (b.pad(shape, [rank - b.dim(shape, 0)], [0], 1) for shape in (left, right))
    return b.where(b.op("Equal", left, 1), right, left)


@tf_op("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    """Count from `start` in steps of `delta`, up to but not including `limit`.

    Floats are computed as `start + i * delta`. ONNX's Range may add `delta` again and again instead, so that
    its rounding errors pile up.
    """
    start, limit, delta = (b.reshape(value, []) for value in (start, limit, delta))
    # `keras.ops.arange(length, dtype="float32")` counts in floats. In integers, its length stays known.
    size = size_behind_float(limit)
    if size and start.is_const and delta.is_const and (start.item(), delta.item()) == (0, 1):
        return b.cast(b.range(size), limit.dtype)
    if any(is_from_data(value) and not value.is_const for value in (start, limit, delta)):
        # TensorFlow rejects a range that has a negative length, where ONNX gives an empty one.
        leads_away = ((delta > 0) & (start > limit)) | ((delta < 0) & (start < limit))
        check_at_run_time(b, ~leads_away, "a range leads away from its limit")
    if not is_float(start.dtype):
        return b.op("Range", start, limit, delta)
    count = b.cast(b.op("Ceil", (limit - start) / delta), INT64)
    values = b.cast(b.range(count), start.dtype)
    if not (delta.is_const and delta.item() == 1):
        values *= delta
    if not (start.is_const and start.item() == 0):
        values += start
    return values


@tf_op("LinSpace")
def linear_space(b: Builder, start: Value, stop: Value, count: Value) -> Value:
    """Return `count` evenly spaced numbers from `start` to `stop`.

    As in TensorFlow, both ends are exact, and a count of 1 gives `start`.
    """
    check_size(b, count, "the length of a linspace", least=1)
    steps = b.range(count)
    last = b.op("Max", b.cast(count, INT64) - 1, 1)
    values = start + (stop - start) / b.cast(last, start.dtype) * b.cast(steps, start.dtype)
    return b.where(b.op("Equal", steps, 0), start, b.where(steps < last, values, stop))
