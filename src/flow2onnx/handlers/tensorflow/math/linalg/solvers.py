"""Determinants, inverses and linear systems. Where TensorFlow fails on a singular matrix, we divide by 0."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.builder.formulas import widened
from flow2onnx.handlers.tensorflow.math.common import any_of, cases, equal
from flow2onnx.handlers.tensorflow.math.complex_values import Complex, as_complex
from flow2onnx.handlers.tensorflow.math.linalg.grid import (
    column,
    column_numbers,
    diagonal,
    first_columns,
    for_each_matrix,
    identity,
    repeat,
    row,
    row_numbers,
)
from flow2onnx.handlers.tensorflow.math.products import transposed
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.translate.registry import tf_op


def _eliminated(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Gauss's elimination with the largest pivots: L and U in one, the order of the rows, and its sign."""
    rows, columns = row_numbers(b, x), column_numbers(b, x)

    def step(k: Value, x: Value, order: Value, sign: Value) -> list[Value]:
        best = b.op("ArgMax", b.where(rows < k, -1, b.op("Abs", column(b, x, k))), axis=-2)
        swap = b.where(equal(b, rows, k), best, b.where(equal(b, rows, best), k, rows))
        x, order = (b.op("GatherElements", y, b.expand(swap, b.shape(y)), axis=-2) for y in (x, order))
        pivot = column(b, row(b, x, k), k)
        factors = column(b, x, k) / b.where(equal(b, pivot, 0), 1, pivot)
        below = b.where(equal(b, columns, k), factors, x - factors * row(b, x, k))
        return [b.where((rows > k) & (columns >= k), below, x), order, b.where(best > k, -sign, sign)]

    starts = (for_each_matrix(b, start, x) for start in (rows, b.const(1, x.dtype)))
    result, order, sign = repeat(b, b.dim(x, -2), step, x, *starts)
    return result, b.squeeze(order, [-1]), b.squeeze(sign, [-2, -1])


@tf_op("Lu")
def lu(b: Builder, x: Value) -> list[Value]:
    return list(_eliminated(b, x)[:2])


@tf_op("MatrixDeterminant")
def determinant(b: Builder, x: Value) -> Value:
    wide = widened(b, x)
    if wide.dtype == FLOAT32:
        return b.cast(b.op("Det", wide), x.dtype)
    factors, _, sign = _eliminated(b, x)
    return sign * b.reduce("Prod", diagonal(b, factors), [-1])


@tf_op("LogMatrixDeterminant")
def log_determinant(b: Builder, x: Value) -> list[Value]:
    factors, _, sign = _eliminated(b, x)
    pivots = diagonal(b, factors)
    sign *= b.reduce("Prod", b.op("Sign", pivots), [-1])
    return [sign, b.reduce("Sum", b.op("Log", b.op("Abs", pivots)), [-1])]


@tf_op("MatrixTriangularSolve")
def triangular_solve(b: Builder, x: Value, right: Value, *, lower: bool, adjoint: bool) -> Value:
    """The other triangle is never read."""
    x, goes_down = transposed(b, x) if adjoint else x, lower != adjoint
    size, rows = b.dim(x, -2), row_numbers(b, x)

    def step(index: Value, rest: Value) -> list[Value]:
        k = index if goes_down else size - 1 - index
        weights = column(b, x, k)
        known = row(b, rest, k) / row(b, weights, k)
        is_open = rows > k if goes_down else rows < k
        return [cases(b, (equal(b, rows, k), known), (is_open, rest - weights * known), otherwise=rest)]

    return repeat(b, size, step, for_each_matrix(b, right, x))[0]


@tf_op("MatrixSolve")
def solve(b: Builder, x: Value, right: Value, *, adjoint: bool) -> Value:
    size = b.dim(x, -1)
    both = _eliminated(b, widened(b, b.concat([transposed(b, x) if adjoint else x, right], -1)))[0]
    upper, rest = first_columns(b, both, size), b.slice(both, [size], [END], [-1])
    result = triangular_solve(b, upper, rest, lower=False, adjoint=False)
    return b.assume(b.cast(result, x.dtype), right.known_shape)


@tf_op("MatrixInverse")
def inverse(b: Builder, x: Value, *, adjoint: bool) -> Value:
    return solve(b, x, for_each_matrix(b, identity(b, b.dim(x, -1), x.dtype), x), adjoint=adjoint)


@tf_op("MatrixSolve", on=Complex)
def complex_solve(b: Builder, z: Complex, right: Complex, *, adjoint: bool) -> Complex:
    """A + iB acts on stacked parts as the real matrix [[A, -B], [B, A]], and its adjoint as the transpose."""
    blocks = [b.concat(pair, -1) for pair in ([z.real, -z.imag], [z.imag, z.real])]
    both = solve(b, b.concat(blocks, -2), b.concat(right.tensors(), -2), adjoint=adjoint)
    size = b.dim(z.real, -1)
    real, imag = (b.slice(both, [start], [start + size], [-2]) for start in (0, size))
    return Complex(b.assume(real, right.real.known_shape), b.assume(imag, right.real.known_shape))


@tf_op("MatrixInverse", on=Complex)
def complex_inverse(b: Builder, z: Complex, *, adjoint: bool) -> Complex:
    ones = for_each_matrix(b, identity(b, b.dim(z.real, -1), z.real.dtype), z.real)
    return complex_solve(b, z, as_complex(b, ones), adjoint=adjoint)


@tf_op("Cholesky")
def cholesky(b: Builder, x: Value) -> Value:
    """Only the lower triangle is read. A matrix that is not positive definite gives NaN."""
    rows, columns = row_numbers(b, x), column_numbers(b, x)

    def step(k: Value, x: Value) -> list[Value]:
        entries = column(b, x, k)
        factor = entries / b.op("Sqrt", row(b, entries, k))
        rest = x - factor * transposed(b, factor)
        return [cases(b, (equal(b, columns, k), factor), (columns > k, rest), otherwise=x)]

    result = repeat(b, b.dim(x, -1), step, widened(b, x))[0]
    has_failed = b.unsqueeze(any_of(b, b.op("IsNaN", diagonal(b, result)), [-1]), [-2, -1])
    return b.cast(cases(b, (rows < columns, 0), (has_failed, np.nan), otherwise=result), x.dtype)


def _tridiagonal(b: Builder, above: Value, middle: Value, below: Value) -> Value:
    """The matrix of three diagonals, which come as rows with an entry for each of its rows."""
    bands = [transposed(b, band) for band in (above, middle, below)]
    offsets = column_numbers(b, middle) - row_numbers(b, bands[1])
    choices = ((equal(b, offsets, offset), band) for offset, band in zip((1, 0, -1), bands))
    return cases(b, *choices, otherwise=b.const(0, middle.dtype))


@tf_op("TridiagonalMatMul")
def tridiagonal_product(b: Builder, above: Value, middle: Value, below: Value, right: Value) -> Value:
    return _tridiagonal(b, above, middle, below) @ right


@tf_op("TridiagonalSolve")
def tridiagonal_solve(b: Builder, bands: Value, right: Value, *, partial_pivoting: bool) -> Value:
    return solve(b, _tridiagonal(b, *(row(b, bands, b.const(i)) for i in range(3))), right, adjoint=False)
