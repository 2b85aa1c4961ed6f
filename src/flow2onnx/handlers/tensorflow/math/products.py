"""Matrix products."""

from flow2onnx.builder import Builder
from flow2onnx.formulas.einsum import einsum
from flow2onnx.formulas.matrices import transposed
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import FLOAT32, DType, is_float
from flow2onnx.translate.registry import tf_op


@tf_op("MatMul")
def matmul(b: Builder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    """Multiply two matrices. Floats use Gemm, which transposes its operands by itself."""
    if is_float(x.dtype):
        return b.op("Gemm", x, y, transA=transpose_a or None, transB=transpose_b or None)
    if transpose_a:
        x = b.transpose(x, [1, 0])
    if transpose_b:
        y = b.transpose(y, [1, 0])
    return x @ y


@tf_op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool, Tout: DType | None = None
) -> Value:
    """Multiply batches of matrices, in the type `Tout` if the op has one. A real adjoint is a transpose."""
    if Tout is not None:
        x, y = b.cast(x, Tout), b.cast(y, Tout)
    if is_float(x.dtype) and all(v.known_shape is not None and v.rank == 2 for v in (x, y)):
        return matmul(b, x, y, transpose_a=adj_x, transpose_b=adj_y)
    if adj_x:
        x = transposed(b, x)
    if adj_y:
        y = transposed(b, y)
    return x @ y


@tf_op("SparseMatMul")
def matmul_of_mostly_zeros(
    b: Builder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool, **_: object
) -> Value:
    """Multiply two dense matrices in float32. That they are mostly zeros is only a hint for TensorFlow."""
    return matmul(b, b.cast(x, FLOAT32), b.cast(y, FLOAT32), transpose_a=transpose_a, transpose_b=transpose_b)


@tf_op("Cross")
def cross(b: Builder, x: Value, y: Value) -> Value:
    """Compute the cross product along the last axis: element i is x[i+1] * y[i-1] - x[i-1] * y[i+1]."""
    after, before = [1, 2, 0], [2, 0, 1]
    return b.gather(x, after, -1) * b.gather(y, before, -1) - b.gather(x, before, -1) * b.gather(y, after, -1)


@tf_op("Einsum")
def einsum_op(b: Builder, inputs: list[Value], *, equation: str) -> Value:
    if b.graph is b.model.graph:  # an op inside a branch or a loop may never run
        b.model.equal_dims += _dims_of_one_label(inputs, equation)
    return einsum(b, inputs, equation)


def _dims_of_one_label(inputs: list[Value], equation: str) -> list[tuple[Dim, Dim]]:
    """Return the pairs of dims that TensorFlow demands to be equal. It broadcasts only under an ellipsis."""
    first_dims: dict[str, Dim] = {}
    pairs = []
    for value, term in zip(inputs, equation.replace(" ", "").partition("->")[0].split(",")):
        shape = value.known_shape or ()
        before, _, after = term.partition("...")
        for label, dim in (*zip(before, shape), *zip(reversed(after), reversed(shape))):
            if first_dims.setdefault(label, dim) != dim:
                pairs.append((first_dims[label], dim))
    return pairs
