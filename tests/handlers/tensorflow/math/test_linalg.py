import numpy as np
import tensorflow as tf

from flow2onnx.targets import ONNXRUNTIME
from flow2onnx.translate.translator import translate
from oracle import Fixed, Row, noise, table

linalg = tf.linalg
SMALL, LARGE = noise(2, 3, 3), noise(6, 6, dtype=np.float64)
NEEDS_PIVOTS = np.float32([[[0, 1, 2], [1, 0, 3], [4, -3, 8]], [[0, 0, 1], [0, 2, 0], [3, 0, 0]]])
SINGULAR = np.float32([[[1, 2, 3], [2, 4, 6], [0, 0, 0]], np.zeros((3, 3))])
WITH_NAN = np.where(np.arange(18).reshape(2, 3, 3) == 4, np.nan, SMALL)
TALL, WIDE = noise(2, 5, 3), noise(2, 2, 5)
OTHERS = [[NEEDS_PIVOTS], [noise(1, 1, 1)], [noise(0, 2, 2)]]
BOTH = (False, True)


def determinants(x):
    return [linalg.det(x), *linalg.slogdet(x)]


def triangular(x, y):
    return [linalg.triangular_solve(x, y, lower, adjoint) for lower in BOTH for adjoint in BOTH]


def singular_vectors(x):
    """What does not depend on their signs."""
    values, u, v = linalg.svd(x)
    _, *full = linalg.svd(x, full_matrices=True)
    return [(u * values[..., None, :]) @ linalg.adjoint(v), *(tf.matmul(y, y, True) for y in (u, v, *full))]


def eigenvectors(x):
    values, vectors = linalg.eigh(x)
    return values, tf.abs(vectors), linalg.eigvalsh(x)


ROWS = [
    Row("determinants", determinants, SMALL, more=[*OTHERS, [SINGULAR]]),
    Row("determinants_float64", determinants, LARGE, more=[[np.float64(SINGULAR[0])]], tolerance=1e-12),
    Row("lu", linalg.lu, SMALL, more=OTHERS),
    Row("inverse", lambda x: [linalg.inv(x), linalg.inv(x, adjoint=True)], SMALL, more=OTHERS),
    Row("inverse_float64", linalg.inv, LARGE, tolerance=1e-12),
    Row("small_inverse_needs_no_loop", linalg.inv, Fixed(SMALL, [None, 3, 3]), counts={"Loop": 0}),
    Row("solve", lambda x, y: [linalg.solve(x, y, flag) for flag in BOTH], NEEDS_PIVOTS, noise(2, 3, 4)),
    Row("triangular_solve", triangular, SMALL, noise(3, 2)),
    Row(
        "cholesky",
        lambda x: linalg.band_part(linalg.cholesky(x), -1, 0),
        SMALL + 5 * np.eye(3, dtype=np.float32),
        more=[[NEEDS_PIVOTS]],
    ),
    Row("cholesky_float64", linalg.cholesky, LARGE @ LARGE.T, tolerance=1e-12),
    Row(
        "tridiagonal",
        lambda x, y: [linalg.tridiagonal_matmul(x, y), linalg.tridiagonal_solve(x, y)],
        Fixed(noise(2, 3, 5)),
        TALL,
    ),
    Row(
        "tridiagonal_of_any_size",
        lambda x, y: [linalg.tridiagonal_solve(x, y, partial_pivoting=flag) for flag in BOTH],
        Fixed(noise(2, 3, 5), [None, 3, None]),
        TALL,
        more=[[noise(2, 3, size), noise(2, size, 1)] for size in (0, 1)] + [[0 * SMALL, SMALL]],
    ),
    Row("general_eigenvalues", lambda x: tf.abs(linalg.eigvals(x)), SMALL, refused="tf.linalg.eigh"),
    Row("exponential", linalg.expm, SMALL),
    Row(
        "qr",
        lambda x: [linalg.qr(x, full) for full in BOTH],
        TALL,
        more=[[WIDE], [WITH_NAN], [-NEEDS_PIVOTS], *OTHERS],
    ),
    Row(
        "singular_values",
        lambda x: linalg.svd(x, compute_uv=False),
        TALL,
        more=[[WIDE], [SINGULAR], [WITH_NAN], *OTHERS],
    ),
    Row("singular_vectors", singular_vectors, TALL, more=[[WIDE], [SINGULAR]]),
    Row("pseudo_inverse", lambda x: [linalg.pinv(x), linalg.matrix_rank(x)], SINGULAR, more=[[TALL], [WIDE]]),
    Row("eigenvectors", eigenvectors, LARGE, more=[[np.float64([[0, 9], [1, 0]])]], tolerance=1e-12),
    Row(
        "least_squares",
        lambda x, y: [
            linalg.lstsq(x, y, fast=False),
            tf.raw_ops.MatrixSolveLs(matrix=x, rhs=y, l2_regularizer=np.float64(0.5)),
        ],
        TALL,
        noise(2, 5, 2),
        more=[[WIDE, noise(2, 2, 1)], [SINGULAR, SMALL]],
    ),
]

test_rows = table(ROWS)


def test_free_signs_are_told():
    notes = lambda function: (
        translate(Row("svd", function, TALL).source(False)[1], 18, ONNXRUNTIME).model.notes
    )
    assert "opposite sign" in notes(linalg.svd)[0]
    assert notes(lambda x: linalg.svd(x, compute_uv=False)) == []
