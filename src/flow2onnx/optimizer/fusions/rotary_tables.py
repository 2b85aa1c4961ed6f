"""Finding the equal columns in a table of cosines or sines, and building the table without them.

A model that computes `x * cos + rotate_half(x) * sin` has each angle twice in its tables, as in
`Cos(Concat(angles, angles))`. RotaryEmbedding takes each once, so the rule must be sure that they are equal.
"""

from dataclasses import dataclass

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import Array
from flow2onnx.optimizer.fusions.features import feature_shape, moved_features
from flow2onnx.optimizer.reshapes import without_unit_axes
from flow2onnx.rewrite.patterns import ranks_known

_DEEPEST = 16  # how many ops a column is followed back


@dataclass(frozen=True)
class _Column:
    """`tensor[..., index]`, where no earlier column of that tensor is known to be equal to it."""

    tensor: Value
    index: int


class Columns:
    """One search for the tensors in which the columns of a table are first computed."""

    def __init__(self) -> None:
        self._found: dict[tuple[Value, int], Array | None] = {}

    def are_equal(self, table: Value, first: int, second: int) -> bool:
        """Tell whether two columns of `table` are equal for any input."""
        columns = self.of(table, table.rank - 1)
        return columns is not None and columns[first] == columns[second]

    def of(self, value: Value, leading: int, depth: int = _DEEPEST) -> Array | None:
        """Return a `_Column` for each element after the leading axes, or None if they cannot be followed.

        Two elements that get equal `_Column`s hold equal numbers for any input.
        """
        if (value, leading) not in self._found:
            self._found[value, leading] = self._find(value, leading, depth) if depth else None
        return self._found[value, leading]

    def _find(self, value: Value, leading: int, depth: int) -> Array | None:
        shape = feature_shape(value, leading)
        if shape is None:
            return None
        reshape = value.made_by(*op_kinds.RESHAPES)
        if reshape and ranks_known(reshape):  # it may also change the leading axes
            for axis in reversed(range(reshape[0].rank)):
                if np.prod(feature_shape(reshape[0], axis) or 0) == np.prod(shape):
                    columns = self.of(reshape[0], axis, depth - 1)
                    if columns is not None:
                        return columns.reshape(shape)
        moved = moved_features(value, leading, lambda x: self.of(x, leading, depth - 1))
        if moved is not None or len(shape) > 1:
            return moved
        first_with: dict[object, int] = {}
        keys = self._keys(value, depth) or range(shape[0])
        return np.array([_Column(value, first_with.setdefault(key, i)) for i, key in enumerate(keys)])

    def _keys(self, value: Value, depth: int) -> list[object] | None:
        """Return something for each column of `value` that is the same only for equal columns."""
        width = typical(value.shape[-1])
        if value.is_const:
            return [column.tobytes() for column in np.ascontiguousarray(value.array().reshape(-1, width).T)]
        node = value.made_by("Expand", "Gather", "Slice", "Transpose", *op_kinds.ELEMENTWISE)
        if node is None or not ranks_known(node):
            return None
        if node.op in op_kinds.ELEMENTWISE:
            sources = [x for x in node.operands if x.shape[-1:] not in ((), (1,))]
        else:
            sources = [node[0]] if _moves_only_rows(node) else []
        parts = [self.of(x, x.rank - 1, depth - 1) for x in sources]
        known = [part for part in parts if part is not None]
        return list(zip(*known)) if len(known) == len(parts) else None


def _moves_only_rows(node: Node) -> bool:
    """Tell whether an Expand, Gather, Slice or Transpose leaves the last axis as it is."""
    last = node[0].rank - 1
    if node.op == "Gather":
        return bool(node.attrs["axis"] < last)
    if node.op == "Slice":
        return last not in (slice_axes(node) or [last])
    if node.op == "Transpose":
        return bool(node.attrs["perm"][-1] == last)
    return node[0].shape[-1:] == node.output.shape[-1:]


def narrowed(b: Builder, table: Value, indices: list[int], search: Columns) -> Value:
    """Build these columns of `table`. The result may have more or fewer axes of size 1 than the table.

    Where the table was made by doubling a narrow one, the doubling is left out:

        Cos(Concat(angles, angles))[..., :half]  ->  Cos(angles)
    """
    if indices == list(range(typical(table.shape[-1]))):
        return table
    unary = table.made_by("Cast", "Cos", "Sin")
    if unary and ranks_known(unary):
        return b.op(unary.op, narrowed(b, unary[0], indices, search), **unary.attrs)
    columns = search.of(table, table.rank - 1)
    if columns is not None:
        source: Value = columns[0].tensor
        has_same_rows = without_unit_axes(source.shape[:-1]) == without_unit_axes(table.shape[:-1])
        if has_same_rows and all(column.tensor is source for column in columns[indices]):
            table, indices = source, [column.index for column in columns[indices]]
    return (
        table
        if indices == list(range(typical(table.shape[-1])))
        else b.gather(table, indices, table.rank - 1)
    )
