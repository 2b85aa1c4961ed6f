import numpy as np
import tensorflow as tf

from oracle import Row, table

LEFT = [[[5, 1, 5], [2, 0, 3]], [[7, 7, 7], [0, 0, 0]]]
RIGHT = [[[1, 9], [4, 4]], [[7, 0], [-1, 0]]]
sparse = tf.sparse.from_dense


def all_operations(x, y):
    results = [
        tf.sets.union(x, y),
        tf.sets.intersection(x, y),
        tf.sets.difference(x, y),
        tf.sets.difference(x, y, False),
    ]
    return [(z.indices, z.values, z.dense_shape) for z in results]


ROWS = [
    Row(
        "dense",
        all_operations,
        LEFT,
        RIGHT,
        more=[[LEFT, np.int32(RIGHT)[..., :0]], [np.int32(LEFT)[..., :0]] * 2],
    ),
    Row("dense_and_sparse", lambda x, y: all_operations(x, sparse(y)), LEFT, RIGHT),
    Row("sparse", lambda x, y: all_operations(sparse(x), sparse(y)), LEFT, RIGHT),
    Row("strings", all_operations, [["b", "é", "B"]], [["", "b"]]),
    Row("size", lambda x: tf.sets.size(sparse(x)), LEFT, more=[[np.int32(LEFT) * 0]]),
]
test_rows = table(ROWS)
