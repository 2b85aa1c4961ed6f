"""How each op runs on fewer dims. A result may have any shape with the right elements in the right order."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import TypeAlias

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Shape, product
from flow2onnx.optimizer.ranks.transpose_steps import blocks_of, steps_to
from flow2onnx.optimizer.ranks.views import Views

Groups: TypeAlias = list[list[int]]
Lowering: TypeAlias = Callable[[Views, Node], Value | list[Value] | None]
LOWERINGS: dict[str, Lowering] = {}
_ALONG_ONE_AXIS = ("ArgMax", "ArgMin", "Concat", "CumSum", "Gather", "Split", "TopK")
Step: TypeAlias = Callable[[Value, int, int], Value]  # of a view, its axis, and the index among the axes
_STEPWISE_REDUCTIONS = frozenset({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"})


def _lowers(*ops: str) -> Callable[[Lowering], None]:
    return lambda lowering: LOWERINGS.update(dict.fromkeys(ops, lowering))


def _runs(kinds: Sequence[object]) -> Groups:
    """Neighbouring axes of one kind. An axis of kind None, which has size 1, joins any run."""
    known = [kind for kind in kinds if kind is not None] or [0]
    filled = list(accumulate(kinds, lambda last, kind: last if kind is None else kind, initial=known[0]))[1:]
    return [list(run) for _, run in groupby(range(len(kinds)), filled.__getitem__)]


def _merged(shape: Shape, groups: Groups) -> Shape:
    return tuple(product(shape[axis] for axis in group) for group in groups)


@_lowers(*op_kinds.RESHAPES)
def _reshape(v: Views, node: Node) -> Value | None:
    can_skip = node.output.rank <= v.limit and v.is_virtual(node[0])
    return v.view(node[0], node.output.shape) if can_skip else None


@_lowers("Shape", "Size")
def _shape(v: Views, node: Node) -> Value:
    dims = node[0].shape[node.attrs.get("start") : node.attrs.get("end")]
    return v.b.vector([v.size(dim) for dim in (dims if node.op == "Shape" else [product(dims)])])


@_lowers("ConstantOfShape")
def _constant_of_shape(v: Views, node: Node) -> Value:
    return v.b.op(node.op, v.b.vector([v.size(product(node.output.shape))]), **node.attrs)


@_lowers(*op_kinds.UNARY)
def _unary(v: Views, node: Node) -> Value:
    return v.b.op(node.op, v.with_fewer_dims(node[0]), *node.inputs[1:], **node.attrs)


@_lowers(*op_kinds.BROADCASTING)
def _broadcasting(v: Views, node: Node) -> Value:
    shape = node.output.shape
    operands = [(x, (1,) * (len(shape) - x.rank) + x.shape) for x in node.operands]

    def kind(axis: int) -> object:
        dims = [own[axis] for _, own in operands]
        if shape[axis] == 1:
            return None
        # Two symbols may differ at run time, where one of them is 1: such an axis merges with none.
        return axis if set(dims) - {shape[axis], 1} else tuple(dim == 1 for dim in dims)

    for index in sorted(range(len(operands)), key=lambda i: not operands[i][0].is_const):
        if len(_runs([*map(kind, range(len(shape)))])) > v.limit:
            operands[index] = v.expanded(*operands[index], shape), shape
    merged = _runs([*map(kind, range(len(shape)))])
    return v.b.op(node.op, *(v.view(x, _merged(own, merged)) for x, own in operands), **node.attrs)


@_lowers("Expand")
def _expand(v: Views, node: Node) -> Value:
    shape = node.output.shape
    return v.expanded(node[0], (1,) * (len(shape) - node[0].rank) + node[0].shape, shape)


@_lowers(*op_kinds.SOFTMAXES, *op_kinds.QUANTIZERS, *_ALONG_ONE_AXIS)
def _along_one_axis(v: Views, node: Node) -> list[Value] | None:
    if node.attrs.get("block_size") or (node.op == "CumSum" and not node[1].is_const):
        return None
    axis = (node[1].item() if node.op == "CumSum" else node.attrs.get("axis", 1)) % node[0].rank
    inputs, attrs = list(node.inputs), dict(node.attrs)
    for index in range(len(inputs) if node.op == "Concat" else 1):
        inputs[index], at = v.around(node[index], node[index].shape, axis)
    if node.op == "CumSum":
        inputs[1] = v.b.const(at)
    else:
        attrs["axis"] = at
    if node.op == "Gather" and node[1].rank > 1:
        inputs[1] = v.view(node[1], [product(node[1].shape)])
    return v.b.ops(node.op, len(node.outputs), *inputs, **attrs)


@_lowers(*op_kinds.REDUCTIONS)
def _reduction(v: Views, node: Node) -> list[Value] | None:
    if len(node.inputs) > 1:
        return None
    x, shape = node[0], node[0].shape
    axes = node.attrs.get("axes", range(x.rank))
    groups = _runs([None if dim == 1 else axis in axes for axis, dim in enumerate(shape)])
    reduced = [at for at, group in enumerate(groups) if any(a in axes and shape[a] != 1 for a in group)]
    shape = _merged(shape, groups)
    if len(groups) <= v.limit and reduced:
        return [v.b.op(node.op, v.view(x, shape), axes=reduced, keepdims=1)]
    if node.op not in _STEPWISE_REDUCTIONS or (node.op == "ReduceMean" and x.dtype.kind != "f"):
        return None
    for axis in reduced:
        x, at = v.around(x, shape, axis)
        x, shape = v.b.op(node.op, x, axes=[at], keepdims=1), (*shape[:axis], 1, *shape[axis + 1 :])
    return [x]


def _axis_by_axis(v: Views, node: Node, axes: Sequence[int], apply: Step) -> Value:
    x, shape = node[0], node[0].shape
    for index, axis in enumerate(axes):
        x, at = v.around(x, shape, axis)
        size = node.output.shape[axis]
        x = v.b.assume(apply(x, at, index), (*x.shape[:at], size, *x.shape[at + 1 :]))
        shape = (*shape[:axis], size, *shape[axis + 1 :])
        v.remember(x)
    return x


@_lowers("Slice")
def _slice(v: Views, node: Node) -> Value | None:
    def step(x: Value, at: int, index: int) -> Value:
        starts, ends, *steps = (v.b.gather(node[i], [index]) for i in (1, 2, 4) if node.optional(i))
        return v.b.slice(x, starts, ends, [at], *steps)

    axes = slice_axes(node)
    return None if axes is None else _axis_by_axis(v, node, axes, step)


@_lowers("Tile")
def _tile(v: Views, node: Node) -> Value:
    def step(x: Value, at: int, index: int) -> Value:
        repeats = [v.b.gather(node[1], axes[index]) if axis == at else 1 for axis in range(x.rank)]
        return v.b.op("Tile", x, v.b.vector(repeats))

    axes = [axis for axis, dim in enumerate(node[0].shape) if dim != node.output.shape[axis]]
    return _axis_by_axis(v, node, axes, step)


@_lowers("Pad")
def _pad(v: Views, node: Node) -> Value | None:
    def step(x: Value, at: int, index: int) -> Value:
        before, after = (
            [v.b.gather(node[1], axes[index] + side) if axis == at else 0 for axis in range(x.rank)]
            for side in (0, node[0].rank)
        )
        return v.b.pad(x, before, after, node.optional(2), node.attrs.get("mode"))

    if node.optional(3):
        return None
    pads, rank = node[1].const, node[0].rank
    axes = [axis for axis in range(rank) if pads is None or pads[axis] or pads[axis + rank]]
    return _axis_by_axis(v, node, axes, step)


@_lowers("Transpose")
def _transpose(v: Views, node: Node) -> Value | None:
    x, shape = node[0], node[0].shape
    orders = steps_to([axis for axis in node.attrs["perm"] if shape[axis] != 1], v.limit)
    if orders is None:
        return None
    for current, following in pairwise(orders):
        blocks = blocks_of(current, following)
        perm = sorted(range(len(blocks)), key=lambda at: following.index(blocks[at][0]))
        x = v.b.transpose(v.view(x, _merged(shape, blocks)), perm)
    return x


@_lowers("Resize")
def _resize(v: Views, node: Node) -> Value | None:
    """Taking the nearest element treats each axis by itself."""

    def step(x: Value, at: int, index: int) -> Value:
        scales = [node[2].array()[axes[index]] if axis == at else 1.0 for axis in range(x.rank)]
        return v.b.op("Resize", x, None, scales, **node.attrs)

    if node.attrs.get("mode", "nearest") != "nearest" or "axes" in node.attrs or len(node.operands) != 2:
        return None
    if not node.operands[1].is_const or node.optional(3):
        return None
    axes = [axis for axis, scale in enumerate(node[2].array()) if scale != 1]
    return _axis_by_axis(v, node, axes, step)


@_lowers("MatMul")
def _matmul(v: Views, node: Node) -> Value | None:
    left, right = node.operands
    if right.rank <= 2:
        return v.with_fewer_dims(left) @ right
    if left.rank < 2 or v.limit < 3:
        return None
    batch = node.output.shape[:-2]
    operands = []
    for x in (left, right):
        own = (1,) * (node.output.rank - x.rank) + x.shape
        is_single = set(own[:-2]) == {1}
        x = x if is_single else v.expanded(x, own, batch + own[-2:])
        operands.append(v.view(x, [1 if is_single else product(batch), *own[-2:]]))
    return operands[0] @ operands[1]


@_lowers("InstanceNormalization", "GroupNormalization")
def _per_channel_normalization(v: Views, node: Node) -> Value:
    x = v.view(node[0], [*node[0].shape[:2], product(node[0].shape[2:])])
    return v.b.op(node.op, x, *node.inputs[1:], **node.attrs)


@_lowers("LayerNormalization", "RMSNormalization")
def _layer_normalization(v: Views, node: Node) -> Value | None:
    x, axis = node[0], node.attrs["axis"]
    size = product(x.shape[axis:])
    if len(node.outputs) > 1 or any(product(value.shape) != size for value in node.operands[1:]):
        return None
    weights = [v.view(value, [size]) for value in node.operands[1:]]
    return v.b.op(node.op, v.view(x, [product(x.shape[:axis]), size]), *weights, **node.attrs_with(axis=1))
