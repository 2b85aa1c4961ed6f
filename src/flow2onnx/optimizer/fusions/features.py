"""Following each feature of a tensor back through ops that only pick, join and negate features.

The **features** are the elements along the last axes of a tensor, after some **leading** axes that these ops
leave alone. Models swap and interleave them with any mix of Slice, Split, Gather, Concat and reshapes. To see
what such ops do, we apply them to small arrays of indices.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.numpy_kernels import MOVES
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import Array
from flow2onnx.rewrite.patterns import constant_parameters, ranks_known

PICKING_OPS = ("Concat", "Expand", "Gather", "Slice", "Split", "Tile", *op_kinds.RESHAPES)
_MOST_FEATURES = 4096
_DEEPEST = 8  # how many ops a feature is followed back


class Picked(NamedTuple):
    """A tensor whose features are `signs * source[..., indices]`. The source has one axis of features."""

    source: Value
    indices: Array
    signs: Array


def feature_shape(value: Value, leading: int) -> tuple[int, ...] | None:
    """Return the shape after the leading axes, if there is one and it is static and small."""
    shape = (value.known_shape or ())[leading:]
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if sizes and sizes == shape and 0 < np.prod(sizes) <= _MOST_FEATURES else None


def moved_features(value: Value, leading: int, of_input: Callable[[Value], Array | None]) -> Array | None:
    """Apply the op that gives `value` to arrays that stand for the features of its inputs.

    `of_input` gives those arrays, in the shape of the features. The result is None if it gives None for an
    input, or if the op does anything but pick features.
    """
    node, shape = value.made_by(*PICKING_OPS), feature_shape(value, leading)
    if node is None or shape is None or not ranks_known(node) or not _picks_only_features(node, leading):
        return None
    arrays = []
    for x in node.operands if node.op == "Concat" else [node[0]]:
        fits = x.shape[:leading] == value.shape[:leading] and feature_shape(x, leading)
        array = of_input(x) if fits else None
        if array is None:
            return None
        arrays.append(array)
    if node.op in op_kinds.RESHAPES:
        return arrays[0].reshape(shape)
    if node.op == "Expand":
        return np.broadcast_to(arrays[0], shape)
    parameters = [None if x is None else x.array() for x in node.inputs[len(arrays) :]]
    result = MOVES[node.op](*(array[(None,) * leading] for array in arrays), *parameters, **node.attrs)
    return np.reshape(result[node.outputs.index(value)] if node.op == "Split" else result, shape)


def _picks_only_features(node: Node, leading: int) -> bool:
    """Tell whether `node` picks features by constant positions, and moves nothing along the leading axes.

    The caller must still check that the leading axes keep their sizes.
    """
    if node.op in op_kinds.RESHAPES:
        return True
    if node.op == "Expand":
        return node[0].rank == node.output.rank
    if node.op != "Concat" and not constant_parameters(node):
        return False
    if node.op == "Gather":
        size = node[0].shape[node.attrs["axis"]]
        if not isinstance(size, int) or not all(-size <= index < size for index in node[1].ints()):
            return False
    if node.op == "Split" and node.attrs.keys() != {"axis", "split"}:
        return False
    if node.op == "Slice":
        return min(slice_axes(node) or [0]) >= leading
    return node.op == "Tile" or bool(node.attrs["axis"] >= leading)


def picked_features(value: Value, leading: int) -> Picked:
    """Trace a tensor with one static axis of features back to the earliest one that has all its features.

    For `Concat(-x[..., 2:], x[..., :2])` that is x, with the indices [2, 3, 0, 1] and the signs
    [-1, -1, 1, 1].
    """
    traced = _traced(value, leading, _DEEPEST)
    if traced is None:  # it has too many features to follow
        return Picked(value, np.empty(0, int), np.empty(0, int))
    source, codes = traced
    return Picked(source, np.abs(codes) - 1, np.sign(codes))


def _traced(value: Value, leading: int, depth: int) -> tuple[Value, Array] | None:
    """Return the source of `value`, and for each feature its index there plus 1, with its sign."""
    sources: set[Value] = set()

    def of_input(x: Value) -> Array | None:
        traced = _traced(x, leading, depth - 1) if depth else None
        if traced is None:
            return None
        sources.add(traced[0])
        return traced[1]

    shape = feature_shape(value, leading)
    if shape is None:
        return None
    if negation := value.made_by("Neg"):
        codes = of_input(negation[0])
        codes = None if codes is None else -codes
    else:
        codes = moved_features(value, leading, of_input)
    if codes is not None and len(sources) == 1:
        return sources.pop(), codes
    return (value, np.arange(1, shape[0] + 1)) if len(shape) == 1 else None
