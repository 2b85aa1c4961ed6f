"""Singular values and the eigenvalues of a symmetric matrix, on a batch of float64 matrices.

Both rest on Jacobi's one-sided method, which rotates the columns of a matrix until they are orthogonal.

A singular vector or an eigenvector is defined only up to its sign. In LAPACK and in TensorFlow that sign
follows from how many iterations they happen to take, so no formula can give theirs. A matrix that has a NaN
or an infinity gives NaN for all its values and vectors.
"""

from flow2onnx.builder import Builder
from flow2onnx.formulas.elementwise import any_of, equal
from flow2onnx.formulas.householder import columns_of_q, packed_qr
from flow2onnx.formulas.matrices import (
    column_numbers,
    column_sums,
    diagonal,
    first_columns,
    for_each_matrix,
    identity,
    repeat,
    row_numbers,
    smaller_side,
    transposed,
    without_scale,
)
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT64

_MOST_SWEEPS = 40  # of Jacobi's method, which ends earlier once it has converged
_PRECISION = 1e-15  # two columns count as orthogonal if the cosine of their angle is below this


def orthogonalized(b: Builder, x: Value) -> tuple[Value, Value]:
    """Return x @ v and v, where v is a rotation that makes the columns of x @ v orthogonal.

    This is Jacobi's one-sided method. Rotating two columns in their plane makes them orthogonal, but disturbs
    their angles with the others a little. So a sweep rotates every pair once, and sweeps are repeated until
    one finds nothing to rotate.

    Each step of a sweep rotates many pairs at once: in step t, column i is paired with column t - i, modulo
    their number. For four columns:

        step 0: (1, 3)    step 1: (0, 1), (2, 3)    step 2: (0, 2)    step 3: (0, 3), (1, 2)
    """
    count, columns = b.dim(x, -1), column_numbers(b, x)
    # A dot product below this is rounding noise. Without it, columns near 0 would be rotated in every sweep.
    negligible = b.reduce("Sum", x * x, [-2, -1], keepdims=True) * _PRECISION**2

    def rotate(step: Value, x: Value, v: Value, has_rotated: Value) -> list[Value]:
        """Make each column orthogonal to its partner of this step, by the smallest angle that does so."""
        partners = (step + count - columns) % count
        partner_columns = b.gather(x, partners, -1)
        squares = column_sums(b, x * x)
        dot = column_sums(b, x * partner_columns)
        partner_squares = b.gather(squares, partners, -1)
        is_skew = b.op("Abs", dot) > b.op("Sqrt", squares * partner_squares) * _PRECISION + negligible
        is_skew &= ~equal(b, columns, partners)
        gap = (partner_squares - squares) / 2
        # The two columns of a pair need opposite signs. If they are equally long, their order decides.
        sign = b.where(equal(b, gap, 0), b.cast(b.op("Sign", partners - columns), FLOAT64), b.op("Sign", gap))
        tangent = b.where(is_skew, dot / (gap + sign * b.op("Sqrt", gap * gap + dot * dot)), 0)
        secant = b.op("Sqrt", 1 + tangent * tangent)
        rotated = [(y - tangent * b.gather(y, partners, -1)) / secant for y in (x, v)]
        return [*rotated, has_rotated | any_of(b, is_skew)]

    def sweep(_: Value, x: Value, v: Value) -> list[Value]:
        x, v, has_rotated = repeat(b, count, rotate, x, v, b.const(False))
        return [has_rotated, x, v]

    start = for_each_matrix(b, identity(b, count, FLOAT64), x)
    result, v = b.loop(sweep, [x, start], count=b.const(_MOST_SWEEPS))
    return result, v


def _sorted_by_length(b: Builder, x: Value, *others: Value, largest: bool) -> list[Value]:
    """Sort the columns of `x` by length. Return the lengths, and `others` with columns in that order."""
    lengths = b.op("Sqrt", b.reduce("Sum", x * x, [-2]))
    lengths, order = b.ops("TopK", 2, lengths, b.vector([b.dim(x, -1)]), largest=largest)
    order = b.unsqueeze(order, [-2])
    return [lengths, *(b.op("GatherElements", y, b.expand(order, b.shape(y)), axis=-1) for y in others)]


def _note_free_signs(b: Builder, vectors: str) -> None:
    """Tell the user that these vectors are not unique."""
    b.note(
        f"{vectors} may have the opposite sign of the source's, or another basis where values are equal,"
        " which is as valid"
    )


def _unless_undefined(b: Builder, vectors: Value, scale: Value) -> Value:
    """Return the vectors, or NaN for a matrix whose scale is infinite or NaN."""
    return b.where(scale < float("inf"), vectors, float("nan"))


def _is_known_to_be_wide(x: Value) -> bool:
    rows, columns = x.shape[-2:]
    return isinstance(rows, int) and isinstance(columns, int) and rows < columns


def singular_values(b: Builder, x: Value) -> Value:
    """Return the singular values in descending order: the lengths of the columns once they are orthogonal."""
    scaled, scale = without_scale(b, transposed(b, x) if _is_known_to_be_wide(x) else x, [-2, -1])
    (lengths,) = _sorted_by_length(b, orthogonalized(b, scaled)[0], largest=True)
    return first_columns(b, lengths, smaller_side(b, x)) * b.squeeze(scale, [-1])


def svd(b: Builder, x: Value, *, full_matrices: bool) -> tuple[Value, Value, Value]:
    """Return the singular values s in descending order, and U and V, so that `x` is U @ diag(s) @ V^T.

    Once the columns of x @ V are orthogonal, their lengths are the singular values, and their directions are
    U. Those directions are taken from a QR decomposition, which also finds the ones that belong to a singular
    value of 0. Where it flips a direction, the column of V is flipped too.
    """
    if _is_known_to_be_wide(x):  # The work grows with the square of the number of columns.
        values, v, u = svd(b, transposed(b, x), full_matrices=full_matrices)
        return values, u, v
    _note_free_signs(b, "singular vectors")
    count = smaller_side(b, x)
    scaled, scale = without_scale(b, x, [-2, -1])
    orthogonal, v = orthogonalized(b, scaled)
    lengths, orthogonal, v = _sorted_by_length(b, orthogonal, orthogonal, v, largest=True)
    packed, taus = packed_qr(b, orthogonal)
    u = columns_of_q(b, packed, taus, b.dim(x, -2) if full_matrices else count)
    v = b.where(b.unsqueeze(diagonal(b, packed), [-2]) < 0, -v, v)
    v = v if full_matrices else first_columns(b, v, count)
    values = first_columns(b, lengths, count) * b.squeeze(scale, [-1])
    return values, _unless_undefined(b, u, scale), _unless_undefined(b, v, scale)


def eigh(b: Builder, x: Value, *, uses_vectors: bool) -> tuple[Value, Value]:
    """Return the eigenvalues in ascending order and the eigenvectors. Only the lower triangle of `x` counts.

    Adding a multiple of the identity shifts all eigenvalues and keeps the vectors. Once none is negative, the
    eigenvalues are the singular values. Twice the Frobenius norm is shift enough.

    The vectors are always returned. `uses_vectors` only decides whether the user is told about their signs.
    """
    if uses_vectors:
        _note_free_signs(b, "eigenvectors")
    symmetric = b.where(row_numbers(b, x) < column_numbers(b, x), transposed(b, x), x)
    scaled, scale = without_scale(b, symmetric, [-2, -1])
    shift = b.op("Sqrt", b.reduce("Sum", scaled * scaled, [-2, -1], keepdims=True)) * 2
    orthogonal, v = orthogonalized(b, scaled + shift * identity(b, b.dim(x, -1), FLOAT64))
    lengths, v = _sorted_by_length(b, orthogonal, v, largest=False)
    return (lengths - b.squeeze(shift, [-1])) * b.squeeze(scale, [-1]), _unless_undefined(b, v, scale)
