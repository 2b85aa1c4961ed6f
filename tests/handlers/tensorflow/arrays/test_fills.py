import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, awkward, noise, table

X = awkward(3, 4)
NO_DIMS = np.int32([])
TYPES = [X > 0, np.uint8([1, 200]), np.int16([-3]), np.float16([1.5]), np.float64([2.5]), np.int64([2**60])]
raw = tf.raw_ops

ROWS = [
    Row("fill", tf.fill, [2, 3], 1.5, more=[[[0, 2], np.nan]]),
    Row("fill_like", lambda x: [tf.fill(tf.shape(x), value) for value in (-0.0, 3, True, "a")], X),
    Row("fill_scalar", lambda value: tf.fill(NO_DIMS, value), 4),
    Row("zeros_and_ones", lambda *xs: [[raw.ZerosLike(x=x), raw.OnesLike(x=x)] for x in xs], X, *TYPES),
    Row("zeros_like_strings", lambda x: raw.ZerosLike(x=x), ["a", "b"]),
    Row("empty", lambda shape: raw.Empty(shape=shape, dtype=tf.int32, init=True), [2, 1]),
    Row("tile", lambda x: [tf.tile(x, n) for n in ([2, 1], [1, 1], [0, 3], [2, 2])], X, more=[[noise(0, 1)]]),
    Row("tile_at_run_time", tf.tile, X, [2, 3], more=[[X, [0, 1]]]),
    Row("tile_scalar", lambda x: tf.tile(x, NO_DIMS), 1.0),
    Row("tile_other_types", lambda *xs: [tf.tile(x, [2] * x.shape.rank) for x in xs], ["a", ""], *TYPES),
    Row("broadcast_to", lambda x: [tf.broadcast_to(x, s) for s in ([2, 3, 4], [3, 0])], noise(3, 1)),
    Row("broadcast_at_run_time", tf.broadcast_to, noise(3, 1), [2, 3, 2], more=[[noise(1, 1), [0, 1, 2]]]),
    Row("broadcast_strings", lambda x: tf.broadcast_to(x, [2, 2]), ["a", "b"]),
    Row("broadcast_args", tf.broadcast_dynamic_shape, [2, 1, 0], [5, 1], more=[[NO_DIMS, [3]]]),
    Row("range", tf.range, 2, 11, 3, more=[[5, -5, -4], [3, 3, 1]]),
    Row("range_of_size", lambda x: tf.range(tf.shape(x, tf.int64)[0]), X, more=[[noise(0, 1)]]),
    Row(
        "float_range_of_size",
        lambda x: tf.range(0.0, tf.cast(tf.shape(x)[0], tf.float32)),
        X,
        more=[[noise(0, 4)]],
        counts={"Ceil": 0},
    ),
    Row("float_range_of_data", lambda n: tf.range(0.0, tf.cast(n, tf.float32)), 3, more=[[0]]),
    Row("range_of_floats", tf.range, 0.0, 1.0, 0.1, more=[[1.0, -1000.0, -0.3], [2.0, 2.0, 1.0]]),
    Row("range_of_doubles", lambda limit: tf.range(limit), np.float64(3.5)),
    Row(
        "linear_space",
        lambda start, stop, count: raw.LinSpace(start=start, stop=stop, num=count),
        -1.0,
        2.0,
        7,
        more=[[1.0, 5.0, 1]],
    ),
    Row("linspace", lambda start, stop: tf.linspace(start, stop, 4, axis=-1), Fixed([0.0, 1.0]), [3.0, -1.0]),
    Row("repeat", lambda x, n: [tf.repeat(x, 2, 1), tf.repeat(x, n, 0)], X, [2, 0, 1]),
    Row("meshgrid", tf.meshgrid, [1, 2, 3], [4, 5]),
]
test_rows = table(ROWS)
