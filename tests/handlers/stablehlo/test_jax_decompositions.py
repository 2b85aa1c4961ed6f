import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flow2onnx.readers.stablehlo.reader import read_jax_function
from flow2onnx.targets import ONNXRUNTIME
from flow2onnx.translate.translator import translate
from jax_oracle import JaxRow, jax_table
from oracle import noise


def awkward(rows, columns):
    """A batch of an ordinary matrix, one with a column of zeros, one of only zeros, and one with a NaN."""
    x = noise(4, rows, columns)
    x[1, :, 1], x[2], x[3, 1, 1] = 0, 0, np.nan
    return x


def singular_vectors(x):
    """What does not depend on their signs."""
    u, values, vt = jnp.linalg.svd(x, full_matrices=False)
    return values, (u * values[..., None, :]) @ vt, u.mT @ u, vt @ vt.mT


def full_singular_vectors(x):
    u, values, vt = jnp.linalg.svd(x)
    return values, u.mT @ u, vt @ vt.mT


def eigenvectors(x):
    vectors, values = lax.linalg.eigh(x, lower=False, symmetrize_input=False)
    return values, (vectors * values[..., None, :]) @ vectors.mT


# The second system needs its rows swapped, and the third is singular.
BELOW, ABOVE = noise(3, 5), noise(3, 5) + 3
MIDDLE = np.float32([[4, 5, -4, 6, 3], [0, 0, 0, 0, 1], [0] * 5])

JAX_ROWS = [
    JaxRow("qr", jnp.linalg.qr, awkward(5, 3), shapes="n, m + k, k"),
    JaxRow("full_qr", lambda x: jnp.linalg.qr(x, "complete"), awkward(5, 6)),
    JaxRow("qr_of_no_matrices", jnp.linalg.qr, noise(0, 2, 2)),
    JaxRow("svd", singular_vectors, awkward(3, 5), shapes="n, m, k"),
    JaxRow("full_svd", full_singular_vectors, awkward(5, 6)),
    JaxRow(
        "huge_singular_values", jnp.linalg.svdvals, noise(6, 5, dtype=np.float64) * 1e200, tolerance=1e-12
    ),
    JaxRow("eigh", eigenvectors, awkward(5, 5)[:3], shapes="n, m, m"),
    JaxRow("lu_of_any_shape", lambda x: [lax.linalg.lu(y) for y in (x, x.mT)], awkward(6, 5)[:3]),
    JaxRow(
        "tridiagonal_solve",
        lax.linalg.tridiagonal_solve,
        *(BELOW, MIDDLE, ABOVE, noise(3, 5, 2)),
        shapes=["n, m"] * 3 + ["n, m, k"],
        tolerance=1e-4,
    ),
]
test_rows = jax_table(JAX_ROWS)


@pytest.mark.parametrize("function, is_told", [(jnp.linalg.eigh, True), (jnp.linalg.eigvalsh, False)])
def test_free_signs_are_told_only_if_the_vectors_are_used(function, is_told):
    source = read_jax_function(lambda x: jax.lax.map(function, x), [noise(2, 5, 5)])
    assert any("opposite sign" in note for note in translate(source, 18, ONNXRUNTIME).model.notes) == is_told
