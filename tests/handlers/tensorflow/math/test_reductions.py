import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, awkward, noise, table

raw = tf.raw_ops
X = noise(2, 3, 4)
TIES = np.float32([[1, 3, 3, 0], [-2, -2, -2, -2], [0, 5, 0, 5]])
NANS = np.float32([[np.nan, 1, 2], [1, np.nan, 0], [1, 2, np.nan], [np.inf, -np.inf, 0], [1, 2, 3]])
LARGE = np.int64([[2**62 + 1, 2**62 + 3, -7], [2**53 + 1, 2, -(2**40)]])
REDUCTIONS = [tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min]
FLAGS = [(exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)]


def along(*choices, keepdims=False):
    return lambda x: [reduce(x, axes, keepdims) for reduce in REDUCTIONS for axes in choices]


def running(function, axis):
    return lambda x: [function(x, axis, *flags) for flags in FLAGS]


ROWS = [
    Row("axes", along(None, -1, [0, 2], []), X),
    Row("kept_axes", along(None, 1, keepdims=True), X, more=[[noise(2, 0, 3)]]),
    Row("scalar", along(None), 2.5),
    Row("nothing", along(None, 0, 1), noise(0, 3)),
    Row("no_integers", along(0, 1), np.zeros((0, 3), np.int32)),
    Row("nan_spreads", along(None, 0, 1), NANS),
    Row("integers", along(0, 1), [[7, -8, 3], [-2, -9, 5]]),
    Row("integers_wrap", lambda x: [tf.reduce_sum(x), tf.reduce_prod(x)], [2**31 - 1, 2**30 + 1, 77]),
    Row("wide_integers", along(0, 1), LARGE),
    Row("unknown_rank", along(None, -1), Fixed(X, tf.TensorShape(None))),
    Row("computed_axes", lambda x, a: along(a)(x), X, Fixed([0, -1]), more=[[X, [1, 2]]]),
    Row("computed_kept_axis", lambda x, a: along(a, keepdims=True)(x), X, 1),
    Row(
        "all_and_any",
        lambda x: [f(x > 0, axis) for f in (tf.reduce_all, tf.reduce_any) for axis in (None, 0, 1)],
        TIES,
        more=[[noise(0, 2)]],
    ),
    Row("norms", lambda x: [tf.math.reduce_euclidean_norm(x, a) for a in (1, [])] + [tf.norm(x, 1)], X),
    Row("moments", lambda x: [tf.math.reduce_std(x, 1), tf.reduce_logsumexp(x, -1)], X),
    Row("count_nonzero", lambda x: tf.math.count_nonzero(x, 1), TIES, counts={"ReduceSum": 1}),
    Row(
        "nan_behind_a_layer",
        lambda x: [f(x + tf.ones_like(x) @ tf.eye(3), 1) for f in (tf.reduce_max, tf.reduce_min, tf.argmax)],
        NANS,
    ),
    Row("nothing_behind_a_layer", lambda x: tf.reduce_mean(x @ noise(4, 5), 1), X, more=[[noise(2, 0, 4)]]),
    Row(
        "mean_behind_a_convolution_is_one_node",
        lambda x: tf.reduce_mean(tf.nn.conv1d(x, noise(2, 4, 5), 1, "SAME"), 1),
        X,
        counts={"Where": 0},
    ),
    Row(
        "integers_hold_no_nan",
        lambda x: [f(tf.cast(x, tf.float32), 1) for f in (tf.reduce_max, tf.argmax)],
        [[1, 3, 2]],
        counts={"IsNaN": 0, "Clip": 0},
    ),
    Row(
        "no_rows_of_a_layer", lambda x: tf.reduce_mean(tf.boolean_mask(x @ noise(4, 5), x[:, 0, 0] > 9), 0), X
    ),
    Row("first_of_ties", lambda x: [tf.argmax(x, 1), tf.argmin(x, -1, tf.int32), tf.argmax(x)], TIES),
    Row("position_among_nans", lambda x: [tf.argmax(x, 1), tf.argmin(x, 1)], NANS),
    Row("position_of_booleans", lambda x: tf.argmax(x > 2, 1), TIES),
    Row("position_of_wide_integers", lambda x: [tf.argmax(x, 1), tf.argmin(x, 0)], LARGE),
    Row("position_on_a_computed_axis", tf.argmax, X, 1, more=[[X, -1]]),
    Row("running_sum", running(tf.cumsum, 1), awkward(4, 5), more=[[noise(2, 0)]]),
    Row("running_sum_on_a_computed_axis", tf.cumsum, X, -1),
    Row(
        "running_product",
        running(tf.math.cumprod, -1),
        [[2.0, -1.5, 0.0, 3.0, 2.0], [-1.0, -2.0, 0.5, -4.0, 3.0]],
        more=[[noise(2, size)] for size in (0, 1, 2, 8, 9)],
    ),
    Row(
        "running_product_of_a_fixed_length",
        running(tf.math.cumprod, 1),
        Fixed(noise(2, 8), [None, 8]),
        counts={"Loop": 0},
    ),
    Row("running_integer_product", running(tf.math.cumprod, 1), LARGE),
    Row("running_log_sum_exp", running(tf.math.cumulative_logsumexp, 0), X * 30),
]

test_rows = table(ROWS)
