"""Questions that many rules ask of a value."""

import math
from collections.abc import Sequence

from flow2onnx.builder import op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.edits import dependencies

Perm = tuple[int, ...]

_PER_PIXEL = op_kinds.ELEMENTWISE | {"MatMul", "Squeeze", "Transpose", "Unsqueeze"}
_MOST_NEIGHBOURS = 40


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def sole(value: Value, *ops: str) -> Node | None:
    """The node that makes `value`, if it is one of `ops` and `value` has just one use."""
    return value.made_by(*ops) if len(value.consumers) == 1 else None


def behind_transposes(value: Value) -> tuple[Value, Perm]:
    """The tensor that `value` is a transpose of, and the permutation. The rank must be known."""
    perm = tuple(range(value.rank))
    while (node := value.made_by("Transpose")) and node[0].known_shape is not None:
        value, perm = node[0], tuple(node.attrs["perm"][axis] for axis in perm)
    return value, perm


def is_stored(value: Value) -> bool:
    """Whether `value` is a constant, perhaps kept in a narrower type than it is used in."""
    node = value.made_by("Cast", "DequantizeLinear")
    return value.is_const or (node is not None and all(operand.is_const for operand in node.operands))


def scalar(value: Value | None) -> float | None:
    """The number that every element of `value` is, if that is plain to see."""
    while value and (node := value.made_by("Expand", "Tile", "Transpose", *op_kinds.RESHAPES)):
        value = node[0]
    if value and (node := value.made_by("ConstantOfShape")):
        return float(node.attrs["value"].item()) if "value" in node.attrs else 0.0
    if value is None or not value.is_const or value.dtype.kind not in "iuf":
        return None
    if not 0 < math.prod(value.static_shape or ()) <= 4096:
        return None
    array = value.array()
    return float(array.flat[0]) if (array == array.flat[0]).all() else None


def varying_axes(operand: Value, rank: int) -> list[int] | None:
    """The axes of a tensor of `rank` dims along which a broadcast `operand` varies."""
    if operand.known_shape is None or operand.rank > rank:
        return None
    return [axis for axis, dim in enumerate(operand.shape, rank - operand.rank) if dim != 1]


def ranks_known(*nodes: Node) -> bool:
    return all(v.known_shape is not None for node in nodes for v in (*node.operands, *node.outputs))


def constant_parameters(node: Node) -> bool:
    """Whether all inputs but the first are constants."""
    return all(value.is_const for value in node.operands[1:])


def depends_on(value: Value, nodes: set[Node]) -> bool:
    """Whether one of `nodes` must run before `value` is there."""
    pending, seen = [value], set()
    while pending:
        if (producer := pending.pop().node) and producer not in seen:
            seen.add(producer)
            pending += dependencies(producer)
    return not nodes.isdisjoint(seen)


def is_beside_convolution(node: Node) -> bool:
    """Whether only per-pixel ops lie between `node` and a convolution of the same image."""
    open_dims = {dim for dim in node.output.shape if not isinstance(dim, int)}
    queue = [node]
    for each in queue:
        if each.op == "Conv" and ranks_known(each) and open_dims <= {*each[0].shape, *each.output.shape}:
            return 0 not in node.output.shape
        if each.op in _PER_PIXEL and len(queue) < _MOST_NEIGHBOURS:
            around = dict.fromkeys([*(value.node for value in each.operands), *each.output.consumers])
            queue += [other for other in around if other and other.is_known and other not in queue]
    return False
