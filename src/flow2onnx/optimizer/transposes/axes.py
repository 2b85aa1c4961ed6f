"""The table: how the axes of each op's tensors correspond, and how the op runs on permuted tensors.

Each axis of each tensor gets a label, and axes with one label move together. Labels rise along every
tensor. A label that a tensor repeats is a block of axes that must stay neighbours, in order:

    Reshape [n, h, w, c] -> [n, h*w, c] has the labels (0, 1, 1, 2) -> (0, 1, 2).
    In the order (0, 2, 1) it is Reshape [n, c, h, w] -> [n, c, h*w]. No order can part h from w.

An op that is not in the table is fixed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.reshape_rule import axis_groups
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.rewrite.patterns import Perm, inverse, is_beside_convolution, ranks_known, varying_axes

Labels: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]  # all of an op's labels, outermost first


@dataclass
class Permuted:
    """An op about to be rebuilt: its inputs are already permuted, and the rest is still to adjust."""

    b: Builder
    node: Node
    inputs: list[Value | None]
    attrs: dict[str, Any]
    order: Order
    input_perm: Perm  # of input 0, if it has labels
    output_perm: Perm

    def new_axis(self, axis: int) -> int:
        return inverse(self.input_perm)[axis]

    def permute_vector(self, index: int, perm: Sequence[int]) -> None:
        """Reorder an input that holds one entry per axis."""
        vector = self.node.optional(index)
        if vector is not None and vector.known_shape != (0,):
            self.inputs[index] = self.b.gather(vector, list(perm))


Adjust: TypeAlias = Callable[[Permuted], Value | None]  # edits inputs and attributes, or gives the result


@dataclass
class AxisMap:
    inputs: dict[int, Labels]
    outputs: list[Labels]
    adjust: Adjust
    accepts: Callable[[Order], bool] = lambda order: True
    is_fast: Callable[[Order], bool] = lambda order: True
    # For an op that some runtimes take only channels-first: whether an order is that.
    is_portable: Callable[[Order], bool] | None = None


_TABLE: dict[str, Callable[[Builder, Node], AxisMap | None]] = {}


def axis_map(b: Builder, node: Node) -> AxisMap | None:
    if not node.is_known or node.op not in _TABLE or not ranks_known(node):
        return None
    return _TABLE[node.op](b, node)


def permutation(labels: Labels, order: Order) -> Perm:
    """What `order` does to a tensor with these labels."""
    return tuple(sorted(range(len(labels)), key=lambda axis: order.index(labels[axis])))


def _entry(*ops: str) -> Callable[[Callable[[Builder, Node], AxisMap | None]], None]:
    return lambda describe: _TABLE.update(dict.fromkeys(ops, describe))


def _all(value: Value) -> Labels:
    return tuple(range(value.rank))


def _alike(node: Node, adjust: Adjust, inputs: Sequence[int] = (0,)) -> AxisMap:
    labels = _all(node.output)
    return AxisMap(dict.fromkeys(inputs, labels), [labels] * len(node.outputs), adjust)


def _right_aligned(node: Node, inputs: Sequence[int]) -> dict[int, Labels]:
    labels = _all(node.output)
    return {i: labels[len(labels) - node[i].rank :] for i in inputs if any(dim != 1 for dim in node[i].shape)}


def _keeps_last(count: int) -> Callable[[Order], bool]:
    return lambda order: order[len(order) - count :] == tuple(range(len(order) - count, len(order)))


def _move_axis(op: Permuted) -> None:
    op.attrs["axis"] = op.new_axis(op.attrs["axis"])


@_entry(*op_kinds.UNARY)
def _unary(b: Builder, node: Node) -> AxisMap:
    return _alike(node, lambda op: None)


@_entry(*op_kinds.BROADCASTING)
def _broadcasting(b: Builder, node: Node) -> AxisMap:
    def restore_rank(op: Permuted) -> None:
        for i, labels in inputs.items():
            missing = [axis for axis, label in enumerate(op.order) if label not in labels]
            op.inputs[i] = b.unsqueeze(op.inputs[i] or node[i], missing)

    inputs = _right_aligned(node, range(len(node.inputs)))
    result = AxisMap(inputs, [_all(node.output)], restore_rank)
    if node.op == "PRelu" and len(channels := varying_axes(node[1], node.output.rank) or []) == 1:
        result.is_portable = lambda order: order[1] == channels[0]
    return result


@_entry(*op_kinds.QUANTIZERS)
def _quantizer(b: Builder, node: Node) -> AxisMap | None:
    def move_axis(op: Permuted) -> None:
        if node[1].shape not in ((), (1,)):
            op.attrs["axis"] = op.new_axis(op.attrs.get("axis", 1))

    return None if node.attrs.get("block_size") else _alike(node, move_axis)


@_entry(*op_kinds.SOFTMAXES)
def _softmax(b: Builder, node: Node) -> AxisMap | None:
    result = _alike(node, _move_axis)
    if b.opset < 13:  # where any other axis than the last takes five nodes
        result.accepts = lambda order: order[-1] == node.attrs["axis"]
    return result


@_entry("Concat", "GatherElements", "Split", "TopK")
def _along_one_axis(b: Builder, node: Node) -> AxisMap:
    return _alike(node, _move_axis, [0] if node.op in ("Split", "TopK") else range(len(node.inputs)))


@_entry("CumSum")
def _cumulative(b: Builder, node: Node) -> AxisMap | None:
    def move_axis(op: Permuted) -> None:
        op.inputs[1] = b.const(op.new_axis(node[1].item()))

    return _alike(node, move_axis) if node[1].is_const else None


@_entry(*op_kinds.REDUCTIONS, "ArgMax", "ArgMin", "Squeeze")
def _reduction(b: Builder, node: Node) -> AxisMap | None:
    def move_axes(op: Permuted) -> None:
        if "axes" in op.attrs:
            op.attrs["axes"] = [op.new_axis(axis) for axis in axes]
        elif "axis" in op.attrs:
            _move_axis(op)

    labels = _all(node[0])
    axes = [node.attrs["axis"]] if "axis" in node.attrs else node.attrs.get("axes", labels)
    kept = tuple(label for label in labels if node.attrs.get("keepdims") or label not in axes)
    is_clear = len(node.inputs) == 1 and len(kept) == node.output.rank
    return AxisMap({0: labels}, [kept], move_axes) if is_clear else None


@_entry("Unsqueeze")
def _unsqueeze(b: Builder, node: Node) -> AxisMap | None:
    def move_axes(op: Permuted) -> None:
        op.attrs["axes"] = [op.order.index(axis) for axis in axes]

    labels, axes = _all(node.output), node.attrs.get("axes", ())
    kept = tuple(label for label in labels if label not in axes)
    return AxisMap({0: kept}, [labels], move_axes) if axes else None


@_entry("Slice")
def _slice(b: Builder, node: Node) -> AxisMap | None:
    def move_axes(op: Permuted) -> None:
        op.inputs[3:4] = [b.const([op.new_axis(axis) for axis in axes or ()], node[1].dtype)]

    axes = slice_axes(node)
    return None if axes is None else _alike(node, move_axes)


@_entry("Pad")
def _pad(b: Builder, node: Node) -> AxisMap | None:
    def move_pads(op: Permuted) -> None:
        if axes is None:
            op.permute_vector(1, [*op.order, *(axis + len(op.order) for axis in op.order)])
        else:
            op.inputs[3] = b.const([op.new_axis(axis) for axis in axes.ints()])

    axes = node.optional(3)
    return _alike(node, move_pads) if axes is None or axes.is_const else None


@_entry("Tile")
def _tile(b: Builder, node: Node) -> AxisMap:
    return _alike(node, lambda op: op.permute_vector(1, op.order))


@_entry("ConstantOfShape")
def _constant_of_shape(b: Builder, node: Node) -> AxisMap:
    return _alike(node, lambda op: op.permute_vector(0, op.order), inputs=())


@_entry("Expand")
def _expand(b: Builder, node: Node) -> AxisMap | None:
    def move_shape(op: Permuted) -> None:
        missing = [axis for axis, label in enumerate(op.order) if inputs and label not in inputs[0]]
        op.inputs[0] = b.unsqueeze(op.inputs[0] or node[0], missing)
        op.inputs[1] = b.gather(b.vector([*[1] * (len(op.order) - len(target or ())), node[1]]), op.order)

    inputs, target = _right_aligned(node, [0]), elements(node[1])
    return None if target is None else AxisMap(inputs, [_all(node.output)], move_shape)


@_entry("Gather")
def _gather(b: Builder, node: Node) -> AxisMap:
    labels, axis = _all(node[0]), node.attrs["axis"]
    return AxisMap({0: labels}, [labels[:axis] + (axis,) * node[1].rank + labels[axis + 1 :]], _move_axis)


@_entry("Resize")
def _resize(b: Builder, node: Node) -> AxisMap | None:
    def move_sizes(op: Permuted) -> None:
        if "axes" in op.attrs:
            op.attrs["axes"] = [op.new_axis(axis) for axis in op.attrs["axes"]]
        else:
            op.permute_vector(2, op.order)
            op.permute_vector(3, op.order)

    def has_kernel(order: Order) -> bool:
        """onnxruntime interpolates the innermost axes, and bilinearly also in NHWC."""
        positions = {order.index(axis) for axis in resized}
        is_bilinear = node.attrs["mode"] == "linear" and len(order) == 4 and not node.attrs.get("antialias")
        return positions <= set(range(2, len(order))) or (is_bilinear and positions == {1, 2})

    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    resized = [axis for axis, dim in enumerate(node[0].shape) if dim != node.output.shape[axis]]
    result = _alike(node, move_sizes)
    if node[0].rank - len(resized) >= 2:
        result.is_portable = lambda order: not set(order[:2]) & set(resized)
    if node.attrs.get("mode", "nearest") != "nearest":
        result.accepts = has_kernel if node[0].rank > 3 else _keeps_last(node[0].rank)
    return result


@_entry("Reshape", "Flatten")
def _reshape(b: Builder, node: Node) -> AxisMap | None:
    def reshape(op: Permuted) -> Value:
        x = op.inputs[0] or node[0]
        if result := b.reshape_to(x, [node.output.shape[axis] for axis in op.output_perm]):
            return result
        if node.op == "Flatten":
            sizes = [b.reduce("Prod", b.vector(b.dims(node[0], axes))) for axes in halves]
        else:
            copied = [copies and size == 0 for size in target]
            sizes = [b.dim(node[0], i) if copy else b.gather(node[1], i) for i, copy in enumerate(copied)]
        return b.reshape(x, [sizes[axis] for axis in op.output_perm])

    copies = not node.attrs.get("allowzero")
    target = (elements(node[1]) or []) if node.op == "Reshape" else []
    split = node.attrs.get("axis", 1)
    halves = [range(node[0].rank)[:split], range(node[0].rank)[split:]]
    if copies and None in target:
        return None
    groups = axis_groups(node[0].shape, node.output.shape)
    source, result = (tuple(i for i, group in enumerate(groups) for _ in group[side]) for side in (0, 1))
    return AxisMap({0: source}, [result], reshape)


@_entry("MatMul")
def _matmul(b: Builder, node: Node) -> AxisMap | None:
    """With one matrix on the right, all axes but the last are rows. Else the batch axes are free."""
    if node[1].rank == 2 and node[0].rank > 2:
        result = _alike(node, _as_convolution)
        may_convolve = _may_be_a_convolution(node)
        result.accepts = lambda order: _keeps_last(1)(order) or (may_convolve and order[1] == len(order) - 1)
        if may_convolve:  # onnxruntime adds a convolution's bias and activation in the same pass
            result.is_fast = lambda order: not _keeps_last(1)(order)
    elif node[0].rank == node[1].rank > 3:
        result = _alike(node, lambda op: None, inputs=(0, 1))
        result.accepts = _keeps_last(2)
    else:
        return None
    return result


def _may_be_a_convolution(product: Node) -> bool:
    """Only beside another one: there the image is not empty, and the runtime has it in its own layout."""
    if not product[1].is_const or product.output.dtype not in (FLOAT32, FLOAT16) or product.output.rank > 5:
        return False
    return is_beside_convolution(product)


def _as_convolution(op: Permuted) -> Value | None:
    """A Dense layer on channels that come first is a convolution with a window of one pixel."""
    b, x, weights = op.b, op.inputs[0] or op.node[0], op.node[1]
    if _keeps_last(1)(op.order):
        return None
    units = [2] * (x.rank == 3)  # 1-D convolutions run as 2-D ones
    x = b.unsqueeze(x, units)
    kernel = b.unsqueeze(b.transpose(weights, [1, 0]), range(2, x.rank))
    return b.squeeze(b.op("Conv", x, kernel, kernel_shape=[1] * (x.rank - 2)), units)


@_entry("LayerNormalization", "RMSNormalization")
def _normalization(b: Builder, node: Node) -> AxisMap | None:
    count = node[0].rank - node.attrs["axis"]
    if len(node.outputs) > 1 or any(value.rank > count for value in node.operands[1:]):
        return None
    result = _alike(node, lambda op: None)
    result.accepts = _keeps_last(count)
    return result
