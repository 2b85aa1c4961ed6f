"""Recognizing a causal mask: one that does nothing but hide the future from each query.

Such a mask has an **offset**: query i sees the keys j with j <= i + offset. The offset is 0 for plain
self-attention, and the length of the cache when earlier keys are kept. For 2 queries, 3 keys and the offset
1:

    1 1 0
    1 1 1

Models write that as a constant, as a triangle of ones, or as a comparison of positions. ONNX's Attention has
the attribute `is_causal` for it, and then needs no mask at all.
"""

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.formulas.attention import Bias, Mask
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import Array
from flow2onnx.optimizer.fusions.attention.masks import HIDES, flags_and_number
from flow2onnx.optimizer.reshapes import without_unit_axes
from flow2onnx.rewrite.patterns import scalar


def causal_offset(mask: Mask, lengths: tuple[Dim, Dim]) -> Dim | None:
    """Return the offset of `mask`, or None if it is not causal. `lengths` counts the queries and the keys.

    We follow the mask's flags back through casts, negations and changes of shape, to where they are made.
    """
    if isinstance(mask, Bias) and mask.tensor.is_const:
        return _offset_of_constant(mask.tensor.array(), lengths)
    found = flags_and_number(mask)
    if found is None:
        return None
    flags, visible_if, number = found
    while flags.shape[-2:] == lengths and number <= HIDES:
        if flags.is_const:
            is_visible = flags.array().astype(bool) == visible_if
            return _offset_of_constant(np.where(is_visible, 0, number), lengths)
        if triangle := flags.made_by("Trilu"):
            return _offset_of_triangle(triangle, visible_if)
        if comparison := flags.made_by("Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
            return _offset_of_comparison(comparison, visible_if)
        node = flags.made_by("Cast", "Equal", "Expand", "Not", *op_kinds.RESHAPES)
        if node is None or not _passes_flags_on(node):
            return None
        if node.op in ("Equal", "Not"):
            visible_if = not visible_if
        flags = node[0]
    return None


def _passes_flags_on(node: Node) -> bool:
    """Tell whether `node` gives the flags of its first input at the same places, perhaps negated."""
    if node[0].known_shape is None:
        return False
    if node.op == "Equal":
        return scalar(node[1]) == 0
    if node.op in op_kinds.RESHAPES:
        return without_unit_axes(node[0].shape) == without_unit_axes(node.output.shape)
    return True


def _offset_of_constant(bias: Array, lengths: tuple[Dim, Dim]) -> int | None:
    """Return the offset of a constant bias that is 0 up to a diagonal, and hides all keys beyond that.

    Only the diagonal on which the last query sees all keys is tried, since that is the one that the op has.
    """
    if bias.shape[-2:] != lengths or not bias.size:
        return None
    query_count, key_count = bias.shape[-2:]
    offset: int = key_count - query_count
    is_visible = np.tri(query_count, key_count, offset, dtype=bool)
    return offset if np.where(is_visible, bias == 0, bias <= HIDES).all() else None


def _offset_of_triangle(triangle: Node, visible_if: bool) -> Dim | None:
    """Return the offset of a Trilu of ones: a lower triangle of visible keys, or an upper one of hidden."""
    ones = triangle[0]
    if repeated := ones.made_by("Expand"):
        ones = repeated[0]
    diagonal = _as_dim(triangle[1]) if triangle.optional(1) else 0
    if diagonal is None or not ones.is_const or not (ones.array() == 1).all():
        return None
    if triangle.attrs.get("upper", 1):
        return None if visible_if else diagonal - 1
    return diagonal if visible_if else None


def _offset_of_comparison(comparison: Node, visible_if: bool) -> Dim | None:
    """Return the offset of flags that compare the position of each query with that of each key.

    Any of the four comparisons comes down to "a key is visible if high >= low", or "if high > low". If high
    counts the queries from q on, and low the keys from k on, then q + i >= k + j gives the offset q - k.
    """
    first_is_greater = comparison.op in ("Greater", "GreaterOrEqual")
    is_strict = comparison.op in ("Greater", "Less")
    if not visible_if:  # the negation of a < b is a >= b
        first_is_greater = not first_is_greater
        is_strict = not is_strict
    high, low = comparison.operands if first_is_greater else reversed(comparison.operands)
    first_query = _first_position(high, axis=-2)
    first_key = _first_position(low, axis=-1)
    if first_query is None or first_key is None:
        return None
    offset = first_query - first_key
    return offset - 1 if is_strict else offset


def _first_position(value: Value, axis: int) -> Dim | None:
    """Return the first element of `value`, if that counts up by 1 along `axis` and has no other axis.

    That is a Range, which may be reshaped, cast and shifted by a size. `axis` counts from the end.
    """
    shape = value.known_shape or ()
    if len(shape) < -axis or without_unit_axes(shape) != (shape[axis],):
        return None
    shift: Dim = 0
    while node := value.made_by("Add", "Cast", "Sub", *op_kinds.RESHAPES):
        if value.dtype.itemsize < 4:
            return None  # in so narrow a type, positions would wrap around or be rounded
        if node.op in ("Add", "Sub"):
            amount = _as_dim(node[1])
            if amount is None:
                return None
            shift = shift + amount if node.op == "Add" else shift - amount
        value = node[0]
    positions = value.made_by("Range")
    if positions is None or scalar(positions[2]) != 1:
        return None
    start = _as_dim(positions[0])
    return None if start is None else start + shift


def _as_dim(value: Value) -> Dim | None:
    """Return the only element of an integer tensor as a number or a symbolic dim, if it is known as one."""
    known = elements(value) or []
    return known[0] if len(known) == 1 else None
