"""The QR decomposition by Householder's reflections, on a batch of float64 matrices [..., rows, columns].

Reflection k makes column k zero below the diagonal, and is the matrix I - tau * v @ v^T. Its normal vector v
is 0 above row k and 1 in it. After all reflections the matrix is R, and their product is Q.

As in LAPACK, the result is *packed*: one matrix has R on and above its diagonal, and below it the rest of
each v. The scales tau come as a vector. The signs are those of LAPACK. TensorFlow's are the same, except that
it treats -0 as 0.
"""

from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.formulas.elementwise import any_of, equal, has_sign_bit
from flow2onnx.formulas.matrices import (
    column,
    column_numbers,
    column_sums,
    first_columns,
    for_each_matrix,
    repeat,
    row,
    row_numbers,
    smaller_side,
    without_scale,
)
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT64


def _reflected(b: Builder, x: Value, k: Value, stored: Value, tau: Value) -> Value:
    """Apply reflection k to the columns of `x` from k on. `stored` is column k of the packed matrix.

    The entries that it cannot change are not computed, so that they take no NaN from it.
    """
    rows = row_numbers(b, x)
    normal = b.where(rows > k, stored, b.cast(equal(b, rows, k), FLOAT64))
    is_changed = (rows >= k) & (column_numbers(b, x) >= k) & ~equal(b, tau, 0)
    return b.where(is_changed, x - normal * (tau * column_sums(b, normal * b.where(rows < k, 0, x))), x)


def _reduce_column(b: Builder, k: Value, x: Value, taus: Value) -> list[Value]:
    """Find reflection k, store it in column k and in `taus`, and apply it to the later columns.

    A column that is already 0 below the diagonal is not reflected.
    """
    rows, columns = row_numbers(b, x), column_numbers(b, x)
    entries = column(b, x, k)
    head = row(b, entries, k)  # the entry on the diagonal
    is_reflected = b.unsqueeze(any_of(b, (rows > k) & ~equal(b, entries, 0), [-2]), [-1])
    scaled, scale = without_scale(b, b.where(rows < k, 0, entries), [-2])
    length = b.op("Sqrt", column_sums(b, scaled * scaled)) * scale
    # The new head has the opposite sign of the old one, so that nothing cancels in their difference.
    new_head = b.where(has_sign_bit(b, head), length, -length)
    tau = b.where(is_reflected, (new_head - head) / new_head, 0)
    stored = b.where(rows > k, entries / (head - new_head), new_head)
    stored = b.where(is_reflected & (rows >= k), stored, entries)
    is_this_column = equal(b, columns, k)
    x = b.where(is_this_column, stored, _reflected(b, x, k, stored, tau))
    return [x, b.where(is_this_column, tau, taus)]


def packed_qr(b: Builder, x: Value) -> tuple[Value, Value]:
    """Return the packed decomposition of `x`, and the scales of its reflections."""
    count = smaller_side(b, x)
    zeros = b.expand(b.const(0, FLOAT64), [*b.dims(x)[:-2], 1, b.dim(x, -1)])
    packed, taus = repeat(b, count, partial(_reduce_column, b), x, zeros)
    return packed, first_columns(b, b.squeeze(taus, [-2]), count)


def columns_of_q(b: Builder, packed: Value, taus: Value, count: Value) -> Value:
    """Return the first `count` columns of Q, by reflecting those of the identity, last reflection first."""
    reflections = b.dim(taus, -1)
    taus = b.unsqueeze(taus, [-2])

    def reflect(index: Value, q: Value) -> list[Value]:
        k = reflections - 1 - index
        return [_reflected(b, q, k, column(b, packed, k), column(b, taus, k))]

    ones = b.cast(equal(b, row_numbers(b, packed), b.range(count)), FLOAT64)
    return repeat(b, reflections, reflect, for_each_matrix(b, ones, packed))[0]
