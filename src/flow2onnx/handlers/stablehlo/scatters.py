"""StableHLO's scatter, which combines an update into a window of the operand at each of many indices.

JAX writes `x.at[i].set(y)`, `x.at[i].add(y)` and their kin as this op. Its body, a function of the old and
the new element, says how they combine. It becomes a ScatterElements of rows. `indexed_windows.py` explains
that, and the terms: batch, indexed axis and spanned axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import known_value
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.complex_values import Complex
from flow2onnx.handlers.stablehlo.bodies import apply_body, combiner_of
from flow2onnx.handlers.stablehlo.common import as_rows, in_order
from flow2onnx.handlers.stablehlo.indexed_windows import IndexedWindows, starts_and_batch, zero_start
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, is_float
from flow2onnx.translate.registry import tf_op
from flow2onnx.translate.values import Function


class _Reduction(NamedTuple):
    """A value of ScatterElements' attribute `reduction`, and the first opset that has it."""

    name: str | None
    opset: int


# By what the body does, as `combiner_of` names it. "second" overwrites, which needs no reduction.
_REDUCTIONS = {
    "second": _Reduction(None, 11),
    "add": _Reduction("add", 16),
    "multiply": _Reduction("mul", 16),
    "maximum": _Reduction("max", 18),
    "minimum": _Reduction("min", 18),
}


@tf_op("stablehlo.scatter")
def scatter(
    b: Builder,
    *inputs: Value,
    body: Function,
    update_window_dims: Sequence[int] = (),
    inserted_window_dims: Sequence[int] = (),
    scatter_dims_to_operand_dims: Sequence[int] = (),
    index_vector_dim: int = 0,
    input_batching_dims: Sequence[int] = (),
    scatter_indices_batching_dims: Sequence[int] = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> list[Value]:
    """Combine each update into its window. `inputs` holds the operands, the indices, and then the updates.

    An index vector gives a window's starts on the axes `scatter_dims_to_operand_dims`, and the other starts
    are 0. The window has size 1 on the axes `inserted_window_dims`, which the updates lack. Its other axes
    stand at `update_window_dims` in the updates.

    As in XLA, a window that reaches outside the operand is dropped whole. Adding [5, 6] to [0, 0, 0] at the
    indices [[1], [3]] gives [0, 5, 0].
    """
    count = len(inputs) // 2
    operands, indices, updates = inputs[:count], inputs[count], inputs[count + 1 :]
    x = operands[0]
    if 0 in updates[0].shape:
        return list(operands)
    batching = dict(zip(input_batching_dims, scatter_indices_batching_dims))
    starts, batch = starts_and_batch(
        b, b.cast(indices, INT64), index_vector_dim, scatter_dims_to_operand_dims, batching
    )
    window_axes = [axis for axis in range(x.rank) if axis not in (*inserted_window_dims, *batching)]
    size_by_axis = dict(zip(window_axes, b.dims(updates[0], update_window_dims)))
    sizes = [size_by_axis.get(axis, b.const(1)) for axis in range(x.rank)]

    fits = b.const(np.ones([1] * len(batch), BOOL))
    for i, axis in enumerate(scatter_dims_to_operand_dims):
        is_inside = (starts[axis] >= 0) & (starts[axis] <= b.dim(x, axis) - sizes[axis])
        fits = is_inside if i == 0 else fits & is_inside

    # Rows are written whole, so an axis that the windows do not cover in full must be indexed too.
    for axis in range(x.rank):
        if axis not in window_axes or known_value(sizes[axis]) != x.shape[axis]:
            starts.setdefault(axis, zero_start(b, batch))
    windows = IndexedWindows(starts, batch, sizes, window_axes)
    return _scatter_windows(b, operands, updates, windows, update_window_dims, fits, body, unique_indices)


@tf_op("stablehlo.scatter", on=Complex)
def scatter_complex(
    b: Builder, z: Complex, indices: Value, updates: Complex, *, body: Function, **attrs: Any
) -> Complex:
    """Scatter the real and the imaginary parts separately, which is right for setting and adding only."""
    if combiner_of(body) not in ("add", "second"):
        raise UnsupportedError("of complex numbers, it can only set and add; scatter their parts")
    attrs = {name: value for name, value in attrs.items() if name not in ("T", "output_shapes")}
    (real,) = scatter(b, z.real, indices, updates.real, body=body, **attrs)
    (imag,) = scatter(b, z.imag, indices, updates.imag, body=body, **attrs)
    return Complex(real, imag)


def _scatter_windows(
    b: Builder,
    operands: Sequence[Value],
    updates: Sequence[Value],
    windows: IndexedWindows,
    update_window_dims: Sequence[int],
    fits: Value,
    body: Function,
    are_unique: bool,
) -> list[Value]:
    """Arrange the operands and the updates as rows, scatter those, and restore the operands' shape.

    `fits` tells for each window whether it lies inside the operand. ONNX fails on an index that is out of
    range, so the other windows are written to a spare row at the end, which is then cut off.
    """
    x = operands[0]
    indexed = sorted(windows.starts)
    whole = [axis for axis in range(x.rank) if axis not in windows.starts]
    # These axes of the updates count their rows.
    leading = [*windows.batch_labels, *windows.spanned_axes]
    labels = windows.labels(update_window_dims)
    tables = [as_rows(b, b.transpose(each, indexed + whole), len(indexed)) for each in operands]
    new_rows = [as_rows(b, in_order(b, each, labels, leading + whole), len(leading)) for each in updates]

    row_numbers = windows.row_numbers(b, x) if indexed else b.const(0)
    row_count = b.dim(tables[0], 0)
    needs_spare_row = not (fits.is_const and fits.array().all())
    if needs_spare_row:
        row_fits = b.unsqueeze(fits, range(len(windows.batch), len(leading)))
        row_numbers = b.where(row_fits, row_numbers, row_count)
        tables = [b.pad(table, [0] * table.rank, [1, *[0] * len(whole)]) for table in tables]
    row_numbers = b.expand(row_numbers, [*windows.batch, *[1] * len(windows.spanned_axes)])
    row_numbers = as_rows(b, row_numbers, len(leading))

    results = []
    for table in scatter_rows(b, tables, row_numbers, new_rows, body, are_unique):
        if needs_spare_row:
            table = b.slice(table, [0], [row_count], [0])
        result = b.reshape(table, b.dims(x, indexed + whole))
        results.append(b.assume(in_order(b, result, indexed + whole, range(x.rank)), x.shape))
    return results


def scatter_rows(
    b: Builder,
    tables: Sequence[Value],
    row_numbers: Value,
    new_rows: Sequence[Value],
    body: Function,
    are_unique: bool,
) -> list[Value]:
    """Return the tables after each new row i is combined into the row `row_numbers[i]`.

    There are three ways, of which the first that fits is used. ScatterElements combines by itself if the
    opset has a reduction for the body. If no row is named twice, the body is applied to all old and new rows
    at once. Otherwise an update must see the result of those before it, so a Loop applies one at a time.
    """
    reduction = _REDUCTIONS.get(combiner_of(body) or "")
    if reduction is not None and b.reaches(reduction.opset, "a scatter in one op"):
        return [_put_rows(b, tables[0], row_numbers, new_rows[0], reduction.name)]

    def apply_at_once(numbers: Value, before: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
        old_rows = [b.gather(table, numbers) for table in before]
        combined = apply_body(b, body, [*old_rows, *rows])
        return [_put_rows(b, table, numbers, result) for table, result in zip(before, combined)]

    if are_unique or row_numbers.shape == (1,):
        return apply_at_once(row_numbers, tables, new_rows)

    def step(i: Value, *before: Value) -> list[Value | None]:
        index = b.vector([i])
        number = b.gather(row_numbers, index)
        return [None, *apply_at_once(number, before, [b.gather(rows, index) for rows in new_rows])]

    way_out = "" if reduction is None else f"; from opset {reduction.opset} on it is one op"
    b.note(f"a scatter runs as a slow loop{way_out}")
    return b.loop(step, tables, count=b.dim(row_numbers, 0))


def _put_rows(
    b: Builder, table: Value, row_numbers: Value, rows: Value, reduction: str | None = None
) -> Value:
    """Write whole rows into a table with ScatterElements, or combine them with its rows by `reduction`."""
    if reduction and table.dtype in (BOOL, FLOAT16):  # ScatterElements does not combine these types
        wide = _put_rows(b, b.cast(table, FLOAT32), row_numbers, b.cast(rows, FLOAT32), reduction)
        return b.cast(wide, table.dtype)
    indices = b.expand(b.unsqueeze(row_numbers, range(1, table.rank)), b.shape(rows))
    result = b.op("ScatterElements", table, indices, rows, axis=0, reduction=reduction)
    if reduction in ("max", "min") and is_float(table.dtype):
        # In the source, the maximum with a NaN is NaN, which ONNX leaves undefined. Clip(x, 0, 0) keeps each
        # NaN and makes all else 0, so a second scatter that adds those gives the NaNs to put in.
        nans = _put_rows(b, b.op("Clip", table, 0, 0), row_numbers, b.op("Clip", rows, 0, 0), "add")
        return result + nans
    return result
