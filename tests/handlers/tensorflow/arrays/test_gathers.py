import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

X = noise(2, 3, 4, 5)
NONE = np.int32([])
PICKS = np.random.default_rng(0).integers(0, 3, (2, 3, 2), np.int32)
TABLE = tf.Variable(noise(5, 4))
raw = tf.raw_ops


def tuples(indices):
    """With the length of a tuple known."""
    return Fixed(indices, [*[None] * (np.ndim(indices) - 1), np.shape(indices)[-1]])


def batched(x, indices, axis, batch_dims):
    return raw.GatherV2(params=x, indices=indices, axis=axis, batch_dims=batch_dims)


ROWS = [
    Row(
        "gather",
        lambda x, i: [tf.gather(x, i, axis=axis) for axis in (0, 2, -1)],
        X,
        [1, 1, 0],
        more=[[X, NONE]],
    ),
    Row(
        "gather_scalar_and_matrix", lambda x, i: [tf.gather(x, 1, axis=1), tf.gather(x, i, axis=1)], X, PICKS
    ),
    Row("gather_by_int16", tf.gather, ["a", "b"], np.int16([1, 0, 1])),
    Row("rows_of_strings", lambda x, i: [tf.gather(x, i), x[1]], [["a", "b"], ["c", "d"]], [1, 0, 1]),
    Row("old_gather", lambda x, i: raw.Gather(params=x, indices=i), X, [[1], [0]]),
    Row("embedding", lambda i: tf.nn.embedding_lookup(TABLE, i), PICKS, counts={"Gather": 1}),
    Row(
        "variable_in_batches",
        lambda i: tf.gather(TABLE, i, batch_dims=1),
        np.int32([[3], [0], [1], [1], [2]]),
    ),
    Row("variable_by_tuples", lambda i: TABLE.gather_nd(i), tuples([[4, 3], [0, 1]])),
    Row(
        "batches",
        lambda x, i: [batched(x, i, *form) for form in [(1, 1), (2, 1), (-1, 1), (2, 2), (3, 2), (3, -1)]],
        X,
        PICKS,
        more=[[X[:0], PICKS[:0]], [X, PICKS[..., :0]]],
    ),
    Row("one_for_each_row", lambda x, i: batched(x, i, 1, 1), noise(3, 4), [3, 0, 1]),
    Row(
        "along_the_last_axis",
        lambda x, i: batched(x, i, 2, 2),
        X[..., 0],
        PICKS,
        counts={"GatherElements": 1},
    ),
    Row("gather_nd", tf.gather_nd, X, tuples([[1, 2], [0, 0]]), more=[[X, np.zeros((0, 2), np.int32)]]),
    Row("gather_nd_of_one", tf.gather_nd, X, tuples([1, 2, 3, 4])),
    Row("gather_nd_of_unknown_depth", tf.gather_nd, X, [[1, 2], [0, 0]], more=[[X, [[1]]]]),
    Row("gather_nd_of_all", tf.gather_nd, X, tuples(np.zeros((3, 0), np.int32))),
    Row("gather_nd_in_batches", lambda x, i: tf.gather_nd(x, i, batch_dims=1), Fixed(X), Fixed(PICKS)),
    Row(
        "gather_nd_ignores_strays",
        lambda x, i: tf.gather_nd(x, i, bad_indices_policy="IGNORE"),
        X,
        tuples([[1, 2], [-1, 0], [0, 3], [2, 0], [0, 1]]),
    ),
    Row("boolean_mask", lambda x: tf.boolean_mask(x, x[:, :, 0, 0] > 0), X, more=[[-abs(X)]]),
]
test_rows = table(ROWS)
