"""Determinants, inverses and linear systems. Where TensorFlow fails on a singular matrix, we divide by 0."""

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.formulas.complex_values import Complex, as_complex
from flow2onnx.formulas.elementwise import cases, equal, widened
from flow2onnx.formulas.matrices import (
    column_numbers,
    diagonal,
    first_columns,
    for_each_matrix,
    identity,
    row_numbers,
    transposed,
)
from flow2onnx.formulas.solvers import cholesky, lu_decomposition, triangular_solve
from flow2onnx.formulas.tridiagonal import tridiagonal_solve
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.translate.registry import tf_op


@tf_op("Lu")
def lu(b: Builder, x: Value) -> list[Value]:
    """Return the factors L and U in one matrix, and the order of the rows."""
    factors, order, _ = lu_decomposition(b, x)
    return [factors, order]


@tf_op("MatrixDeterminant")
def determinant(b: Builder, x: Value) -> Value:
    """Compute the determinant with ONNX's Det in float32, and as the product of the LU pivots in float64."""
    wide = widened(b, x)
    if wide.dtype == FLOAT32:
        return b.cast(b.op("Det", wide), x.dtype)
    factors, _, sign = lu_decomposition(b, x)
    return sign * b.reduce("Prod", diagonal(b, factors), [-1])


@tf_op("LogMatrixDeterminant")
def log_determinant(b: Builder, x: Value) -> list[Value]:
    """Return the determinant's sign, and the logarithm of its absolute value."""
    factors, _, sign = lu_decomposition(b, x)
    pivots = diagonal(b, factors)
    sign *= b.reduce("Prod", b.op("Sign", pivots), [-1])
    return [sign, b.reduce("Sum", b.op("Log", b.op("Abs", pivots)), [-1])]


@tf_op("MatrixTriangularSolve")
def solve_triangle(b: Builder, x: Value, right: Value, *, lower: bool, adjoint: bool) -> Value:
    return triangular_solve(b, x, right, lower=lower, adjoint=adjoint)


@tf_op("MatrixSolve")
def solve(b: Builder, x: Value, right: Value, *, adjoint: bool) -> Value:
    """Solve x @ result = right by Gaussian elimination.

    The right side is appended to `x` as further columns, so that the elimination changes both alike. What
    remains is a triangular system.
    """
    size = b.dim(x, -1)
    matrix = transposed(b, x) if adjoint else x
    augmented = widened(b, b.concat([matrix, right], -1))
    eliminated, _, _ = lu_decomposition(b, augmented)
    upper = first_columns(b, eliminated, size)
    new_right = b.slice(eliminated, [size], [END], [-1])
    result = triangular_solve(b, upper, new_right, lower=False, adjoint=False)
    return b.assume(b.cast(result, x.dtype), right.known_shape)


@tf_op("MatrixInverse")
def inverse(b: Builder, x: Value, *, adjoint: bool) -> Value:
    return solve(b, x, for_each_matrix(b, identity(b, b.dim(x, -1), x.dtype), x), adjoint=adjoint)


@tf_op("MatrixSolve", on=Complex)
def complex_solve(b: Builder, z: Complex, right: Complex, *, adjoint: bool) -> Complex:
    """Solve a complex system as a real one of twice the size.

    With the real parts of a vector stacked on its imaginary parts, A + iB acts as the real matrix [[A, -B],
    [B, A]]. The adjoint of A + iB acts as the transpose of that matrix.
    """
    blocks = [b.concat(pair, -1) for pair in ([z.real, -z.imag], [z.imag, z.real])]
    stacked = solve(b, b.concat(blocks, -2), b.concat(right.tensors(), -2), adjoint=adjoint)
    size = b.dim(z.real, -1)
    real, imag = (b.slice(stacked, [start], [start + size], [-2]) for start in (0, size))
    return Complex(b.assume(real, right.real.known_shape), b.assume(imag, right.real.known_shape))


@tf_op("MatrixInverse", on=Complex)
def complex_inverse(b: Builder, z: Complex, *, adjoint: bool) -> Complex:
    identities = for_each_matrix(b, identity(b, b.dim(z.real, -1), z.real.dtype), z.real)
    return complex_solve(b, z, as_complex(b, identities), adjoint=adjoint)


@tf_op("Cholesky")
def cholesky_factor(b: Builder, x: Value) -> Value:
    return cholesky(b, x)


def _tridiagonal(b: Builder, above: Value, middle: Value, below: Value) -> Value:
    """Build the dense matrix that has these three diagonals, each of which is given as [..., 1, n].

    Entry i of each diagonal belongs to row i. So the last entry of `above` and the first of `below` are
    unused.
    """
    bands = [transposed(b, band) for band in (above, middle, below)]
    offsets = column_numbers(b, middle) - row_numbers(b, bands[1])
    choices = ((equal(b, offsets, offset), band) for offset, band in zip((1, 0, -1), bands))
    return cases(b, *choices, otherwise=b.const(0, middle.dtype))


@tf_op("TridiagonalMatMul")
def tridiagonal_product(b: Builder, above: Value, middle: Value, below: Value, right: Value) -> Value:
    return _tridiagonal(b, above, middle, below) @ right


@tf_op("TridiagonalSolve")
def solve_tridiagonal(b: Builder, bands: Value, right: Value, *, partial_pivoting: bool) -> Value:
    """Solve a tridiagonal system. The rows of `bands` are the upper, the main and the lower diagonal."""
    above, middle, below = (b.gather(bands, i, -2) for i in range(3))
    return tridiagonal_solve(b, below, middle, above, right, pivoting=partial_pivoting)[0]
