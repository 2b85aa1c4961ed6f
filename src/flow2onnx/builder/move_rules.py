"""Shape rules of the ops that only move elements: reshapes, joins, slices, gathers and pads."""

from flow2onnx.builder.numpy_kernels import slice_index
from flow2onnx.builder.reshape_rule import infer_reshape
from flow2onnx.builder.shape_rules import FAR, PartialShape, broadcast_shapes, shape_rule, sizes, slice_axes
from flow2onnx.builder.shape_values import elements
from flow2onnx.errors import ShapeError
from flow2onnx.ir import Node, dims
from flow2onnx.ir.dims import Dim


@shape_rule("Transpose")
def _transpose(node: Node, index: int) -> PartialShape:
    shape, perm = node[0].known_shape, node.attrs.get("perm")
    if shape is None:
        return perm and [None] * len(perm)
    if sorted(perm or ()) != list(range(len(shape))):
        raise ShapeError(f"{perm} is no permutation of the axes of {list(shape)}")
    return [shape[axis] for axis in perm or ()]


@shape_rule("Reshape")
def _reshape(node: Node, index: int) -> PartialShape:
    source, target, copies = node[0].known_shape, elements(node[1]), not node.attrs.get("allowzero")
    if target is None:
        return None
    if copies:
        # A computed size that turns out to be 0 copies another dim, but then the tensor is empty.
        copied = dict(enumerate(source or ()))
        target = [copied.get(i) if dim == 0 else dim for i, dim in enumerate(target)]
    known = [dim for dim in target if dim is not None]
    if source is not None and len(known) == len(target):
        return infer_reshape(source, known)
    if source is not None and len(known) == len(target) - 1 and -1 not in known and 0 not in known:
        if all(isinstance(dim, int) for dim in known):
            return infer_reshape(source, [-1 if dim is None else dim for dim in target])
    return [None if dim == -1 else dim for dim in target]


@shape_rule("Flatten")
def _flatten(node: Node, index: int) -> PartialShape:
    shape, axis = node[0].known_shape, node.attrs.get("axis", 1)
    return [None, None] if shape is None else [dims.product(shape[:axis]), dims.product(shape[axis:])]


@shape_rule("Squeeze")
def _squeeze(node: Node, index: int) -> PartialShape:
    axes = node.attrs.get("axes")
    return None if axes is None else [dim for i, dim in enumerate(node[0].shape) if i not in axes]


@shape_rule("Unsqueeze")
def _unsqueeze(node: Node, index: int) -> PartialShape:
    if (axes := node.attrs.get("axes")) is None:
        return None
    rest = iter(node[0].shape)
    return [1 if i in axes else next(rest) for i in range(node[0].rank + len(axes))]


@shape_rule("Concat")
def _concat(node: Node, index: int) -> PartialShape:
    shapes = [value.known_shape for value in node.operands if value.known_shape is not None]
    if not shapes:
        return None
    if len({len(shape) for shape in shapes}) > 1:
        raise ShapeError(f"cannot join shapes of different ranks: {[list(shape) for shape in shapes]}")
    rank = lambda dim: (not isinstance(dim, int), dims.is_anonymous(dim))
    result: list[Dim | None] = [min(column, key=rank) for column in zip(*shapes)]
    axis = node.attrs["axis"]
    result[axis] = sum(shape[axis] for shape in shapes) if len(shapes) == len(node.inputs) else None
    return result


@shape_rule("Split")
def _split(node: Node, index: int) -> PartialShape:
    result: list[Dim | None] = list(node[0].shape)
    axis, given, count = node.attrs["axis"], node.optional(1), len(node.outputs)
    if given is None and "split" not in node.attrs:
        result[axis] = dims.divide_exactly(node[0].shape[axis], count)
    else:
        parts = node.attrs["split"] if given is None else elements(given)
        result[axis] = parts[index] if parts else None
    return result


@shape_rule("Slice")
def _slice(node: Node, index: int) -> PartialShape:
    shape, axes, steps = node[0].shape, slice_axes(node), node.optional(4)
    if axes is None:
        return [None] * len(shape)
    columns = [elements(node[1]), elements(node[2]), elements(steps) if steps else [1] * len(axes)]
    result: list[Dim | None] = list(shape)
    for i, axis in enumerate(axes):
        start, end, step = (column[i] if column else None for column in columns)
        if start is None or end is None or not isinstance(step, int) or step == 0:
            result[axis] = None
        else:
            result[axis] = _slice_length(shape[axis], start, end, step)
    return result


def _slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[slice_index(size, start, end, step)])
    if step < 0:
        is_whole = isinstance(end, int) and end <= -FAR and (start == -1 or dims.bounds(start)[0] >= FAR)
        return (size - step - 1) // -step if is_whole else None

    def position(bound: Dim) -> Dim | None:
        low, high = dims.bounds(bound)
        if bound == size or low >= FAR:
            return size
        if bound == 0 or high <= -FAR:
            return 0
        if low >= 0:
            return dims.minimum(bound, size)
        return dims.maximum(size + bound, 0) if high < 0 else None

    first, last = position(start), position(end)
    if first is None or last is None:
        return None
    return ((last if first == 0 else dims.maximum(last - first, 0)) + step - 1) // step


@shape_rule("Gather")
def _gather(node: Node, index: int) -> PartialShape:
    shape, axis = node[0].shape, node.attrs["axis"]
    return shape[:axis] + node[1].shape + shape[axis + 1 :]


@shape_rule("GatherElements")
def _gather_elements(node: Node, index: int) -> PartialShape:
    return node[1].known_shape


@shape_rule("GatherND")
def _gather_nd(node: Node, index: int) -> PartialShape:
    *outer, depth = node[1].shape
    return (
        [*outer, *node[0].shape[node.attrs.get("batch_dims", 0) + depth :]]
        if isinstance(depth, int)
        else None
    )


@shape_rule("Pad")
def _pad(node: Node, index: int) -> PartialShape:
    shape, pads, axes = node[0].shape, elements(node[1]), node.optional(3)
    if pads is None or (axes and not axes.is_const):
        return [None] * len(shape)
    result: list[Dim | None] = list(shape)
    for axis, before, after in zip(axes.ints() if axes else range(len(shape)), pads, pads[len(pads) // 2 :]):
        result[axis] = None if before is None or after is None else shape[axis] + before + after
    return result


@shape_rule("Tile")
def _tile(node: Node, index: int) -> PartialShape:
    repeats = sizes(node[1]) or [None] * node[0].rank
    return [None if times is None else dim * times for dim, times in zip(node[0].shape, repeats)]


@shape_rule("Expand")
def _expand(node: Node, index: int) -> PartialShape:
    if (target := sizes(node[1])) is None:
        return None
    fresh = node[0].builder.unknown_dim
    return broadcast_shapes(node[0].shape, tuple(fresh() if dim is None else dim for dim in target))
