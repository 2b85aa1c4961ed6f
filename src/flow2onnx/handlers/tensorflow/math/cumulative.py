"""Running sums and products."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.builder.formulas import log1p, widened
from flow2onnx.handlers.tensorflow.math.common import equal
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT64
from flow2onnx.translate.registry import tf_op

Combine = Callable[[Value, Value], Value]


@tf_op("Cumsum")
def cumulative_sum(b: Builder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return b.op("CumSum", x, axis, exclusive=exclusive or None, reverse=reverse or None)


@tf_op("Cumprod")
def cumulative_product(b: Builder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    if b.supports("CumProd"):
        return b.op("CumProd", x, axis, exclusive=exclusive or None, reverse=reverse or None)
    return _cumulative(b, x, axis, operator.mul, 1, exclusive, reverse)


@tf_op("CumulativeLogsumexp")
def cumulative_log_sum_exp(b: Builder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return _cumulative(b, x, axis, partial(log_add_exp, b), -np.inf, exclusive, reverse)


def log_add_exp(b: Builder, first: Value, second: Value) -> Value:
    gap = b.where(equal(b, first, second), 0, b.op("Abs", first - second))
    return b.op("Max", first, second) + log1p(b, b.op("Exp", -gap))


def _cumulative(
    b: Builder, x: Value, given: Value, combine: Combine, neutral: float, exclusive: bool, reverse: bool
) -> Value:
    axis = given.item("the axis")

    def flipped(y: Value) -> Value:
        return b.slice(y, [-1], [-END], [axis], [-1]) if reverse else y

    totals = running(b, flipped(widened(b, x)), axis, combine, neutral)
    result = b.slice(totals, [0], [-1], [axis]) if exclusive else b.slice(totals, [1], [END], [axis])
    return b.assume(b.cast(flipped(result), x.dtype), x.known_shape)


def running(b: Builder, x: Value, axis: int, combine: Combine, neutral: float) -> Value:
    """The totals of the first 0, 1, ... n elements. Each round doubles the span that they cover."""
    axis %= x.rank
    sizes = [1 if i == axis else size for i, size in enumerate(b.dims(x))]
    padded = b.concat([b.expand(b.const(neutral, x.dtype), sizes), x], axis)
    length = b.dim(x, axis)
    positions = b.range(length + 1)

    def step(_: Value, totals: Value, span: Value) -> list[Value]:
        earlier = b.gather(totals, b.op("Max", positions - span, 0), axis)
        return [span * 2 < length, b.assume(combine(earlier, totals), totals.shape), span * 2]

    if not length.is_const:
        return b.loop(step, [padded, b.const(1, INT64)])[0]
    for turn in range(max(length.item() - 1, 0).bit_length()):
        padded = step(length, padded, b.const(1 << turn))[1]
    return padded
