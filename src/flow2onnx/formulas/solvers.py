"""LU and Cholesky decompositions and triangular systems, none of which ONNX has an op for.

Each is the textbook algorithm with one step per column, on a batch of matrices [..., n, n]. A step updates
the whole matrix, with masks for the entries that change. A singular matrix raises no error.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.elementwise import any_of, cases, equal, widened
from flow2onnx.formulas.matrices import (
    column,
    column_numbers,
    diagonal,
    for_each_matrix,
    repeat,
    row,
    row_numbers,
    smaller_side,
    transposed,
)
from flow2onnx.ir import Value


def lu_decomposition(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Run Gaussian elimination with partial pivoting.

    Return the factors, the order of the rows, and its sign.

    The factors L and U share one matrix: U is on and above the diagonal, and L below it, without its diagonal
    of ones. Then `x[order]` is L @ U. The sign is -1 after an odd number of row swaps, and otherwise 1.
    `x` need not be square. More columns than rows carry the right side of a linear system along.

    For example, [[1, 2], [2, 6]] gives the factors [[2, 6], [0.5, -1]], the order [1, 0] and the sign -1.
    """
    rows, columns = row_numbers(b, x), column_numbers(b, x)

    def eliminate_column(k: Value, x: Value, order: Value, sign: Value) -> list[Value]:
        # Swap row k with the row, from k on, that has the largest entry in column k.
        pivot_row = b.op("ArgMax", b.where(rows < k, -1, b.op("Abs", column(b, x, k))), axis=-2)
        swap = b.where(equal(b, rows, k), pivot_row, b.where(equal(b, rows, pivot_row), k, rows))
        x = b.op("GatherElements", x, b.expand(swap, b.shape(x)), axis=-2)
        order = b.op("GatherElements", order, b.expand(swap, b.shape(order)), axis=-2)
        # Subtract a multiple of row k from each row below it, and store that multiple in column k.
        pivot = column(b, row(b, x, k), k)
        multiples = column(b, x, k) / b.where(equal(b, pivot, 0), 1, pivot)
        eliminated = b.where(equal(b, columns, k), multiples, x - multiples * row(b, x, k))
        x = b.where((rows > k) & (columns >= k), eliminated, x)
        return [x, order, b.where(pivot_row > k, -sign, sign)]

    one = b.const(1, x.dtype)
    first_order = for_each_matrix(b, rows, x)
    first_sign = for_each_matrix(b, one, x)
    factors, order, sign = repeat(b, smaller_side(b, x), eliminate_column, x, first_order, first_sign)
    return factors, b.squeeze(order, [-1]), b.squeeze(sign, [-2, -1])


def triangular_solve(b: Builder, matrix: Value, right: Value, *, lower: bool, adjoint: bool) -> Value:
    """Solve `matrix @ result = right` by substitution. With `adjoint`, the matrix is transposed first.

    `lower` says which triangle of the given matrix counts; the other has no effect on the result. Each step
    solves one row, and subtracts its share from the rows that are still unsolved.
    """
    if adjoint:
        matrix = transposed(b, matrix)
    goes_down = lower != adjoint
    size = b.dim(matrix, -2)
    rows = row_numbers(b, matrix)

    def solve_row(index: Value, rest: Value) -> list[Value]:
        k = index if goes_down else size - 1 - index
        weights = column(b, matrix, k)
        solved = row(b, rest, k) / row(b, weights, k)
        is_unsolved = rows > k if goes_down else rows < k
        return [cases(b, (equal(b, rows, k), solved), (is_unsolved, rest - weights * solved), otherwise=rest)]

    return repeat(b, size, solve_row, for_each_matrix(b, right, matrix))[0]


def cholesky(b: Builder, x: Value) -> Value:
    """Return the lower triangular L for which L @ L^T is `x`. Only the lower triangle of `x` counts.

    Step k makes column k of L, and subtracts that column's outer product from the columns after it. A matrix
    that is not positive definite gives NaN in the whole lower triangle.
    """
    rows, columns = row_numbers(b, x), column_numbers(b, x)

    def factor_column(k: Value, x: Value) -> list[Value]:
        entries = column(b, x, k)
        factor = entries / b.op("Sqrt", row(b, entries, k))
        rest = x - factor * transposed(b, factor)
        return [cases(b, (equal(b, columns, k), factor), (columns > k, rest), otherwise=x)]

    result = repeat(b, b.dim(x, -1), factor_column, widened(b, x))[0]
    has_failed = b.unsqueeze(any_of(b, b.op("IsNaN", diagonal(b, result)), [-1]), [-2, -1])
    return b.cast(cases(b, (rows < columns, 0), (has_failed, np.nan), otherwise=result), x.dtype)
