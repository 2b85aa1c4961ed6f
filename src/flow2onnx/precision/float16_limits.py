"""The nodes that float16 cannot serve: by the ranges that were measured, and by what they compute."""

from collections.abc import Mapping

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # for inputs that drive a tensor further than the samples did
_MASK = 1e8  # a constant of this size stands for infinity
_MOVES = op_kinds.RESHAPES | {"Concat", "Expand", "Slice", "Tile", "Transpose"}
_CARRY_A_MASK = _MOVES | {"Add", "Mul", "Neg", "Sub", "Where"}
_CARRY_AN_EPSILON = _MOVES | {"Reciprocal", "Sqrt"}
_SUMS = frozenset({"ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"})

_HOLDS_A_MASK = "holds a mask value"
_HOLDS_AN_EPSILON = "holds an epsilon that would round to 0"


def magnitude(array: Array) -> float:
    """The largest finite absolute value. float16 has infinity and NaN too."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return largest if np.isfinite(largest) else magnitude(array[np.isfinite(array)])


def out_of_range(graph: Graph, measured: Mapping[Value, float]) -> dict[Node, str]:
    """Each node that reads or gives a tensor which float16 cannot hold, and why.

    A mask or an epsilon is followed through the graph, as the samples may never have called for it.
    """
    unfit: dict[Value, str] = {}
    for value, largest in measured.items():
        if largest > _LARGEST / _HEADROOM:
            unfit[value] = f"reaches {largest:.3g}"
        elif 0 < largest < _SMALLEST:
            unfit[value] = f"stays below {largest:.3g}"
    for value in graph.constants():
        if value.dtype == FLOAT32 and (reason := _constant_misfit(value.array())):
            unfit[value] = reason

    found = {}
    for node in graph.walk():
        reasons = [unfit[value] for value in node.operands if value in unfit]
        if node.op == "Clip":  # a bound that is too large becomes infinity, and means the same
            reasons = [unfit[v] for v in node.operands if v in unfit and not _is_large_bound(v, unfit[v])]
        if carried := _carried(node, reasons):
            unfit |= dict.fromkeys(node.outputs, carried)
        reasons += [unfit[value] for value in node.outputs if value in unfit]
        if reasons:
            found[node] = reasons[0]
    return found


def _constant_misfit(array: Array) -> str | None:
    largest = magnitude(array)
    if largest >= _MASK:
        return _HOLDS_A_MASK
    if largest > _LARGEST:
        return f"holds {largest:.3g}"
    return _HOLDS_AN_EPSILON if array.size == 1 and 0 < largest < _SMALLEST else None


def _is_large_bound(value: Value, reason: str) -> bool:
    return value.is_const and reason != _HOLDS_AN_EPSILON


def _carried(node: Node, reasons: list[str]) -> str | None:
    """Why the node's results do not fit, whatever was measured."""
    if _HOLDS_A_MASK in reasons and node.op in _CARRY_A_MASK:
        return _HOLDS_A_MASK
    is_guard = node.op in ("Add", "Clip", "Max") and any(value.is_const for value in node.operands)
    if _HOLDS_AN_EPSILON in reasons and (is_guard or node.op in _CARRY_AN_EPSILON):
        return _HOLDS_AN_EPSILON
    if node.op in _SUMS and node[0].dtype == FLOAT32 and _reduces_an_open_dim(node):
        return "is a sum of any length"
    return None


def _reduces_an_open_dim(node: Node) -> bool:
    shape = node[0].known_shape
    if shape is None:
        return True
    return not all(isinstance(shape[axis], int) for axis in node.attrs.get("axes", range(len(shape))))


def computed_from_sizes(graph: Graph) -> set[Node]:
    """The nodes that depend on shapes alone, such as a size times a factor. float16 counts only to 2048."""
    found: set[Node] = set()
    for node in graph.walk():
        sources = [value.node for value in node.operands if not value.is_const]
        if node.op in ("Shape", "Size") or (sources and found.issuperset(sources) and not node.subgraphs):
            found.add(node)
    return found
