import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

X = noise(4, 2, 3)
IMAGE = noise(2, 6, 8, 3)
SEVEN_DIMS = noise(12, 2, 3, 2, 3, 1, 2)
BIG_INTEGERS = np.arange(12 * 5 * 4 * 3).reshape(12, 5, 4, 3) + 2**40
raw = tf.raw_ops


def pads_to_fit(x):
    pads, crops = tf.required_space_to_batch_paddings(tf.shape(x)[1:3], [4, 3])
    blocks = tf.space_to_batch_nd(x, [4, 3], pads)
    return blocks, tf.batch_to_space(blocks, [4, 3], crops)


ROWS = [
    Row("shape", lambda x: [raw.Shape(input=x), raw.Shape(input=x, out_type=tf.int64)], X),
    Row("shape_n", lambda x, y: raw.ShapeN(input=[x, y]), X, IMAGE),
    Row("size_and_rank", lambda x: [raw.Size(input=x), raw.Rank(input=x)], X, more=[[noise(0, 2, 3)]]),
    Row("reshape", lambda x: [tf.reshape(x, t) for t in ([4, -1], [-1], [4, 2, -1, 3], [24, 1])], X),
    Row("reshape_scalars", lambda s, x: [tf.reshape(s, [-1]), tf.reshape(x, [])], 2.0, noise(1, 1, 1)),
    Row("reshape_to_zero", lambda x: [tf.reshape(x, [3, 0]), tf.reshape(x, [2, 0, 5])], noise(0, 3)),
    Row("reshape_zero_and_inferred", lambda x: tf.reshape(x, [0, -1]), noise(0, 2, 3)),
    Row(
        "reshape_at_run_time",
        tf.reshape,
        noise(4, 6),
        Fixed([2, -1, 3]),
        more=[[noise(0, 6), [2, 0, 3]], [noise(0, 6), [0, 0, 0]], [noise(0, 6), [2, -1, 3]]],
    ),
    Row("transpose", lambda x: [tf.transpose(x), tf.transpose(x, [0, -1, 1])], X),
    Row("transpose_at_run_time", tf.transpose, X, Fixed([1, 0, 2]), refused="must be a constant"),
    Row("expand_dims", lambda x: [tf.expand_dims(x, axis) for axis in (0, -1, 2)], X),
    Row("expand_dims_at_run_time", tf.expand_dims, X, 1, more=[[X, 0], [X, -1], [X[:0], -2], [X, -4]]),
    Row("squeeze", lambda x: [tf.squeeze(x), tf.squeeze(x, [-1]), tf.squeeze(x, [0, 2])], noise(1, 3, 1)),
    Row("space_to_batch", lambda x: tf.space_to_batch_nd(x, [2, 2], [[1, 1], [0, 2]]), IMAGE),
    Row("batch_to_space", lambda x: tf.batch_to_space(x, [2, 1], [[1, 0], [0, 2]]), IMAGE),
    Row("blocks_with_pads_from_shapes", pads_to_fit, IMAGE, more=[[noise(1, 7, 3, 2)]]),
    Row(
        "space_to_batch_at_run_time",
        tf.space_to_batch_nd,
        SEVEN_DIMS,
        Fixed([2, 2]),
        [[0, 0], [1, 0]],
        more=[[SEVEN_DIMS, [3, 1], [[1, 0], [0, 2]]]],
    ),
    Row(
        "batch_to_space_at_run_time",
        tf.batch_to_space,
        SEVEN_DIMS,
        Fixed([2, 2]),
        [[0, 0], [1, 0]],
        more=[[SEVEN_DIMS, [3, 1], [[3, 3], [0, 2]]]],
    ),
    Row("blocks_on_one_axis", lambda x: tf.space_to_batch_nd(x, [4], [[3, 3]]), X),
    Row(
        "blocks_of_integers",
        lambda x: tf.batch_to_space(x, [3, 1, 2], [[0, 1], [0, 0], [2, 1]]),
        BIG_INTEGERS,
    ),
    Row("blocks_of_int16", lambda x: tf.space_to_batch_nd(x, [2], [[1, 1]]), np.int16([[[1], [-2]]])),
    Row(
        "old_space_to_batch",
        lambda x: raw.SpaceToBatch(input=x, paddings=[[1, 1], [0, 0]], block_size=2),
        IMAGE,
    ),
    Row(
        "old_batch_to_space",
        lambda x: raw.BatchToSpace(input=x, crops=[[1, 0], [0, 1]], block_size=2),
        noise(4, 2, 3, 2),
    ),
]
test_rows = table(ROWS)
