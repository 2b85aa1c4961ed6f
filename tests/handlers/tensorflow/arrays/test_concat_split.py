import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

X, Y = noise(2, 6, 3), noise(2, 1, 3)
raw = tf.raw_ops

ROWS = [
    Row("concat", lambda x, y: tf.concat([x, y, x], -2), X, Y, more=[[noise(2, 0, 3), Y]]),
    Row("concat_of_nothing", lambda x: [tf.concat([x, x], 1), tf.concat([x, x], 0)], noise(2, 0)),
    Row("concat_constants", lambda x: tf.concat([Y, Y + 1, x, Y[:, :0], Y], 1), X, counts={"Concat": 1}),
    Row("concat_strings", lambda x: tf.concat([x, ["z"]], 0), ["a", ""]),
    Row("concat_with_leading_axis", lambda x, y: raw.Concat(concat_dim=1, values=[x, y]), X, Y),
    Row(
        "concat_axis_at_run_time", lambda x, axis: tf.concat([x, x], axis), X, 1, refused="must be a constant"
    ),
    Row("pack", lambda x: [tf.stack([x, -x], axis) for axis in (0, 2, -1, -4)], X, more=[[noise(0, 1, 2)]]),
    Row("parallel_stack", lambda x: tf.parallel_stack([x, -x]), Fixed(X)),
    Row("pack_scalars", lambda x: [tf.stack([x, 1, 2, x]), raw.Pack(values=[x])], 7),
    Row("unpack", lambda x, y: [tf.unstack(x, 3, -1), tf.unstack(x, 2), tf.unstack(y, 1, 1)], X, Y),
    Row(
        "split",
        lambda x: [tf.split(x, 3, 1), tf.split(x, 1), tf.split(x, 3, -1)],
        X,
        more=[[noise(1, 0, 6)], [noise(0, 3, 3)]],
    ),
    Row("split_by_sizes", lambda x: [tf.split(x, [1, 0, 5], 1), tf.split(x, [-1], 0)], X),
    Row("split_with_a_rest", lambda x: tf.split(x, [1, -1, 2], 1), X, more=[[noise(1, 3, 1)]]),
    Row("split_at_run_time", lambda x, sizes: tf.split(x, sizes, 1), X, Fixed([2, -1]), more=[[X, [6, 0]]]),
    Row("split_partly_known", lambda x, n: tf.split(x, [1, n, -1], -2), X, 2),
    Row(
        "split_other_types",
        lambda *xs: [tf.split(x, 2) for x in xs],
        ["a", "b"],
        [True, False],
        np.int16([1, 2]),
    ),
]
test_rows = table(ROWS)
