"""Cholesky and LU decompositions, and triangular and tridiagonal systems: StableHLO's ops and LAPACK's.

When JAX exports for the CPU, it calls LAPACK's routines, such as trsm, with the prefix "s" for float32 and
"d" for float64. Their options are letters, which arrive as character codes. `formulas/` has the algorithms,
and the handlers here adapt their arguments and results.
"""

from flow2onnx.builder import Builder
from flow2onnx.formulas import solvers
from flow2onnx.formulas.elementwise import any_of, equal
from flow2onnx.formulas.matrices import (
    column_numbers,
    diagonal,
    first_columns,
    row_numbers,
    smaller_side,
    transposed,
)
from flow2onnx.formulas.tridiagonal import tridiagonal_solve
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT32
from flow2onnx.translate.registry import tf_op


@tf_op("stablehlo.cholesky")
def cholesky(b: Builder, x: Value, *, lower: bool = False) -> Value:
    """Return the lower or the upper Cholesky factor. The upper one is the transposed problem's lower one."""
    if lower:
        return solvers.cholesky(b, x)
    return transposed(b, solvers.cholesky(b, transposed(b, x)))


@tf_op("stablehlo.triangular_solve")
def triangular_solve(
    b: Builder, a: Value, right: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Value:
    """Solve `a @ x = right` for x, or `x @ a = right` if `left_side` is false. `a` is triangular.

    The second form is solved as its transpose, a^T @ x^T = right^T. With `unit_diagonal`, the diagonal of `a`
    counts as ones, whatever it holds.
    """
    if unit_diagonal:
        a = b.where(equal(b, row_numbers(b, a), column_numbers(b, a)), 1, a)
    is_transposed = transpose_a != "NO_TRANSPOSE"
    if left_side:
        return solvers.triangular_solve(b, a, right, lower=lower, adjoint=is_transposed)
    solution = solvers.triangular_solve(b, a, transposed(b, right), lower=lower, adjoint=not is_transposed)
    return transposed(b, solution)


@tf_op("custom_call.lapack_strsm_ffi", "custom_call.lapack_dtrsm_ffi")
def lapack_triangular_solve(
    b: Builder,
    a: Value,
    right: Value,
    alpha: Value | None = None,
    *,
    side: int,
    uplo: int,
    trans_x: int,
    diag: int,
) -> Value:
    """Translate LAPACK's trsm, which is a triangular solve whose right side may be scaled by `alpha`."""
    return triangular_solve(
        b,
        a,
        right if alpha is None else right * alpha,
        left_side=chr(side) == "L",
        lower=chr(uplo) == "L",
        unit_diagonal=chr(diag) == "U",
        transpose_a="NO_TRANSPOSE" if chr(trans_x) == "N" else "TRANSPOSE",
    )


@tf_op("custom_call.lapack_spotrf_ffi", "custom_call.lapack_dpotrf_ffi")
def lapack_cholesky(b: Builder, x: Value, *, uplo: int) -> list[Value]:
    """Translate LAPACK's potrf. Return the Cholesky factor, and a status that is 0 for success and else 1.

    LAPACK works in place, so the triangle that the factor does not use keeps the entries of `x`.
    """
    lower = chr(uplo) == "L"
    factor = cholesky(b, x, lower=lower)
    rows, columns = row_numbers(b, x), column_numbers(b, x)
    has_failed = any_of(b, ~(diagonal(b, factor) > 0), [-1])  # unlike `<= 0`, this is true for a NaN
    is_in_factor = rows >= columns if lower else rows <= columns
    return [b.where(is_in_factor, factor, x), b.cast(has_failed, INT32)]


@tf_op("custom_call.lapack_sgetrf_ffi", "custom_call.lapack_dgetrf_ffi")
def lapack_lu(b: Builder, x: Value) -> list[Value]:
    """Translate LAPACK's getrf. Return the LU factors, the row swaps, and a status that is 1 if singular."""
    factors, order, _ = solvers.lu_decomposition(b, x)
    count = smaller_side(b, x)
    swaps = first_columns(b, b.assume(_swaps_that_give(b, order, count), order.shape), count)
    is_singular = any_of(b, equal(b, first_columns(b, diagonal(b, factors), count), 0), [-1])
    return [factors, b.cast(swaps, INT32), b.cast(is_singular, INT32)]


@tf_op("custom_call.lapack_sgtsv_ffi", "custom_call.lapack_dgtsv_ffi")
def lapack_tridiagonal_solve(
    b: Builder, below: Value, middle: Value, above: Value, right: Value
) -> list[Value]:
    """Translate LAPACK's gtsv. Its last results are the solution, and a status that is 1 if singular.

    The first three are what LAPACK has left of the diagonals, which nothing reads.
    """
    solution, is_singular = tridiagonal_solve(b, below, middle, above, right)
    return [below, middle, above, solution, b.cast(is_singular, INT32)]


def _swaps_that_give(b: Builder, order: Value, count: Value) -> Value:
    """Turn the final order of the rows into LAPACK's pivots: the row that step k swaps with row k, from 1.

    A Loop replays `count` swaps. Step k looks up where the row that belongs at k is by then. For the order
    [2, 0, 1], the rows go from [0, 1, 2] to [2, 1, 0] and then [2, 0, 1], and the pivots are [3, 3, 3].
    """
    places = b.range(b.dim(order, -1))

    def step(k: Value, rows: Value, swaps: Value) -> list[Value | None]:
        is_wanted = equal(b, rows, b.gather(order, b.vector([k]), -1))
        found_at = b.op("ArgMax", b.cast(is_wanted, INT32), axis=-1)
        rows = b.where(is_wanted, b.gather(rows, b.vector([k]), -1), rows)
        is_this_place = equal(b, places, k)
        rows = b.where(is_this_place, -1, rows)  # this place is settled, and -1 matches no later step
        return [None, rows, b.where(is_this_place, found_at + 1, swaps)]

    # The swaps start as `order` only for its shape and type. The first `count` are overwritten.
    _, swaps = b.loop(step, [b.expand(places, b.shape(order)), order], count=count)
    return swaps
