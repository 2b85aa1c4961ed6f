"""Rules for the ops that cut or repeat a tensor, of which the engine gets only the plainest forms right."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import FAR, slice_axes
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import BOOL, FLOAT32
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known
from flow2onnx.targets.opencv.classic.reshapes import reshaped, with_rank

move_forms = Rules()


@move_forms.rule("Slice")
def _one_axis_at_a_time(b: Builder, node: Node) -> Value | None:
    """Cut each axis by a Slice of its own, whose bounds fit int32 and lie within an axis of known size."""
    if not ranks_known(node) or not all(value.is_const for value in node.operands[1:]):
        return None
    x, axes = node[0], slice_axes(node) or []
    steps = node[4].ints() if node.optional(4) else [1] * len(axes)
    if x.content is not None or min(steps, default=0) < 1:
        return None
    for axis, start, end, step in zip(axes, node[1].ints(), node[2].ints(), steps):
        size = x.shape[axis]
        if isinstance(size, int):
            start, end, _ = slice(start, end).indices(size)
        # The importer reads the end as an int32.
        x = b.slice(x, [start], [min(end, FAR)], [axis], [step] if step > 1 else None)
    return x


@move_forms.rule("Split")
def _split_by_slices(b: Builder, node: Node) -> list[Value] | None:
    """Replace a Split with a Slice for each part, since the importer mistakes some of its forms."""
    if "split" not in node.attrs or not ranks_known(node) or node[0].content is not None:
        return None
    ends = np.cumsum(node.attrs["split"]).tolist()
    return [b.slice(node[0], [start], [end], [node.attrs["axis"]]) for start, end in zip([0, *ends], ends)]


@move_forms.rule("Tile")
def _tile_by_gather(b: Builder, node: Node) -> Value | None:
    """Repeat each axis of known size by a Gather. The engine's own Tile repeats elements and not blocks."""
    if not ranks_known(node) or not node[1].is_const:
        return None
    x = node[0]
    for axis, (size, count) in enumerate(zip(x.shape, node[1].ints())):
        if count > 1:
            x = (
                b.gather(x, np.tile(np.arange(size), count), axis)
                if isinstance(size, int)
                else b.concat([x] * count, axis)
            )
    return x if 0 not in node[1].ints() else None


@move_forms.rule("Expand", "ConstantOfShape")
def _expand_by_product(b: Builder, node: Node) -> Value | None:
    """Broadcast by multiplying with ones, since the engine's Expand makes all sizes static.

    Expand(x, [batch, 3]) with x of shape [1, 3]  ->  x * ones of shape [batch, 1]

    The ones for a dynamic size are computed from a model input that has that size.
    """
    shape = node.output.known_shape
    if shape is None or node.output.dtype.kind not in "biuf" or elements(node.operands[-1]) is None:
        return None
    x = node[0] if node.op == "Expand" else b.const(node.attrs["value"].reshape(()))
    if x.known_shape is None or (x.content is not None and not x.is_const):
        return None
    if x.is_const and node.output.static_shape is not None:
        return b.const(np.broadcast_to(x.array(), node.output.static_shape).copy())
    rank = max(len(shape), 2)
    old_sizes, new_sizes = ((1,) * (rank - len(each)) + each for each in (x.shape, shape))
    grown = [axis for axis in range(rank) if old_sizes[axis] != new_sizes[axis]]
    sources = {
        axis: _input_axis_of(b, new_sizes[axis]) for axis in grown if not isinstance(new_sizes[axis], int)
    }
    if None in sources.values():
        return None
    result = b.cast(with_rank(b, x, rank), x.dtype if x.dtype.kind == "f" else FLOAT32)
    for axis in reversed(grown):
        size, source = new_sizes[axis], sources.get(axis)
        ones = _ones_along(b, *source) if source else b.const(np.ones([size, 1], FLOAT32))
        shape_of_ones = [size if each == axis else 1 for each in range(rank)]
        result = result * b.cast(reshaped(b, ones, shape_of_ones), result.dtype)
    return reshaped(b, result > 0 if x.dtype == BOOL else b.cast(result, x.dtype), shape)


def _input_axis_of(b: Builder, size: Dim) -> tuple[Value, int] | None:
    """Return an input of the model and the axis along which it has this dynamic size, if there is one."""
    for x in b.model.graph.inputs:
        if size in (x.known_shape or ()):
            return x, x.shape.index(size)
    return None


def _ones_along(b: Builder, x: Value, axis: int) -> Value:
    """Return float32 ones of shape [n, 1], where n is the size of `x` along `axis`, without a Shape op."""
    others = [each for each in range(x.rank) if each != axis]
    line = b.cast(b.slice(x, [0] * len(others), [1] * len(others), others) if others else x, FLOAT32)
    line = reshaped(b, line, [x.shape[axis], 1])
    return b.cast(line < line, FLOAT32) + 1  # nothing is less than itself, not even NaN
