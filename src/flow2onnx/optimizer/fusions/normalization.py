"""A normalization, however it is multiplied out, becomes one node."""

import math
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import product
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, Array
from flow2onnx.optimizer.fusions.polynomial import expand, is_formula, producers
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import inverse, ranks_known, scalar, sole

fuse_normalizations = Rules()

_STEPS = ("Add", "Sub", "Mul", "Div")


class _Statistics(NamedTuple):
    x: Value
    mean: Value | None  # None for a root mean square
    axes: tuple[int, ...]
    epsilon: float


def _mean_of(value: Value) -> Node | None:
    guard = value.made_by("Where")
    node = (guard[2] if guard else value).made_by("ReduceMean")
    if not (node and node.attrs["keepdims"] and "axes" in node.attrs and ranks_known(node)):
        return None
    return node if guard is None or _is_for_no_elements(guard, node) else None


def _is_for_no_elements(guard: Node, mean: Node) -> bool:
    """Whether `guard` changes only the mean of nothing, where the normalized tensor is empty anyway."""
    test = guard[0].made_by("Equal")
    if test is None or scalar(test[1]) != 0 or test[0].content is None or test[0].known_shape != ():
        return False
    return bool(test[0].content.item() == product(mean[0].shape[axis] for axis in mean.attrs["axes"]))


def _squared(value: Value) -> Value | None:
    square = value.made_by("Mul", "Pow")
    return square[0] if square and is_formula(expand(value, square[0]), {(2,): 1}) else None


def _mean_square(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The tensor whose squares `value` is the mean of, and the axes."""
    mean = _mean_of(value)
    base = mean and _squared(mean[0])
    return (base, mean.attrs["axes"]) if mean and base else None


def _is_mean(value: Value | None, of: Value, axes: tuple[int, ...]) -> bool:
    mean = value and _mean_of(value)
    return mean is not None and mean[0] is of and mean.attrs["axes"] == axes


def _moments(spread: Value) -> tuple[Value, Value | None, tuple[int, ...]] | None:
    """The tensor, its mean and the axes, if `spread` is E[d²] or E[d²] - E[d]², where d is x or x - E[x]."""
    guard = spread.made_by("Max", "Relu")
    if guard and (guard.op == "Relu" or (len(guard.inputs) == 2 and scalar(guard[1]) == 0)):
        spread = guard[0]  # only rounding makes a variance negative
    difference = spread.made_by("Sub")
    if (found := _mean_square(difference[0] if difference else spread)) is None:
        return None
    base, axes = found
    mean = difference and _squared(difference[1])
    if difference and not _is_mean(mean, base, axes):
        return None
    centred = base.made_by("Sub")
    if centred and _is_mean(centred[1], centred[0], axes):
        return centred[0], centred[1], axes
    return base, mean, axes


def _statistics(root: Node) -> _Statistics | None:
    """What `root` is the standard deviation of."""
    total = root[0].made_by("Add")
    for spread, epsilon in (total.operands, total.operands[::-1]) if total else ():
        if (number := scalar(epsilon)) is not None and (moments := _moments(spread)):
            return _Statistics(*moments, number)
    return None


@fuse_normalizations.rule("Pow")
def deviation_as_a_power(b: Builder, node: Node) -> Value | None:
    """Pow(variance + epsilon, 0.5)  ->  Sqrt(variance + epsilon), which the next rule looks for"""
    exponent = scalar(node[1])
    if exponent not in (0.5, -0.5) or node[0].known_shape != node.output.known_shape or not _statistics(node):
        return None
    return b.op("Sqrt", node[0]) if exponent == 0.5 else b.op("Reciprocal", b.op("Sqrt", node[0]))


@fuse_normalizations.rule(*_STEPS)
def normalization(b: Builder, node: Node) -> Rewritten:
    """(x - mean) / Sqrt(variance + epsilon) * gamma + beta  ->  Layer-, RMS-, Instance- or GroupNorm"""
    if (match := _match(node)) is None:
        return None
    found, gamma, beta = match
    last = node.output.consumers[0]
    if len(node.output.consumers) == 1 and last.op in _STEPS and last.is_known:
        if (later := _match(last)) and later[0].x is found.x and _are_weights(*later):
            return None  # that step belongs to it too
    op = "LayerNormalization" if found.mean else "RMSNormalization"
    fused = _over_last_axes(b, op, found, gamma, beta)
    if fused := fused or (found.mean and _per_channel(b, found, gamma, beta)):
        return fused
    if not b.supports(op):
        return NoMatch(f"opset {b.opset} or the target has no {op}")
    return NoMatch(f"{op} needs the last axes, of fixed sizes, and weights that vary only along those")


def _match(node: Node) -> tuple[_Statistics, Array, Array | None] | None:
    """The statistics, gamma and beta of the normalization that ends in `node`."""
    if node.output.dtype not in (FLOAT32, FLOAT16):
        return None
    for root in producers(node, 6, "Sqrt"):
        found = _statistics(root)
        if found is None or found.x.shape != node.output.known_shape:
            continue
        terms = expand(node.output, found.x, root.output, *[found.mean] if found.mean else []) or {}
        if terms.keys() == {(1, -1)}:
            return found, terms[1, -1], None
        beta = terms.pop((0, 0, 0), None)
        if terms.keys() == {(1, -1, 0), (0, -1, 1)} and (terms[1, -1, 0] == -terms[0, -1, 1]).all():
            return found, terms[1, -1, 0], beta
    return None


def _are_weights(found: _Statistics, gamma: Array, beta: Array | None) -> bool:
    """Whether a normalization op has weights of this shape."""
    rank = found.x.rank
    varying = _varying(rank, gamma, beta)
    kept = [axis for axis in range(rank) if axis not in found.axes]
    is_per_channel = found.mean is not None and rank > 3 and len(kept) == 2
    return varying <= set(found.axes) or (is_per_channel and varying <= {kept[1], kept[1] + 1})


def _varying(rank: int, *weights: Array | None) -> set[int]:
    shapes = [array.shape for array in weights if array is not None]
    return {axis for shape in shapes for axis, dim in enumerate(shape, rank - len(shape)) if dim != 1}


def _over_last_axes(b: Builder, op: str, found: _Statistics, *weights: Array | None) -> Value | None:
    x = found.x
    reduced = [axis for axis in found.axes if x.shape[axis] != 1]
    if not reduced or not b.supports(op):
        return None
    first = reduced[0]
    tail = tuple(dim for dim in x.shape[first:] if isinstance(dim, int))
    if reduced != [axis for axis in range(first, x.rank) if x.shape[axis] != 1] or len(tail) < x.rank - first:
        return None
    if any(axis < first for axis in _varying(x.rank, *weights)):
        return None
    full = [np.broadcast_to(w, (1,) * first + tail).reshape(tail) for w in weights if w is not None]
    return b.op(op, x, *(array.astype(x.dtype) for array in full), axis=first, epsilon=found.epsilon)


def _per_channel(b: Builder, found: _Statistics, gamma: Array, beta: Array | None) -> Value | None:
    """Instance normalization. Group normalization is that, on a tensor whose channels are split in two."""
    x = found.x
    kept = [axis for axis in range(x.rank) if axis not in found.axes]
    if len(kept) != 2 or kept[0] != 0 or x.rank < 3 or not isinstance(groups := x.shape[kept[1]], int):
        return None
    if kept[1] == 1 and x.rank == 3 and x.shape[2] != 1 and b.opset < 17 and _varying(3, gamma) == {2}:
        return None  # a layer normalization, which runtimes recognise as it is written
    varying = _varying(x.rank, gamma, beta)
    is_grouped = kept[1] + 1 in varying or (2 < kept[1] + 1 == x.rank - 1 and isinstance(x.shape[-1], int))
    channels = [kept[1], kept[1] + 1] if is_grouped else [kept[1]]
    perm = [0, *channels, *(axis for axis in range(1, x.rank) if axis not in channels)]
    y = b.transpose(x, perm)
    sizes = [dim if axis in channels and isinstance(dim, int) else 1 for axis, dim in enumerate(x.shape)]
    beta = np.zeros(()) if beta is None else beta
    is_instance = not is_grouped and varying <= {kept[1]}
    if not is_instance and not (varying <= set(channels) and b.opset >= 21 and x.rank > 3):
        y = b.op("InstanceNormalization", y, np.ones(groups), np.zeros(groups), epsilon=found.epsilon)
        return b.transpose(y, inverse(perm)) * gamma + beta
    weights = [np.broadcast_to(array, sizes).reshape(-1) for array in (gamma, beta)]
    if is_instance:
        y = b.op("InstanceNormalization", y, *weights, epsilon=found.epsilon)
    else:
        y = b.reshape(y, [math.prod(sizes)], offset=1, count=2)
        y = b.op("GroupNormalization", y, *weights, num_groups=groups, epsilon=found.epsilon)
        y = b.reshape(y, [sizes[axis] for axis in channels], offset=1, count=1)
    return b.transpose(y, inverse(perm))


@fuse_normalizations.rule("Reshape")
def normalization_between_reshapes(b: Builder, node: Node) -> Value | None:
    """Reshape(LayerNormalization(Reshape(x, [1, rows, size, 1])))  ->  LayerNormalization(x), from Keras 2"""
    norm = sole(node[0], "LayerNormalization")
    inner = norm and norm[0].made_by("Reshape")
    if not norm or not inner or not ranks_known(inner) or inner[0].shape != node.output.known_shape:
        return None
    x, size = inner[0], product(norm[0].shape[norm.attrs["axis"] :])
    first = next((axis for axis in reversed(range(x.rank)) if product(x.shape[axis:]) == size), None)
    if first is None or len(norm.outputs) > 1 or any(product(v.shape) != size for v in norm.operands[1:]):
        return None
    weights = [b.reshape(value, b.dims(x, range(first, x.rank))) for value in norm.operands[1:]]
    return b.op("LayerNormalization", x, *weights, **norm.attrs_with(axis=first))
