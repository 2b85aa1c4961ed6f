"""LAPACK's routines for QR, singular values and the eigenvalues of a symmetric matrix, as JAX calls them.

They are computed in float64, by the same formulas as TensorFlow's ops. `linalg.py` says how LAPACK names its
routines and options. A routine's last result is often a status, which is 0 for success. It is always 0 here:
JAX uses the status only to set the results to NaN, and the formulas give that NaN by themselves.
"""

from flow2onnx.builder import Builder
from flow2onnx.formulas import householder, jacobi
from flow2onnx.formulas.matrices import transposed
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT64, INT32
from flow2onnx.translate.registry import tf_op


def _success(b: Builder, x: Value) -> Value:
    """Return the status 0 for each matrix of `x`."""
    return b.expand(b.const(0, INT32), b.dims(x)[:-2])


@tf_op("custom_call.lapack_sgeqrf_ffi", "custom_call.lapack_dgeqrf_ffi")
def lapack_qr(b: Builder, x: Value) -> list[Value]:
    """Translate geqrf. Return the packed QR decomposition, and the scales of its reflections."""
    return [b.cast(result, x.dtype) for result in householder.packed_qr(b, b.cast(x, FLOAT64))]


@tf_op("custom_call.lapack_sorgqr_ffi", "custom_call.lapack_dorgqr_ffi")
def lapack_form_q(b: Builder, packed: Value, taus: Value) -> Value:
    """Translate orgqr. Return as many columns of Q as `packed` has."""
    q = householder.columns_of_q(b, b.cast(packed, FLOAT64), b.cast(taus, FLOAT64), b.dim(packed, -1))
    return b.cast(q, packed.dtype)


@tf_op("custom_call.lapack_sgesdd_ffi", "custom_call.lapack_dgesdd_ffi")
def lapack_svd(b: Builder, x: Value, *, mode: int) -> list[Value]:
    """Translate gesdd. Return `x`, the singular values, U, V^T and the status.

    The mode is "A" for all vectors, "S" for one per value, and "N" for none. LAPACK's first result is what
    it has left of `x`, and in the mode "N" it leaves U and V^T unset. Nothing reads those, so `x` stands in.
    """
    wide = b.cast(x, FLOAT64)
    if chr(mode) == "N":
        return [x, b.cast(jacobi.singular_values(b, wide), x.dtype), x, x, _success(b, x)]
    values, u, v = jacobi.svd(b, wide, full_matrices=chr(mode) == "A")
    return [x, *(b.cast(each, x.dtype) for each in (values, u, transposed(b, v))), _success(b, x)]


@tf_op("custom_call.lapack_ssyevd_ffi", "custom_call.lapack_dsyevd_ffi")
def lapack_eigh(b: Builder, x: Value, *, mode: int, uplo: int) -> list[Value]:
    """Translate syevd. Return the eigenvectors, the eigenvalues and the status.

    The mode is "V" if the vectors are used, and else "N". `uplo` is "L" or "U", the triangle that is read.
    """
    lower = b.cast(x if chr(uplo) == "L" else transposed(b, x), FLOAT64)
    values, vectors = jacobi.eigh(b, lower, uses_vectors=chr(mode) == "V")
    return [b.cast(vectors, x.dtype), b.cast(values, x.dtype), _success(b, x)]
