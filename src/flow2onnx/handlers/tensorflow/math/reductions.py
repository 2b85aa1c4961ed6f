"""Reductions, ArgMax and ArgMin."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.canonical_forms import normalize_axis
from flow2onnx.handlers.tensorflow.arrays.indices import known
from flow2onnx.handlers.tensorflow.math.common import ancestors, equal, is_activation, may_hide_nan, only_nans
from flow2onnx.handlers.tensorflow.math.cumulative import running
from flow2onnx.ir import Value, dims
from flow2onnx.ir.dtypes import BOOL, INT64, is_float
from flow2onnx.translate.registry import tf_op

_MOST_UNROLLED = 8
_WORD = 2**32


@dataclass(frozen=True)
class Reduction:
    """The axes of a reduction, and whether it keeps them."""

    b: Builder
    axes: Sequence[int] | None  # None for all
    keeps: bool

    def __call__(self, op: str, x: Value) -> Value:
        return self.b.reduce(op, x, self.axes, keepdims=self.keeps)

    def count(self, x: Value) -> Value:
        if self.axes is None:
            return self.b.op("Size", x)
        return functools.reduce(operator.mul, self.b.dims(x, self.axes))


Reducer = Callable[[Builder, Value, Reduction], Value]


def reduced(reducer: Reducer, b: Builder, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    if not axes.is_const:
        return _along_computed_axes(reducer, b, x, axes, keep_dims)
    chosen = axes.ints()
    if x.known_shape is not None:
        chosen = sorted({normalize_axis(axis, x.rank) for axis in chosen})
    return reducer(b, x, Reduction(b, chosen, keep_dims)) if chosen else x


def _along_computed_axes(reducer: Reducer, b: Builder, x: Value, axes: Value, keeps: bool) -> Value:
    if _is_every_axis(axes, x):
        return reducer(b, x, Reduction(b, None, keeps))
    axes = b.reshape(b.cast(axes, INT64), [-1])
    # Each axis becomes two, one to keep and one to reduce, of which one has size 1.
    shape, rank = b.shape(x), x.rank
    is_reduced = b.op("ScatterElements", np.zeros(rank, bool), axes, b.expand(True, b.shape(axes)))
    kept, gone = b.where(is_reduced, 1, shape), b.where(is_reduced, shape, 1)
    pairs = b.reshape(b.concat([b.unsqueeze(sizes, [1]) for sizes in (kept, gone)], 1), [-1])
    result = reducer(b, b.reshape(x, pairs), Reduction(b, range(1, 2 * rank, 2), False))
    if keeps:
        return result
    remaining = b.op("Compress", shape, ~is_reduced, axis=0)
    if isinstance(count := axes.shape[0], int):
        remaining = b.assume(remaining, [rank - count])
    return b.reshape(result, remaining)


def _is_every_axis(axes: Value, x: Value) -> bool:
    """Whether `axes` is range(rank(x)), as TensorFlow writes it when the rank is unknown."""
    span = axes.made_by("Range")
    if span is None or [span[i].const for i in (0, 2)] != [0, 1]:
        return False
    chain = [node for node in ancestors(span[1]) if node.op != "Cast"]
    return len(chain) == 1 and chain[0].op == "Size" and chain[0][0] is x.builder.shape(x)


def total(b: Builder, x: Value, over: Reduction) -> Value:
    """onnxruntime adds integers up in float64, and saturates where TensorFlow wraps around."""
    if is_float(x.dtype) or x.is_const or _holds_sizes(x) or _bits_used(x) < min(32, 8 * x.dtype.itemsize):
        return over("Sum", x)
    wide = b.cast(x, INT64)
    if _bits_used(x) <= 32:
        return b.cast(over("Sum", wide), x.dtype)
    high = wide / _WORD
    return b.cast(over("Sum", high) * _WORD + over("Sum", wide - high * _WORD), x.dtype)


def _bits_used(x: Value) -> int:
    cast = x.made_by("Cast")
    if cast and cast[0].dtype.kind in "biu" and np.can_cast(cast[0].dtype, x.dtype):
        return _bits_used(cast[0])
    return 8 * x.dtype.itemsize


def _holds_sizes(x: Value) -> bool:
    while node := x.made_by("Cast", "Gather", "Slice"):
        x = node[0]
    return x.content is not None or x.made_by("Shape") is not None


def mean(b: Builder, x: Value, over: Reduction) -> Value:
    count = over.count(x)
    if not is_float(x.dtype):
        wide = x if x.dtype == np.uint64 else b.cast(x, INT64)
        return b.cast(total(b, wide, over) / b.cast(b.op("Max", count, 1), wide.dtype), x.dtype)
    size = known(count)
    if size is not None and size != 0 and not dims.is_anonymous(size) and is_activation(x):
        return over("Mean", x)
    # onnxruntime's mean of nothing is 0.
    is_empty = equal(b, count, 0)
    if is_empty.is_const and not is_empty.item():
        return over("Mean", x)
    return b.where(is_empty, np.nan, over("Mean", x))


def _product(b: Builder, x: Value, over: Reduction) -> Value:
    if is_float(x.dtype) or x.is_const or _holds_sizes(x) or x.known_shape is None:
        return over("Prod", x)
    axes = range(x.rank) if over.axes is None else over.axes
    for axis in reversed(axes):  # onnxruntime would multiply in float64
        size = x.shape[axis]
        if isinstance(size, int) and 0 < size <= _MOST_UNROLLED:
            x = functools.reduce(operator.mul, (b.gather(x, i, axis) for i in range(size)))
        else:
            x = b.gather(running(b, x, axis, operator.mul, 1), -1, axis)
    return b.unsqueeze(x, axes) if over.keeps else x


def _extreme(op: str, b: Builder, x: Value, over: Reduction) -> Value:
    return over(op, x) + over("Sum", only_nans(b, x)) if may_hide_nan(x) else over(op, x)


def _logical(op: str, b: Builder, x: Value, over: Reduction) -> Value:
    return b.cast(over(op, b.cast(x, np.uint8)), BOOL)


def _norm(b: Builder, x: Value, over: Reduction) -> Value:
    return over("L2", x)


REDUCERS: dict[str, Reducer] = {
    "All": functools.partial(_logical, "Min"),
    "Any": functools.partial(_logical, "Max"),
    "Max": functools.partial(_extreme, "Max"),
    "Mean": mean,
    "Min": functools.partial(_extreme, "Min"),
    "Prod": _product,
    "Sum": total,
}
for _name, _reducer in REDUCERS.items():
    tf_op(_name)(functools.partial(reduced, _reducer))


@tf_op("EuclideanNorm")
def euclidean_norm(b: Builder, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    if axes.static_shape == (0,):
        return b.op("Abs", x)
    return reduced(_norm, b, x, axes, keep_dims=keep_dims)


def _position(op: str, b: Builder, x: Value, axis: Value) -> Value:
    if may_hide_nan(x):  # TensorFlow passes over it
        x = b.where(b.op("IsNaN", x), -np.inf if op == "ArgMax" else np.inf, x)
    if axis.is_const:
        return b.op(op, x, axis=axis.item(), keepdims=0)
    return reduced(functools.partial(_first, op), b, x, axis, keep_dims=False)


def _first(op: str, b: Builder, x: Value, over: Reduction) -> Value:
    """All but one of the axes have size 1."""
    axes = over.axes or ()
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = b.reshape(b.transpose(x, [*kept, *axes]), [*b.dims(x, kept), over.count(x)])
    return b.op(op, rows, axis=-1, keepdims=0)


for _name in ("ArgMax", "ArgMin"):
    tf_op(_name)(functools.partial(_position, _name))
