import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, awkward, noise, table

X = noise(3, 4, 5)
LABELS = [[0, -1, 3], [4, -4, -9]]

ROWS = [
    Row("where", tf.where, X > 0, more=[[X > 9], [X[:0] > 0]]),
    Row(
        "where_of_numbers",
        lambda *xs: [tf.where(x) for x in xs],
        awkward(3, 4),
        np.int8([0, -3]),
        np.float64([1e-300]),
    ),
    Row("one_hot", lambda i: [tf.one_hot(i, 4, axis=axis) for axis in (-1, 0, 1, 2)], LABELS),
    Row("one_hot_of_scalar", lambda i: [tf.one_hot(i, 3), tf.one_hot(i, 3, axis=0)], 2),
    Row(
        "one_hot_values",
        lambda i: [tf.one_hot(i, 4, *v) for v in [(np.inf, -2.0), (True, False), ("a", "")]],
        LABELS,
    ),
    Row("one_hot_at_run_time", tf.one_hot, LABELS, 4, 5, -2, more=[[LABELS, 0, 1, 0]]),
    Row("one_hot_of_bytes", lambda i: tf.one_hot(i, 300), np.uint8([255, 3])),
    Row("one_hot_keeps_negative_zero", lambda i: 1 / tf.one_hot(i, 4, 1.0, -0.0), LABELS),
    Row(
        "unravel_index",
        lambda i, shape: [tf.unravel_index(j, shape) for j in (i, i[0])],
        [22, 41, 0],
        Fixed([7, 2, 3]),
    ),
    Row(
        "roll",
        lambda x: [tf.roll(x, *form) for form in [(1, 0), (-1, -1), (-7, 1), (4, 1), ([1, 2, 9], [0, 2, 0])]],
        X,
        more=[[noise(1, 0, 2)], [noise(1, 1, 1)]],
    ),
    Row("roll_at_run_time", lambda x, shift: tf.roll(x, shift, [1, 2]), X, [-5, 12], more=[[X, [0, 5]]]),
    Row(
        "reverse_sequence",
        lambda x, n: [tf.reverse_sequence(x, n, 1, 0), tf.reverse_sequence(x, n, 2, 0)],
        X,
        [4, 0, 2],
        more=[[X[:0], np.int32([])], [noise(2, 0, 0), [0, 0]]],
    ),
    Row(
        "reverse_sequence_time_first",
        lambda x, n: tf.reverse_sequence(x, n, 0, 2),
        X,
        np.int64([3, 1, 2, 0, 3]),
    ),
    Row("sequence_mask", lambda n: [tf.sequence_mask(n), tf.sequence_mask(n, 2, tf.float32)], [3, 0, 1]),
]
test_rows = table(ROWS)
