"""Pixel shuffles and upsampling that are written with reshapes become the ops that they are."""

import math
from itertools import groupby, permutations

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import product
from flow2onnx.optimizer.movement import Axes, movements_into
from flow2onnx.optimizer.reshapes import change_unit_axes, reshape_simply, without_units
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import Perm, inverse, ranks_known, sole

fuse_rearrangements = Rules()

# In any other layout the op would need a transpose on either side, where the reshapes need one in all.
_IMAGE_LAYOUTS = ((0, 1, 2, 3), (0, 3, 1, 2))


def _shuffle(deep: Axes, wide: Axes) -> tuple[Perm, Perm, int, str] | None:
    """If `wide` is a DepthToSpace of `deep`: the axes of each in NCHW order, the block size and the mode."""
    for layout in _IMAGE_LAYOUTS:
        batch, channels, height, width = layout
        depth = deep[channels]
        for mode, block, rest in (("DCR", depth[:2], depth[2:]), ("CRD", depth[-2:], depth[:-2])):
            if len(block) == 2 and isinstance(size := block[0].size, int) and size == block[1].size:
                expected = [deep[batch], rest, [*deep[height], block[0]], [*deep[width], block[1]]]
                for wide_layout in _IMAGE_LAYOUTS:
                    if [wide[axis] for axis in wide_layout] == expected:
                        return layout, wide_layout, size, mode
    return None


@fuse_rearrangements.rule("Reshape")
def pixel_shuffle(b: Builder, node: Node) -> Value | None:
    """Reshape(Transpose(Reshape(image)))  ->  DepthToSpace(image), or SpaceToDepth(image)"""
    if len(node.output.known_shape or ()) != 4 or not b.supports("DepthToSpace", node.output.dtype):
        return None
    for movement in movements_into(node):
        x = movement.source
        if x.rank != 4:
            continue
        if found := _shuffle(movement.before, movement.after):
            source, result, size, mode = found
            y = b.op("DepthToSpace", b.transpose(x, source), blocksize=size, mode=mode)
            return b.transpose(y, inverse(result))
        if (found := _shuffle(movement.after, movement.before)) and found[3] == "DCR":
            result, source, size, _ = found
            return b.transpose(b.op("SpaceToDepth", b.transpose(x, source), blocksize=size), inverse(result))
    return None


@fuse_rearrangements.rule("DepthToSpace")
def shuffle_into_mode(b: Builder, node: Node) -> Value | None:
    """DepthToSpace(x with the block at the other end of its channels)  ->  DepthToSpace(x, other mode)"""
    area, is_dcr = node.attrs["blocksize"] ** 2, node.attrs.get("mode", "DCR") == "DCR"
    last = sole(node[0], "Transpose", *op_kinds.RESHAPES)
    for movement in movements_into(last) if last else ():
        before, (batch, channels, height, width) = movement.before, movement.after
        for cut in range(1, len(channels)):
            block = channels[:cut] if is_dcr else channels[cut:]
            wanted = [batch, channels[cut:] + channels[:cut], height, width]
            if len(before) == 4 and product(factor.size for factor in block) == area:
                for perm in permutations(range(4)):
                    if [before[axis] for axis in perm] == wanted:
                        x = b.transpose(movement.source, perm)
                        return b.op("DepthToSpace", x, **node.attrs_with(mode="CRD" if is_dcr else "DCR"))
    return None


@fuse_rearrangements.rule("Transpose", *op_kinds.RESHAPES)
def shorter_movement(b: Builder, node: Node) -> Value | None:
    """A run of reshapes and transposes  ->  one Reshape, or one Transpose"""
    for movement in movements_into(node):
        x, before, after = movement.source, movement.before, movement.after
        if node.op != "Transpose" and not node[0].made_by(*op_kinds.RESHAPES) and node[0].node[0] is x:  # type: ignore[index]
            continue
        if [f for axis in before for f in axis] == [f for axis in after for f in axis]:
            if result := reshape_simply(b, x, node.output.shape):
                return result
        elif len(before) == len(after) and all(before) and all(axis in before for axis in after):
            return b.transpose(x, [before.index(axis) for axis in after])
    return None


@fuse_rearrangements.rule("Concat")
def detection_heads(b: Builder, node: Node) -> Value | None:
    """Concat(Reshape(head, [n, h * w * anchors, k]), ...)  ->  Reshape(Concat([n, h * w, anchors * k], ...))

    Joined like this, all the heads share one transpose.
    """
    if node.attrs["axis"] != 1 or not ranks_known(node):
        return None
    tail = [dim for dim in node.output.shape[2:] if isinstance(dim, int)]
    row = math.prod(tail) if len(tail) == node.output.rank - 2 else 0

    def channels_of(value: Value) -> int | None:
        reshape = sole(value, "Reshape")
        if reshape is None or not ranks_known(reshape) or not _is_transposed(reshape[0]):
            return None
        shape = reshape[0].shape
        if len(shape) < 3 or shape[0] != value.shape[0] or not isinstance(shape[-1], int):
            return None
        return shape[-1] if 0 < row < shape[-1] and shape[-1] % row == 0 else None

    runs = [(channels, list(run)) for channels, run in groupby(node.operands, channels_of)]
    if not any(channels and len(run) > 1 for channels, run in runs):
        return None
    parts = []
    for channels, run in runs:
        if channels and len(run) > 1:
            heads = [b.reshape(v.node[0], [-1], offset=1, count=v.node[0].rank - 2) for v in run if v.node]
            run = [b.reshape(b.concat(heads, 1), [0, -1, *tail], zero_copies=True)]
        parts += run
    return b.concat(parts, 1)


def _is_transposed(value: Value) -> bool:
    while step := value.made_by(*op_kinds.UNARY):
        value = step[0]
    return value.made_by("Transpose") is not None


@fuse_rearrangements.rule("Reshape")
def repeated_elements(b: Builder, node: Node) -> Value | None:
    """Reshape(Tile([h, 1], [1, k]), [h * k])  ->  Resize([h], nearest, scale k)"""
    tile = sole(node[0], "Tile", "Expand")
    if tile is None or not ranks_known(tile, node) or tile[0].rank != tile.output.rank:
        return None
    x = tile[0]
    expanded = [1 if old == new else new for old, new in zip(x.shape, node[0].shape)]
    repeats = elements(tile[1]) if tile.op == "Tile" else expanded
    counts = [count for count in repeats or () if isinstance(count, int) and count > 0]
    if len(counts) != x.rank or counts[0] != 1 or not b.supports("Resize", x.dtype):
        return None
    if tile.op == "Expand" and any(count > 1 and dim != 1 for count, dim in zip(counts, x.shape)):
        return None
    scales = [*counts[1:], 1]
    if any(scale > 1 and dim == 1 for scale, dim in zip(scales, x.shape)) or node.output.rank < 3:
        return None
    pairs = [(dim, scale) for dim, scale in zip(x.shape, scales) if dim != 1]
    if tuple(dim * scale for dim, scale in pairs) != without_units(node.output.shape):
        return None
    widened = x.made_by(*op_kinds.RESHAPES)
    before = (widened and widened[0].known_shape) or ()
    is_image = len(before) >= 3 and without_units(before) == without_units(x.shape)
    rest = iter(pairs)
    axes = [(1, 1) if dim == 1 else next(rest) for dim in (before if is_image else node.output.shape)]
    y = change_unit_axes(b, x, tuple(dim for dim, _ in axes))
    return change_unit_axes(b, _upsample(b, y, np.array([scale for _, scale in axes])), node.output.shape)


@fuse_rearrangements.rule("Concat")
def repeated_slices(b: Builder, node: Node) -> Value | None:
    """Concat(a, a, b, b) where a, b = Split(x)  ->  Resize(x, nearest, scale 2), from Keras 2's upsampling"""
    split, axis = node[0].made_by("Split"), node.attrs["axis"]
    if split is None or not ranks_known(split) or split.attrs["axis"] != axis or split[0].rank < 3:
        return None
    count = len(node.inputs) // len(split.outputs)
    if count < 2 or node.inputs != [part for part in split.outputs for _ in range(count)]:
        return None
    if any(part.shape[axis] != 1 for part in split.outputs) or not b.supports("Resize", split[0].dtype):
        return None
    return _upsample(b, split[0], np.array([count if a == axis else 1 for a in range(split[0].rank)]))


@fuse_rearrangements.rule("Resize")
def upsampling_twice(b: Builder, node: Node) -> Value | None:
    """Resize(Resize(x, s), t)  ->  Resize(x, s * t), also if axes of size 1 come or go between the two"""
    between = sole(node[0], *op_kinds.RESHAPES)
    inner = sole(between[0] if between else node[0], "Resize")
    if inner is None or not is_upsampling(inner) or not is_upsampling(node):
        return None
    if between is None:
        return _upsample(b, inner[0], inner[2].array() * node[2].array())
    if not ranks_known(between) or without_units(inner.output.shape) != without_units(node[0].shape):
        return None
    axes = zip(inner[0].shape, inner.output.shape, inner[2].array())
    rest = iter([(dim, scale) for dim, result, scale in axes if result != 1])
    shape, scales = zip(*((1, 1) if dim == 1 else next(rest) for dim in node[0].shape))
    return _upsample(b, change_unit_axes(b, inner[0], shape), np.array(scales) * node[2].array())


_REPEATING = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _upsample(b: Builder, x: Value, scales: np.ndarray) -> Value:
    return b.op("Resize", x, None, scales, **_REPEATING)


def is_upsampling(node: Node) -> bool:
    scales = node.optional(2)
    is_plain = node.attrs == _REPEATING and len(node.inputs) == 3 and scales is not None and scales.is_const
    return is_plain and not (node[2].array() % 1).any()
