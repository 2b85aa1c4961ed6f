"""The rule that replaces a rotary position embedding with ONNX's RotaryEmbedding, which opset 23 has.

Such an embedding rotates pairs (u, v) of a head's features, by an angle that depends on the position:

    (u, v)  ->  (u * cos - v * sin, v * cos + u * sin)

The two of a pair lie half the rotated width apart, or are neighbours (**interleaved**). Features after the
rotated ones may pass unchanged. Models spell this in many ways, such as `x * cos + rotate_half(x) * sin` with
tables of the full width. So we work out the formula of each feature of the result, and compare those.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import broadcast, product, typical
from flow2onnx.ir.dtypes import Array
from flow2onnx.optimizer.fusions.attention.heads import HEADS_FIRST, with_heads_merged
from flow2onnx.optimizer.fusions.features import feature_shape, moved_features, picked_features
from flow2onnx.optimizer.fusions.rotary_tables import Columns, narrowed
from flow2onnx.optimizer.matching import LAYER_DTYPES, operands_in_both_orders
from flow2onnx.optimizer.reshapes import change_unit_axes
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known, sole

_DEEPEST = 5  # ops between the sums and the result


@dataclass(frozen=True)
class _Term:
    """`sign * x[..., index] * table[..., column]`. A feature that passes unchanged has no table."""

    x: Value
    index: int
    sign: int
    table: Value | None = None
    column: int = 0


@dataclass(frozen=True)
class _Feature:
    """One feature of the result, as the sum of its terms."""

    terms: tuple[_Term, ...]


class _Table(NamedTuple):
    """The cosines or the sines, as `sign * tensor[..., columns]` with a column for each pair."""

    tensor: Value
    columns: list[int]
    sign: int


class _Rotation(NamedTuple):
    """A rotary embedding of the features `start` to `start + size` of x, which rotates the first `width`."""

    x: Value
    start: int
    size: int
    width: int
    is_interleaved: bool
    cos: _Table
    sin: _Table


def _may_rotate(node: Node) -> bool:
    """Tell whether `node` is a sum or a difference of two products, as each rotation has."""
    return node.op in ("Add", "Sub") and node.is_known and all(x.made_by("Mul") for x in node.operands)


def fuse_rotations(b: Builder) -> bool:
    """Apply the rule to the model, and tell whether it changed anything."""
    if not any(map(_may_rotate, b.model.graph.walk())):
        return False
    rules, columns = Rules(), Columns()  # all layers share their tables, which may be large constants

    @rules.rule("Add", "Sub", "Concat")
    def rotary_embedding(b: Builder, node: Node) -> Rewritten:
        return _as_one_op(b, node, columns)

    return rules(b)


def _as_one_op(b: Builder, node: Node, columns: Columns) -> Rewritten:
    """Replace the rotation of a tensor of [batch, length, size], with or without an axis of heads.

    x * cos + Concat(-x[half:], x[:half]) * sin  ->  RotaryEmbedding(x, cos[:half], sin[:half])

    If the result is joined with features that pass unchanged, the rule waits for that Concat.
    """
    rotation = _match(node, columns)
    if not isinstance(rotation, _Rotation):
        return rotation
    value = node.output
    while len(value.consumers) == 1 and value.consumers[0].op in ("Concat", *op_kinds.RESHAPES):
        (later,) = value.consumers
        if later.op == "Concat" and isinstance(_match(later, columns), _Rotation):
            return None
        value = later.output
    if not b.supports("RotaryEmbedding", node.output.dtype):
        return None
    y = _build(b, rotation, columns)
    return b.reshape(
        y, [typical(size) for size in node.output.shape[y.rank - 1 :]], offset=y.rank - 1, count=1
    )


def _match(node: Node, columns: Columns) -> _Rotation | NoMatch | None:
    """Return the rotation that `node` computes, if it computes one.

    The result of `node` may have its features on two axes, as when a model stacks the two rotated halves.
    """
    y = node.output
    if not ranks_known(node) or y.dtype not in LAYER_DTYPES:
        return None
    for leading in (3, 2):
        features = _features(y, leading, _DEEPEST) if y.rank - leading in (1, 2) else None
        if features is not None and (rotation := _as_rotation(list(features.flat), columns)):
            return rotation
    return None


def _features(value: Value, leading: int, depth: int) -> Array | None:
    """Return the formula of each feature of `value`, as an array of `_Feature`."""
    shape = feature_shape(value, leading)
    if shape is None or depth == 0:
        return None
    total = value.made_by("Add", "Sub")
    if total and _may_rotate(total) and len(shape) == 1:
        readings = itertools.product(*(_readings_of_product(x, leading, shape[0]) for x in total.operands))
        fitting = [(first, second) for first, second in readings if first[0].x is second[0].x]
        if not fitting:
            return None
        # If the cosines and the sines are cut from one tensor, that fits as x too. The real x is the larger.
        first, second = max(fitting, key=lambda pair: typical(product(pair[0][0].x.shape)))
        if total.op == "Sub":
            second = [replace(term, sign=-term.sign) for term in second]
        return np.array([_Feature(terms) for terms in zip(first, second)])
    concat = value.made_by("Concat")
    if concat and len(shape) == 1 and len(concat.inputs) == 2 and concat.attrs["axis"] == leading:
        rest = concat[1]
        if rest.made_by("Gather", "Slice", "Split") and feature_shape(rest, leading):
            rotated = _features(concat[0], leading, depth - 1)
            if rotated is None:
                return None
            x, indices, signs = picked_features(rest, leading)
            passed = [
                _Feature((_Term(x, index, sign),)) for index, sign in zip(indices.tolist(), signs.tolist())
            ]
            return np.array([*rotated, *passed])
    if not value.made_by("Concat", *op_kinds.RESHAPES):
        return None
    return moved_features(value, leading, lambda x: _features(x, leading, depth - 1))


def _readings_of_product(value: Value, leading: int, width: int) -> Iterator[list[_Term]]:
    """Yield each way to read a product as features of some x times a table, with a term for each feature."""
    node = sole(value, "Mul")
    if node is None or not ranks_known(node):
        return
    for factor, table in operands_in_both_orders(node):
        if factor.rank == leading + 1 and factor.shape[-1:] == table.shape[-1:] == (width,):
            x, indices, signs = picked_features(factor, leading)
            pairs = enumerate(zip(indices.tolist(), signs.tolist()))
            yield [_Term(x, index, sign, table, column) for column, (index, sign) in pairs]


def _as_rotation(features: list[_Feature], columns: Columns) -> _Rotation | NoMatch | None:
    """Return the rotation that gives these features, if there is one."""
    terms = [term for feature in features for term in feature.terms]
    x, start = terms[0].x, min(term.index for term in terms)
    width = sum(len(feature.terms) == 2 for feature in features)
    passed = [_Feature((_Term(x, start + i, 1),)) for i in range(width, len(features))]
    if any(term.x is not x for term in terms) or width < 2 or width % 2 or features[width:] != passed:
        return None
    for is_interleaved in (False, True):
        half = width // 2
        pairs = [(2 * i, 2 * i + 1) if is_interleaved else (i, half + i) for i in range(half)]
        by_index = [{term.index - start: term for term in feature.terms} for feature in features]
        if any(by_index[u].keys() != {u, v} or by_index[v].keys() != {u, v} for u, v in pairs):
            continue
        cos = _common_table([(by_index[u][u], by_index[v][v]) for u, v in pairs], 1, columns)
        sin = _common_table([(by_index[v][u], by_index[u][v]) for u, v in pairs], -1, columns)
        if cos is None or sin is None:
            return NoMatch("the two features of a pair are not known to turn by the same angle")
        rotation = _Rotation(x, start, len(features), width, is_interleaved, cos, sin)
        if x.rank == 4 and _axis_of_heads(rotation) is None:
            return NoMatch("the angles differ among the heads, or the number of heads is not fixed")
        return rotation
    return None


def _common_table(pairs: list[tuple[_Term, _Term]], relative_sign: int, columns: Columns) -> _Table | None:
    """Return the table from which the two terms of each pair take the same number, if there is one.

    `relative_sign` is 1 if the two terms must have equal signs, as for the cosine, and -1 for the sine.
    """
    table, sign = pairs[0][0].table, pairs[0][0].sign
    assert table is not None
    if any(
        (u.table, v.table, u.sign, v.sign) != (table, table, sign, sign * relative_sign) for u, v in pairs
    ):
        return None
    if not all(u.column == v.column or columns.are_equal(table, u.column, v.column) for u, v in pairs):
        return None
    return _Table(table, [u.column for u, _ in pairs], sign)


def _axis_of_heads(rotation: _Rotation) -> int | None:
    """Return the axis, 2 or 1, that has a fixed size in x, and along which both tables broadcast."""
    for axis in (2, 1):
        sizes = [(1, 1, 1, *table.tensor.shape)[axis - 4] for table in (rotation.cos, rotation.sin)]
        if sizes == [1, 1] and isinstance(rotation.x.shape[axis], int):
            return axis
    return None


def _build(b: Builder, rotation: _Rotation, columns: Columns) -> Value:
    """Build the op, which takes [batch, length, heads * size] or [batch, heads, length, size].

    We prefer the first form, since Attention takes that too, and the transposes before both then go away.
    """
    x = rotation.x
    axis = _axis_of_heads(rotation) if x.rank == 4 else None
    tables = [_table_of_three_dims(b, table, x.rank, axis, columns) for table in (rotation.cos, rotation.sin)]
    transpose = x.made_by("Transpose")
    is_transposed = False
    if axis == 1 and transpose and ranks_known(transpose) and transpose.attrs["perm"] == HEADS_FIRST:
        x, axis, is_transposed = transpose[0], 2, True
    x = b.slice(x, [rotation.start], [rotation.start + rotation.size], [x.rank - 1])
    length_axis = 2 if axis == 1 else 1
    x = _broadcast_to_tables(b, x, tables, length_axis)
    heads = typical(x.shape[2]) if axis == 2 else 1
    if axis == 2:
        x = with_heads_merged(b, x)
    sizes = b.vector([b.dim(x, 0), b.dim(x, length_axis), 1])
    y = b.op(
        "RotaryEmbedding",
        x,
        *(b.expand(table, sizes) for table in tables),
        interleaved=rotation.is_interleaved or None,
        num_heads=None if axis == 1 else heads,
        rotary_embedding_dim=rotation.width if rotation.width < rotation.size else None,
    )
    if axis == 2:
        y = b.reshape(y, [0, 0, heads, rotation.size], zero_copies=True)
    return b.transpose(y, HEADS_FIRST) if is_transposed else y


def _table_of_three_dims(
    b: Builder, table: _Table, rank: int, axis_of_heads: int | None, columns: Columns
) -> Value:
    """Build a table as [batch, length, pairs], with 1 where it broadcasts against an x of this rank."""
    narrow = narrowed(b, table.tensor, table.columns, columns)
    shape = (1, 1, 1, *table.tensor.shape[:-1], len(table.columns))[-rank:]
    narrow = change_unit_axes(b, narrow, tuple(size for i, size in enumerate(shape) if i != axis_of_heads))
    return narrow if table.sign > 0 else -narrow


def _broadcast_to_tables(b: Builder, x: Value, tables: list[Value], length_axis: int) -> Value:
    """Expand x to the batch size and the length of the tables, where those may be larger than its own."""
    for table in tables:
        sizes: list[int | Value] = [1] * x.rank
        for table_axis, axis in ((0, 0), (1, length_axis)):
            if broadcast(x.shape[axis], table.shape[table_axis]) != x.shape[axis]:
                sizes[axis] = b.dim(table, table_axis)
        x = b.expand(x, sizes)
    return x
