"""Rules that turn upsampling by repetition into one Resize.

An **upsampling** here repeats each element a whole number of times along some axes, so that [a, b] becomes
[a, a, b, b]. Frameworks write it with Tile, Expand or Concat, one axis at a time. ONNX has it as a Resize
to the nearest element, which does all axes in one node and can run in any layout.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, Shape
from flow2onnx.ir.dtypes import Array
from flow2onnx.optimizer.reshapes import change_unit_axes, without_unit_axes
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import is_stored, ranks_known, sole

fuse_upsampling = Rules()

# With these attributes, element i of a Resize's result is element floor(i / scale) of its input.
_REPEATING = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


class _ScaledAxis(NamedTuple):
    """One axis of an upsampling: its size in the input, and how often each element is repeated."""

    size: Dim
    scale: float


def is_upsampling(resize: Node) -> bool:
    """Tell whether a Resize only repeats elements, by constant whole scales."""
    scales = resize.optional(2)
    if resize.attrs != _REPEATING or len(resize.inputs) != 3 or scales is None or not scales.is_const:
        return False
    return not (scales.array() % 1).any()


def upsample(b: Builder, x: Value, scales: Array) -> Value:
    """Build the Resize that repeats the elements along each axis as often as `scales` says."""
    return b.op("Resize", x, None, scales, **_REPEATING)


def _with_unit_axes_of(shape: Shape, axes: Iterable[_ScaledAxis]) -> tuple[Shape, Array]:
    """Return the sizes and the scales of `axes`, with an axis of size 1 inserted wherever `shape` has one."""
    remaining = iter(axes)
    all_axes = [_ScaledAxis(1, 1) if dim == 1 else next(remaining) for dim in shape]
    return tuple(axis.size for axis in all_axes), np.array([axis.scale for axis in all_axes])


@fuse_upsampling.rule("Reshape")
def repeated_elements(b: Builder, node: Node) -> Value | None:
    """Replace a Tile or Expand whose copies are then merged into the axis before them with a Resize.

    Reshape(Tile([h, 1], [1, k]), [h * k])  ->  Resize([h], nearest, scale k)

    Tiling axis i + 1 puts k copies of each entry of axis i in a row. So after the Reshape, it is axis i that
    has the scale k.
    """
    tile = sole(node[0], "Tile", "Expand")
    if tile is None or not ranks_known(tile, node) or tile[0].rank != tile.output.rank:
        return None
    x = tile[0]
    repeats = _constant_repeats(tile)
    if repeats is None or node.output.rank < 3 or repeats[0] != 1 or not b.supports("Resize", x.dtype):
        return None
    if _is_only_multiplied(node.output):
        return None
    scales = [*repeats[1:], 1]
    if any(scale > 1 and dim == 1 for dim, scale in zip(x.shape, scales)):
        return None
    axes = [_ScaledAxis(dim, scale) for dim, scale in zip(x.shape, scales) if dim != 1]
    upsampled_shape = tuple(dim * scale for dim, scale in zip(x.shape, scales) if dim != 1)
    if upsampled_shape != without_unit_axes(node.output.shape):
        return None
    shape, all_scales = _with_unit_axes_of(_image_shape_before(x) or node.output.shape, axes)
    upsampled = upsample(b, change_unit_axes(b, x, shape), all_scales)
    return change_unit_axes(b, upsampled, node.output.shape)


def _is_only_multiplied(value: Value) -> bool:
    """Tell whether `value` goes only into products of computed tensors, as the shared heads of attention do.

    A Resize would gain nothing there, since its use is to run in the layout of a convolution.
    """
    return all(
        _is_only_multiplied(node.output)
        if node.op == "Transpose"
        else node.op == "MatMul" and not any(map(is_stored, node.operands))
        for node in value.consumers
        if node.op != "Shape"
    )


def _constant_repeats(tile: Node) -> list[int] | None:
    """Return how often a Tile or Expand repeats each axis, if all of those are positive constants."""
    x = tile[0]
    if tile.op == "Tile":
        repeats = elements(tile[1]) or []
    else:
        repeats = [1 if old == new else new for old, new in zip(x.shape, tile.output.shape)]
    counts = [count for count in repeats if isinstance(count, int) and count > 0]
    if len(counts) != x.rank:
        return None
    if tile.op == "Expand" and any(count > 1 and dim != 1 for count, dim in zip(counts, x.shape)):
        return None  # a dynamic dim, which may have the full size already
    return counts


def _image_shape_before(x: Value) -> Shape | None:
    """Return the shape of the image that `x` is, with axes of size 1 added for the Tile, if it is one.

    The Resize is best built in that shape, where the reshape before it cancels.
    """
    reshape = x.made_by(*op_kinds.RESHAPES)
    shape = reshape[0].known_shape if reshape else None
    if shape is None or len(shape) < 3 or without_unit_axes(shape) != without_unit_axes(x.shape):
        return None
    return shape


@fuse_upsampling.rule("Concat")
def repeated_slices(b: Builder, node: Node) -> Value | None:
    """Replace a Split into single slices, each of which a Concat then takes several times, with a Resize.

    Concat(a, a, b, b) where a, b = Split(x)  ->  Resize(x, nearest, scale 2)

    Keras 2 writes upsampling in this way.
    """
    split = node[0].made_by("Split")
    axis = node.attrs["axis"]
    if split is None or not ranks_known(split) or split.attrs["axis"] != axis or split[0].rank < 3:
        return None
    x = split[0]
    count = len(node.inputs) // len(split.outputs)
    if count < 2 or node.inputs != [part for part in split.outputs for _ in range(count)]:
        return None
    if any(part.shape[axis] != 1 for part in split.outputs) or not b.supports("Resize", x.dtype):
        return None
    scales = [1] * x.rank
    scales[axis] = count
    return upsample(b, x, np.array(scales))


@fuse_upsampling.rule("Resize")
def upsampling_twice(b: Builder, node: Node) -> Value | None:
    """Merge two upsamplings in a row, such as one of the height and one of the width.

    Resize(Resize(x, s), t)  ->  Resize(x, s * t)

    A reshape may stand between the two if it only adds or drops axes of size 1.
    """
    reshape = sole(node[0], *op_kinds.RESHAPES)
    inner = sole(reshape[0] if reshape else node[0], "Resize")
    if inner is None or not is_upsampling(inner) or not is_upsampling(node):
        return None
    x, inner_scales, outer_scales = inner[0], inner[2].array(), node[2].array()
    if reshape is None:
        return upsample(b, x, inner_scales * outer_scales)
    if not ranks_known(reshape) or without_unit_axes(inner.output.shape) != without_unit_axes(node[0].shape):
        return None
    axes = [
        _ScaledAxis(size, scale)
        for size, scale, upsampled_size in zip(x.shape, inner_scales, inner.output.shape)
        if upsampled_size != 1
    ]
    shape, scales = _with_unit_axes_of(node[0].shape, axes)
    return upsample(b, change_unit_axes(b, x, shape), scales * outer_scales)
