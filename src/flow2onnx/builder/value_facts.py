"""What is certain of a value's elements, judging by the nodes that compute it.

Handlers and rules ask these questions to leave out nodes that guard against what cannot happen, such as a NaN
or an overflow. In doubt, each gives the answer with which the guard stays.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_values import elements, known_value
from flow2onnx.ir import Node, Value, dims
from flow2onnx.ir.dtypes import is_float


def ancestors(x: Value) -> Iterator[Node]:
    """Yield the nodes that the elements of `x` are computed from, nearest first.

    The search ends at a Shape or a Size, whose result does not depend on the elements of its input.
    """
    pending = deque([x])
    seen: set[Node] = set()
    while pending:
        node = pending.popleft().node
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if node.op not in ("Shape", "Size"):
                pending += node.operands


def is_random(x: Value) -> bool:
    """Tell whether the elements of `x` are computed from those of a random op."""
    return any(node.op in op_kinds.RANDOM for node in ancestors(x))


def may_be_nan(x: Value) -> bool:
    """Tell whether `x` may hold a NaN. It cannot if it is just cast or dequantized from integers."""
    while node := x.made_by("Cast", "Transpose", *op_kinds.RESHAPES):
        x = node[0]
    return is_float(x.dtype) and not x.made_by("DequantizeLinear")


def holds_sizes(x: Value) -> bool:
    """Tell whether an integer tensor is made of sizes of tensors, perhaps joined with constants.

    Such numbers are taken to be far from the limits of their type.
    """
    if node := x.made_by("Cast", "Concat", "Gather", "Slice"):
        parts = node.operands if node.op == "Concat" else [node[0]]
        return all(part.is_const or holds_sizes(part) for part in parts)
    if x.made_by("Shape"):
        return True
    return x.content is not None and None not in x.content


def is_from_data(x: Value) -> bool:
    """Tell whether any element of a small integer tensor is neither a constant nor a formula of dims."""
    known = elements(x)
    return not known or None in known


def size_behind_float(x: Value) -> Value | None:
    """Return the integer that a float32 or float64 scalar is cast from, if that is a size made of dims."""
    cast = x.made_by("Cast")
    size = known_value(cast[0]) if cast and x.dtype.kind == "f" and x.dtype.itemsize >= 4 else None
    return cast[0] if cast and size is not None and dims.bounds(size)[0] >= 0 else None


def bits_used(x: Value) -> int:
    """Return how many bits are enough for any element of an integer tensor.

    That is the width of its type, unless the tensor was widened by a Cast, or comes from a Div or a Mod by a
    constant. For an int64 `x`, `x % 256` uses 8 bits, and `x / 256` uses 56.
    """
    type_bits = 8 * x.dtype.itemsize
    cast = x.made_by("Cast")
    if cast and cast[0].dtype.kind in "biu" and np.can_cast(cast[0].dtype, x.dtype):
        return bits_used(cast[0])
    division = x.made_by("Div", "Mod")
    if not division or not division[1].is_const or division[1].rank != 0:
        return type_bits
    divisor = abs(int(division[1].item()))
    if division.op == "Mod":
        return (divisor - 1).bit_length()
    return type_bits + 1 - divisor.bit_length()
