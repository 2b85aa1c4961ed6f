"""Making the tensors that depend on a token's position follow `position_ids`.

In the whole call, such a tensor has a row for each position from 0 on: a learned embedding, or the cosines of
a rotary one. We call it a *table*. The step computes it for the longest text so far, and picks the rows of
the new tokens. So it does not matter how the model computes the table.

A table may end, as GPT-2's does after 1,024 rows. Or its first rows may change once the text is long, which
no cache can follow, as with Phi-3's rescaled angles. The longest text before either happens is the step's
context length. The table is then stored up to there, so that a later position is an error.
"""

from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.formulas.attention import FUSED_ATTENTION
from flow2onnx.generation.by_length import SHORT, ByLength
from flow2onnx.generation.interface import BATCH, POSITION_IDS, SEQUENCE
from flow2onnx.generation.token_flow import TokenFlow, counts_tokens, no_step
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import INT64, Array

_TAKES_SIZES = frozenset({"Expand", "Reshape", "Slice", "Split", "Tile"})  # in all inputs but the first
_LONGEST_PROBE = 2**17 + 8  # tokens


class _Table(NamedTuple):
    """A length-dependent tensor that a node combines with the tokens."""

    by_length: ByLength
    axis: int  # of the positions
    only_row: Array | None  # if all rows are equal, as they are in a tensor of zeros
    limit: int | None  # the most rows that it has, or that stay the same as the text grows


def follow_position_ids(b: Builder, flow: TokenFlow) -> int | None:
    """Replace each table with its rows at `position_ids`. Return the context length, if they set one."""
    uses = [
        (node, index)
        for node in flow.nodes
        for index, value in enumerate(node.inputs)
        if value in flow.of_length and not _is_size_or_mask(node, index)
    ]
    tables: dict[Value, _Table] = {}
    for node, index in uses:
        if node[index] not in tables:
            tables[node[index]] = _read_table(b, flow, node[index], node)
    varying = {value: table for value, table in tables.items() if table.only_row is None}
    rows: dict[Value, Value] = {}
    if varying:
        positions = b.input(INT64, [BATCH, SEQUENCE], POSITION_IDS)
        rows = {value: _rows_at(b, value, table, positions) for value, table in varying.items()}
    for node, index in uses:
        value, only_row = node[index], tables[node[index]].only_row
        if only_row is None:
            node.set_input(index, _aligned(b, rows[value], value, node))
        elif node.op in op_kinds.BROADCASTING:
            # All rows are equal. One of them does, and saves computing the table, perhaps from a whole mask.
            node.set_input(index, b.const(only_row))
    return min((table.limit for table in varying.values() if table.limit), default=None)


def _is_size_or_mask(node: Node, index: int) -> bool:
    """Tell whether an input holds sizes, which stay right for the new tokens, or a mask of attention."""
    return node.op == FUSED_ATTENTION or (node.op in _TAKES_SIZES and index > 0)


def _read_table(b: Builder, flow: TokenFlow, value: Value, consumer: Node) -> _Table:
    """Find out how a tensor depends on the positions, or refuse the model if it is no table."""
    axes = [axis for axis, dim in enumerate(value.known_shape or ()) if counts_tokens(dim)]
    if len(axes) != 1:
        raise no_step("a token meets a tensor that depends on the length of the whole text", consumer)
    (axis,) = axes
    by_length = ByLength(b.model, flow, [value])
    (start,) = by_length.arrays(SHORT)

    def begins_like_a_short_one(arrays: list[Array], length: int) -> bool:
        (table,) = arrays
        return table.shape[axis] == length and np.allclose(table.take(range(SHORT), axis), start, 1e-5, 1e-6)

    (table,), length, limit = by_length.longest(_LONGEST_PROBE, begins_like_a_short_one)
    if length == SHORT:
        raise no_step("the positions of the first tokens change as the text grows", consumer)
    first_row = table.take([0], axis)
    return _Table(by_length, axis, first_row if (table == first_row).all() else None, limit)


def _rows_at(b: Builder, value: Value, table: _Table, positions: Value) -> Value:
    """Build the table's row for each new token, as [batch, sequence, ...]."""
    before, after = value.shape[: table.axis], value.shape[table.axis + 1 :]
    if any(dim not in (1, BATCH) for dim in before) or not all(isinstance(dim, int) for dim in after):
        raise no_step("a table of positions does not have a row for each token", value.node)
    if table.limit:
        whole = b.const(table.by_length.arrays(table.limit)[0])
    else:
        length = b.reduce("Max", positions) + 1
        if (
            length.content is None
        ):  # as a dim, it lets the Builder see which Expand or Reshape changes nothing
            length.content = np.array(b.unknown_dim(), object)
        (whole,) = table.by_length.build(b, length)
    row_shape = [typical(dim) for dim in after]
    return b.assume(b.gather(b.reshape(whole, [-1, *row_shape]), positions), [BATCH, SEQUENCE, *row_shape])


def _aligned(b: Builder, rows: Value, table: Value, consumer: Node) -> Value:
    """Insert axes of size 1 after the batch axis of the rows, so that they broadcast as the table did.

    The table had one row for all texts, so it may lack their axis. With [batch, heads, sequence, size] as the
    consumer's result, a table [sequence, size] gives rows of [batch, 1, sequence, size].
    """
    if table.shape[0] == BATCH:
        rank = table.rank
    elif consumer.op in op_kinds.BROADCASTING and consumer.output.shape[0] == BATCH:
        rank = consumer.output.rank
    else:
        raise no_step("a table of positions is used for all texts of a batch at once", consumer)
    return b.unsqueeze(rows, range(1, 1 + rank - rows.rank))
