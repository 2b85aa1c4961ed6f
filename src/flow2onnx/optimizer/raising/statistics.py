"""Rules that raise JAX's means and softmaxes, and bring its normalizations into the form that is fused later.

StableHLO has no mean and no softmax, and its reductions always drop their axes. So JAX writes a mean as a sum
and a quotient, and puts the reduced axes back with a reshape wherever it needs them.
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, Shape, product
from flow2onnx.ir.dtypes import is_float
from flow2onnx.optimizer.raising.templates import match
from flow2onnx.optimizer.reshapes import shape_with_keepdims
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known, sole

raise_statistics = Rules()

_DEEPEST = 6  # how many element-wise ops may lie between a reduction and the return of its axes


@raise_statistics.rule("Div")
def _mean_of_any_size(b: Builder, node: Node) -> Value | None:
    """Raise a mean over dynamic axes, whose sum is divided by a count that is computed from the shape.

    ReduceSum(x) / Cast(the number of elements)  ->  ReduceMean(x)

    The quotient is NaN for no elements, which ReduceMean does not promise. So if there may be none, a Where
    keeps that NaN. A static count is handled by `sum_over_count` in `clean_up.py`.
    """
    total = sole(node[0], "ReduceSum")
    if total is None or not _counts_elements(node[1], total):
        return None
    x, axes = total[0], total.attrs["axes"]
    mean = b.op("ReduceMean", x, **total.attrs)
    if all(_is_positive_in_jax(x.shape[axis]) for axis in axes):
        return mean
    count = functools.reduce(operator.mul, b.dims(x, axes))
    return b.where(b.op("Equal", count, 0), math.nan, mean)


@raise_statistics.rule("Where")
def _variance_of_any_size(b: Builder, node: Node) -> Value | None:
    """Remove the guard by which JAX makes the variance of no elements NaN. The rule above has seen to that.

    Where(count > 0, mean, NaN)  ->  mean
    """
    found = match(node.output, ("Where", ("Greater", "count", 0), "mean", "otherwise"))
    if found is None or not _is_nan(found["otherwise"]):
        return None
    unguarded = found["mean"]
    own_guard = unguarded.made_by("Where")
    if own_guard and _is_nan(own_guard[1]):
        unguarded = own_guard[2]
    mean = unguarded.made_by("ReduceMean")
    if mean is None or not _counts_elements(found["count"], mean):
        return None
    return found["mean"]


def _counts_elements(count: Value, reduction: Node) -> bool:
    """Tell whether `count` is the number of elements that a reduction takes in, cast to a float.

    The reduction must come from a source that asserts positive dims, as JAX does, since the rules above rely
    on that.
    """
    cast = count.made_by("Cast")
    if cast is None or not is_float(count.dtype) or count.known_shape != ():
        return False
    if "axes" not in reduction.attrs or not ranks_known(reduction) or not reduction.origin.has_positive_dims:
        return False
    return elements(cast[0]) == [product(reduction[0].shape[axis] for axis in reduction.attrs["axes"])]


def _is_positive_in_jax(size: Dim) -> bool:
    """Tell whether `size` is above 0 when each input dim is at least 1, as JAX asserts.

    The file checks that too, unless its result is empty when the dim is 0.
    """
    if isinstance(size, int):
        return size > 0
    atoms = [atom for term in size.terms for atom in term]
    is_of_input_dims = all(atom.kind == "symbol" and not atom.anonymous for atom in atoms)
    return is_of_input_dims and all(coefficient > 0 for coefficient in size.terms.values())


def _is_nan(value: Value) -> bool:
    """Tell whether `value` is the constant scalar NaN."""
    return value.is_const and value.shape == () and is_float(value.dtype) and bool(np.isnan(value.array()))


def _is_scalar(value: Value) -> bool:
    return value.known_shape == ()


@raise_statistics.rule("Reshape", "Unsqueeze")
def _statistics_that_keep_their_axes(b: Builder, node: Node) -> Value | None:
    """Let reductions keep their axes, if a reshape puts those back after some element-wise arithmetic.

    Unsqueeze(f(Reduce(x), Reduce(y)))  ->  f(Reduce(x, keepdims), Reduce(y, keepdims))

    Flax computes a variance from means without their axes, and puts the axes back afterwards. The rule for
    normalizations looks for means that keep them.
    """
    reductions = _reductions_behind(node[0])
    shape = node.output.known_shape
    if not reductions or shape is None or len({reduction.attrs["axes"] for reduction in reductions}) > 1:
        return None
    for reduction in reductions:
        if shape_with_keepdims(reduction) != shape or not _always_ends_in_shape(reduction.output, shape):
            return None
    return _rebuild_with_keepdims(b, node[0], reductions)


def _reductions_behind(value: Value, depth: int = _DEEPEST) -> list[Node] | None:
    """Return the reductions of which `value` is an element-wise function, if its other inputs are scalars.

    Each must have constant axes, and drop them.
    """
    if reduction := value.made_by(*op_kinds.REDUCTIONS):
        drops_axes = "axes" in reduction.attrs and not reduction.attrs["keepdims"]
        return [reduction] if drops_axes and ranks_known(reduction) else None
    node = value.made_by(*op_kinds.ELEMENTWISE)
    if node is None or depth == 0:
        return None
    reductions: list[Node] = []
    for operand in node.operands:
        if _is_scalar(operand):
            continue
        found = _reductions_behind(operand, depth - 1)
        if found is None:
            return None
        reductions += found
    return reductions


def _always_ends_in_shape(value: Value, shape: Shape, depth: int = _DEEPEST + 1) -> bool:
    """Tell whether every use of `value` leads through element-wise ops to a reshape to `shape`.

    Any other use would still need the reduction without its axes, which would then be computed twice.
    """
    if depth == 0:
        return False
    for consumer in value.consumers:
        if consumer.op in op_kinds.RESHAPES:
            if consumer.output.known_shape != shape:
                return False
        elif consumer.op not in op_kinds.ELEMENTWISE or not _always_ends_in_shape(
            consumer.output, shape, depth - 1
        ):
            return False
    return True


def _rebuild_with_keepdims(b: Builder, value: Value, reductions: list[Node]) -> Value:
    """Build `value` again, from versions of these reductions that keep their axes."""
    node = value.node
    if node is None:
        return value
    if node in reductions:
        return b.op(node.op, node[0], **node.attrs_with(keepdims=1))
    if _is_scalar(value):
        return value
    inputs = [_rebuild_with_keepdims(b, operand, reductions) for operand in node.operands]
    return b.op(node.op, *inputs, **node.attrs)


@raise_statistics.rule("Div")
def _softmax(b: Builder, node: Node) -> Rewritten:
    """Raise a softmax, which JAX writes with the maximum subtracted so that Exp cannot overflow.

    e / ReduceSum(e), where e = Exp(x - ReduceMax(x))  ->  Softmax(x)

    In float16, the sum is taken in float32, between two Casts.
    """
    exponential = node[0].made_by("Exp")
    total = _sum_of(node[0], node[1]) if exponential else None
    if exponential is None or total is None:
        return None
    return _raise_softmax(b, "Softmax", shifted=exponential[0], total=total)


def _sum_of(x: Value, total: Value) -> Node | None:
    """Return the ReduceSum if `total` is a sum of `x`, which may be taken in a wider float type."""
    narrowing = total.made_by("Cast")
    reduction = (narrowing[0] if narrowing else total).made_by("ReduceSum")
    if reduction is None or len(reduction.inputs) > 1:
        return None
    widening = reduction[0].made_by("Cast") if narrowing else None
    if widening and widening[0] is x and np.can_cast(x.dtype, reduction[0].dtype):
        return reduction
    return reduction if reduction[0] is x and not narrowing else None


@raise_statistics.rule("Sub")
def _log_softmax(b: Builder, node: Node) -> Rewritten:
    """Raise the logarithm of a softmax.

    s - Log(ReduceSum(Exp(s))), where s = x - ReduceMax(x)  ->  LogSoftmax(x)
    """
    logarithm = node[1].made_by("Log")
    exponential = next((each for each in node[0].consumers if each.op == "Exp" and each.is_known), None)
    total = _sum_of(exponential.output, logarithm[0]) if logarithm and exponential else None
    return _raise_softmax(b, "LogSoftmax", shifted=node[0], total=total) if total else None


def _raise_softmax(b: Builder, op: str, shifted: Value, total: Node) -> Rewritten:
    """Build `op` of x, if `shifted` is x - ReduceMax(x), and the sum `total` is along the same one axis.

    With a batch of 1, the first x may lack leading axes of size 1, since the difference broadcasts it.
    """
    found = match(shifted, ("Sub", "first", ("ReduceMax", "x")))
    if found is None or shifted.node is None or not _is_with_leading_ones(found["x"], found["first"]):
        return None
    x, maximum = found["x"], shifted.node[1].node
    assert maximum is not None
    axis = _common_axis([maximum, total])
    if axis is None or x.known_shape is None or not is_float(x.dtype):
        return NoMatch("the maximum and the sum are not along one axis")
    return b.op(op, x, axis=axis) if x.known_shape == shifted.known_shape else None


def _is_with_leading_ones(x: Value, original: Value) -> bool:
    """Tell whether `x` is `original`, perhaps with further axes of size 1 in front."""
    move = x.made_by("Expand", *op_kinds.RESHAPES)
    if move is None or move[0] is not original or not ranks_known(move):
        return x is original
    return x.shape == (1,) * (x.rank - original.rank) + original.shape


def _common_axis(reductions: list[Node]) -> int | None:
    """Return the single axis along which all these reduce, if their results broadcast back along it.

    They do if they keep the axis. Axis 0 may also be dropped, since broadcasting adds axes at the front.
    """
    axes: tuple[int, ...] = reductions[0].attrs.get("axes", ())
    if len(axes) != 1 or any(reduction.attrs.get("axes") != axes for reduction in reductions):
        return None
    if axes[0] == 0 or all(reduction.attrs["keepdims"] for reduction in reductions):
        return axes[0]
    return None


class _GroupStatistic(NamedTuple):
    """A mean or a variance per group of channels, and the same repeated for each channel."""

    per_group: Value  # [batch, groups]
    repeated: Value  # [batch, groups, channels per group]


@raise_statistics.rule("Mul")
def _group_statistics(b: Builder, node: Node) -> Value | None:
    """Rewrite Flax's GroupNorm so that it normalizes the groups, which the rule for normalizations can fuse.

    (x - repeat(mean)) * (scale / Sqrt(repeat(variance) + epsilon))
    ->  Reshape((groups - mean) / Sqrt(variance + epsilon)) * scale

    `groups` is the channels-last x, reshaped to [batch, ..., groups, channels per group]. Flax takes the
    statistics from that, but then repeats them for each channel, and applies them to x itself.
    """
    centred = ("Sub", "x", "mean")
    inverse_deviation = ("Reciprocal", ("Sqrt", ("Add", "variance", "epsilon")))
    found = match(node.output, ("Mul", centred, ("Mul", inverse_deviation, "scale")))
    if found is None:
        found = match(node.output, ("Mul", centred, inverse_deviation))
    if found is None or not ranks_known(node) or not _is_scalar(found["epsilon"]):
        return None
    x = found["x"]
    mean, variance = _as_group_statistic(found["mean"]), _as_group_statistic(found["variance"])
    if mean is None or variance is None or x.known_shape is None:
        return None
    axes = (*range(1, x.rank - 1), x.rank)  # of `groups`: the spatial axes, and the channels in a group
    groups = _groups_averaged_by(mean.per_group, x, axes)
    if groups is None:
        return None
    per_channel_shape = (x.shape[0], *[1] * (x.rank - 2), x.shape[-1])
    if any(found[name].known_shape != per_channel_shape for name in ("mean", "variance")):
        return None
    if any(statistic.repeated.shape != (x.shape[0], *groups.shape[-2:]) for statistic in (mean, variance)):
        return None
    deviation = b.op("Sqrt", b.unsqueeze(variance.per_group, axes) + found["epsilon"])
    normalized = (groups - b.unsqueeze(mean.per_group, axes)) / deviation
    result = b.reshape(normalized, [b.dim(x, -1)], offset=x.rank - 1, count=2)
    return result * found["scale"] if "scale" in found else result


def _as_group_statistic(value: Value) -> _GroupStatistic | None:
    """Read `value` as a reshape of a [batch, groups] tensor that is repeated for each channel of a group."""
    while reshape := value.made_by(*op_kinds.RESHAPES):
        value = reshape[0]
    expand = value.made_by("Expand")
    unsqueeze = expand[0].made_by("Unsqueeze") if expand else None
    if unsqueeze is None or not ranks_known(unsqueeze) or unsqueeze.attrs.get("axes") != (2,):
        return None
    per_group = unsqueeze[0]
    if per_group.rank != 2 or value.known_shape is None or value.shape[:2] != per_group.shape:
        return None
    return _GroupStatistic(per_group, value)


def _groups_averaged_by(mean: Value, x: Value, axes: tuple[int, ...]) -> Value | None:
    """Return the tensor of which `mean` is the mean over `axes`, if that is x with its channels split."""
    reduction = mean.made_by("ReduceMean")
    if reduction is None or not ranks_known(reduction) or reduction.attrs.get("axes") != axes:
        return None
    groups = reduction[0]
    reshape = groups.made_by("Reshape")
    if reshape is None or reshape[0] is not x or groups.shape[:-2] != x.shape[:-1]:
        return None
    return groups
