"""QR, singular values, the eigenvalues of a symmetric matrix, and least squares, computed in float64.

`formulas/householder.py` and `formulas/jacobi.py` have the algorithms. Each handler works on a batch of
matrices [..., rows, columns].
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas import householder, jacobi
from flow2onnx.formulas.elementwise import any_of, equal
from flow2onnx.formulas.matrices import column_numbers, column_sums, row_numbers, smaller_side, transposed
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT64
from flow2onnx.translate.registry import tf_op


@tf_op("Qr")
def qr(b: Builder, x: Value, *, full_matrices: bool) -> list[Value]:
    """Return Q and R.

    Unlike LAPACK, TensorFlow chooses its signs as if a -0 were 0, and lets a NaN spoil all of a reduced Q.
    """
    wide = b.cast(x, FLOAT64)
    packed, taus = householder.packed_qr(b, b.where(equal(b, wide, 0), 0, wide))
    count = b.dim(x, -2) if full_matrices else smaller_side(b, x)
    q = householder.columns_of_q(b, packed, taus, count)
    if not full_matrices:
        q = b.where(b.unsqueeze(any_of(b, b.op("IsNaN", taus), [-1]), [-2, -1]), np.nan, q)
    r = b.slice(b.where(row_numbers(b, x) > column_numbers(b, x), 0, packed), [0], [count], [-2])
    return [b.cast(q, x.dtype), b.cast(r, x.dtype)]


@tf_op("Svd")
def svd(b: Builder, x: Value, *, compute_uv: bool, full_matrices: bool) -> list[Value]:
    """Return the singular values in descending order, and with `compute_uv` also U and V."""
    wide = b.cast(x, FLOAT64)
    if not compute_uv:
        return [b.cast(jacobi.singular_values(b, wide), x.dtype)]
    return [b.cast(each, x.dtype) for each in jacobi.svd(b, wide, full_matrices=full_matrices)]


@tf_op("SelfAdjointEigV2")
def eigenvalues(b: Builder, x: Value, *, compute_v: bool) -> list[Value]:
    """Return a symmetric matrix's eigenvalues in ascending order, and with `compute_v` its eigenvectors."""
    results = jacobi.eigh(b, b.cast(x, FLOAT64), uses_vectors=compute_v)
    return [b.cast(each, x.dtype) for each in results[: 1 + compute_v]]


@tf_op("MatrixSolveLs")
def least_squares(b: Builder, x: Value, right: Value, damping: Value, *, fast: bool) -> Value:
    """Solve x @ result = right in the sense of least squares. Of several solutions, return the shortest.

    With orthogonal columns W = x @ V, the solution is V @ diag(1 / s^2) @ W.T @ right, where s are the
    singular values. One that is no more than rounding noise is left out. As in TensorFlow, `damping` is added
    to s^2 only if `fast` is set.
    """
    orthogonal, v = jacobi.orthogonalized(b, b.cast(x, FLOAT64))
    squares = column_sums(b, orthogonal * orthogonal)
    rounding = b.cast(smaller_side(b, x), FLOAT64) * float(np.finfo(x.dtype).eps)
    is_noise = squares <= b.reduce("Max", squares, [-1], keepdims=True) * rounding * rounding
    weights = b.where(is_noise, 0, 1 / (squares + damping if fast else squares))
    return b.cast((v * weights) @ (transposed(b, orthogonal) @ b.cast(right, FLOAT64)), x.dtype)
