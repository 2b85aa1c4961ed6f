import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

Dataset = tf.data.Dataset
X, MORE = noise(5, 3), [[noise(1, 2)]]


def whole(dataset):
    return dataset.batch(100).get_single_element()


def two_batches(x):
    batches = iter(Dataset.from_tensor_slices(x).map(tf.tanh).batch(3))
    return [next(batches), next(batches)]


def fused(x):
    step = tf.data.experimental.map_and_batch(lambda row: row * 2, 9)
    return Dataset.from_tensor_slices(x).apply(step).get_single_element()


ROWS = [
    Row("batch", lambda x: whole(Dataset.from_tensor_slices(x)), X, more=MORE, counts={"Loop": 0}),
    Row(
        "map_with_a_captured_tensor",
        lambda x: whole(Dataset.from_tensor_slices(x).map(lambda row: (row - x[0], tf.reduce_sum(row)))),
        X,
        more=MORE,
        counts={"Loop": 1},
    ),
    Row(
        "map_of_batches",
        lambda x: (
            Dataset.from_tensor_slices(x).batch(5, True).map(tf.exp, 2).prefetch(1).get_single_element()
        ),
        X,
        more=[[noise(7, 2)]],
        counts={"Loop": 0},
    ),
    Row(
        "zip",
        lambda x, y: whole(Dataset.zip(Dataset.from_tensor_slices(x), Dataset.from_tensor_slices({"y": y}))),
        X,
        np.int64([4, 5, 6]),
    ),
    Row(
        "one_element",
        lambda x: (
            Dataset.from_tensors(x)
            .with_options(tf.data.Options())
            .batch(4, num_parallel_calls=2)
            .get_single_element()
        ),
        X,
    ),
    Row("fused", fused, X, more=MORE),
    Row("iterator", two_batches, X, more=[[noise(6, 1)]]),
    Row(
        "reduce",
        lambda x: (
            Dataset.from_tensor_slices(x).batch(2).reduce(0.0, lambda s, rows: s / 2 + tf.reduce_sum(rows))
        ),
        Fixed(X, [None, 3]),
        more=[[noise(0, 3)]],
    ),
    Row("shuffle", lambda x: whole(Dataset.from_tensor_slices(x).shuffle(3)), X, refused="Shuffle"),
]
test_rows = table(ROWS)
