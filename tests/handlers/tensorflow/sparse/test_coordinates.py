import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

X = np.float32([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 0, 5]])
Y = np.float32([[0.1, -2, 0, 1.2], [0, 7, 0, 0], [4, 0, 0, 0]])
OTHERS = [[X * 0], [X[:0]]]
CUBE = np.float32(noise(2, 3, 4) > 0.3) * noise(2, 3, 4)
SHUFFLED = [
    Fixed(np.int64([[2, 1], [0, 3], [2, 0], [0, 1]]), [None, 2]),
    [1.0, 2.0, 3.0, 4.0],
    Fixed(np.int64([4, 4])),
]
raw, sparse = tf.raw_ops, tf.sparse


def parts(x):
    return x.indices, x.values, x.dense_shape


def on_sparse(function):
    """`function` of the elements that are not 0."""

    def applied(x, *more):
        results = tf.nest.flatten(function(sparse.from_dense(x), *more))
        return [parts(y) if isinstance(y, tf.SparseTensor) else y for y in results]

    return applied


def to_dense(indices, values, shape, **options):
    return raw.SparseToDense(
        sparse_indices=indices, output_shape=shape, sparse_values=values, default_value=-1.0, **options
    )


def with_dense(x, dense):
    arguments = {"sp_indices": x.indices, "sp_values": x.values, "sp_shape": x.dense_shape, "dense": dense}
    return [
        op(**arguments) for op in (raw.SparseDenseCwiseAdd, raw.SparseDenseCwiseMul, raw.SparseDenseCwiseDiv)
    ]


def with_sparse(x, dense):
    y = sparse.from_dense(dense)
    return [sparse.add(x, y), sparse.add(x, y, 0.5), sparse.maximum(x, y), sparse.minimum(x, y)]


ROWS = [
    Row("to_dense", on_sparse(lambda x: sparse.to_dense(x, 7.0)), X, more=OTHERS),
    Row("to_dense_from_a_vector", to_dense, [0, 3], 2.0, Fixed([5])),
    Row("to_dense_from_a_scalar", to_dense, 3, 2.0, Fixed([5])),
    Row(
        "to_dense_unchecked",
        lambda *x: to_dense(*x, validate_indices=False),
        [3, 0, 3],
        [1.0, 2.0, 3.0],
        Fixed([5]),
    ),
    Row("to_dense_of_strings", on_sparse(sparse.to_dense), [["a", ""], ["", "b"]]),
    Row("reshape", on_sparse(lambda x: [sparse.reshape(x, s) for s in ([-1], [2, -1, 2])]), X, more=OTHERS),
    Row("reorder", lambda *x: parts(sparse.reorder(tf.SparseTensor(*x))), *SHUFFLED),
    Row("transpose", on_sparse(lambda x: sparse.transpose(x, [2, 0, 1])), CUBE, more=[[CUBE * 0]]),
    Row("fill_empty_rows", on_sparse(lambda x: sparse.fill_empty_rows(x, 9.0)), X, more=OTHERS),
    Row(
        "fill_unordered_rows",
        lambda i, x, shape: raw.SparseFillEmptyRows(
            indices=i, values=x, dense_shape=shape, default_value=9.0
        ),
        *SHUFFLED,
    ),
    Row("slice", on_sparse(lambda x: [sparse.slice(x, [0, 1], [9, 2]), sparse.slice(x, [5, 0], [1, 9])]), X),
    Row("concat", on_sparse(lambda x: [sparse.concat(axis, [x, x, x]) for axis in (0, -1)]), X, more=OTHERS),
    Row("matmul", on_sparse(sparse.sparse_dense_matmul), X, noise(4, 2), more=[[X * 0, noise(4, 1)]]),
    Row(
        "matmul_adjoint", on_sparse(lambda x, y: sparse.sparse_dense_matmul(x, y, True, True)), X, noise(2, 3)
    ),
    Row("split", on_sparse(lambda x: [sparse.split(x, 3, -1), sparse.split(x, 2, 0)]), X, more=[[X * 0]]),
    Row("with_sparse", on_sparse(with_sparse), X, Y, more=[[X * 0, Y], [X * 0, Y * 0]]),
    Row("softmax", on_sparse(sparse.softmax), CUBE * 100, more=[[CUBE * 0]]),
    Row(
        "reduce_max",
        on_sparse(lambda x: [sparse.reduce_max(x, 0), sparse.reduce_max(x, -1, True, output_is_sparse=True)]),
        -X,
        more=[[X * 0]],
    ),
    Row("add_to_dense", on_sparse(sparse.add), X, noise(3, 4)),
    Row("with_dense", on_sparse(with_dense), CUBE, noise(3, 1)),
    Row(
        "reduce_sum",
        on_sparse(lambda x: [sparse.reduce_sum(x, *form) for form in [(1,), ([0, -1], True), ([0, 1, 2],)]]),
        CUBE,
        more=[[CUBE * 0]],
    ),
    Row("reduce_sum_sparse", on_sparse(lambda x: sparse.reduce_sum(x, 1, output_is_sparse=True)), CUBE),
]
test_rows = table(ROWS)
