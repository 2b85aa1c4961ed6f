import keras
import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

X = Fixed(noise(2, 5, 3), [None, None, 3])
OTHER = [[-noise(3, 2, 3)], [-X.array]]


def saliency(name, function):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.square(function(x))
        return tape.gradient(y, x)

    return Row(name, gradient, X, more=OTHER, tolerance=1e-4)


def built(layer):
    layer.build((None, None, 3))
    return layer


def branch(x, condition):
    return tf.cond(condition, lambda: tf.sin(x * x), lambda: tf.tanh(x) * x)


def running_product(x):
    return tf.scan(lambda total, row: total * row, x)


def ragged(values, *lengths):
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)


def mapped(function, rows, shape, ragged_rank):
    spec = tf.RaggedTensorSpec(shape, tf.float32, ragged_rank)
    result = tf.map_fn(function, rows, fn_output_signature=spec)
    return result.flat_values, result.nested_row_splits


ROWS = [
    saliency("lstm", built(keras.layers.LSTM(2))),
    saliency("map", lambda x: tf.map_fn(tf.sin, x)),
    saliency("scan", running_product),
    saliency("branch", lambda x: branch(x, x[0, 0, 0] > 0)),
    saliency(
        "loop_in_a_branch", lambda x: tf.cond(x[0, 0, 0] > 0, lambda: running_product(x), lambda: x * x)
    ),
    saliency("nested_loops", lambda x: tf.map_fn(running_product, x)),
    saliency(
        "branch_in_a_loop",
        lambda x: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, branch(y, i < 1)), (0, x))[1],
    ),
    Row(
        "ragged_rows_from_ragged_rows",
        lambda x, n: mapped(lambda row: tf.cumsum(row)[::2], ragged(x, n), [None], 0),
        noise(6),
        np.int64([2, 0, 3, 1]),
        more=[[noise(0), np.int64([0, 0])]],
    ),
    Row(
        "ragged_rows_of_matrices", lambda x: mapped(lambda y: y[y[:, 0] > 0], x, [None, 3], 0), X, more=OTHER
    ),
    Row(
        "rows_that_are_ragged",
        lambda x, m, n: mapped(lambda rows: rows * 2, ragged(x, m, n), [None, None], 1),
        noise(6),
        np.int64([1, 0, 3]),
        np.int64([2, 0, 3, 1]),
    ),
]
test_rows = table(ROWS)
