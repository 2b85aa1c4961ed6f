from functools import partial

import keras
import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

raw = tf.raw_ops
X = np.concatenate([noise(3, 4) * 4, np.float32([[0, 6, -1, 1]])])
IMAGE = Fixed(noise(2, 7, 8, 3), [None, None, None, 3])
OTHER_SIZES = [[noise(1, 6, 9, 3)]]
ACTIVATIONS = [
    tf.nn.relu,
    tf.nn.relu6,
    tf.nn.elu,
    tf.nn.selu,
    tf.nn.softsign,
    tf.nn.leaky_relu,
    tf.sigmoid,
    tf.tanh,
]
SCALE, OFFSET = tf.constant(noise(3)), tf.constant(noise(3, seed=1))


def gradient(function, *xs):
    """Of the sum of the squares, so that each output weighs differently."""
    with tf.GradientTape() as tape:
        tape.watch(xs)
        y = (function(*xs) + 1) ** 2
    return tape.gradient(y, xs)


def batch_norm(op, is_training=False):
    return lambda x, scale, offset: op(
        x=x,
        scale=scale,
        offset=offset,
        mean=noise(3, seed=2),
        variance=noise(3) ** 2,
        is_training=is_training,
    )[0]


def through_pools(pool):
    windows = [(2, 2, "VALID"), (3, 2, "SAME"), (2, 3, "SAME")]
    return lambda x: [gradient(lambda x, window=window: pool(x, *window), x) for window in windows]


def grad_cam():
    keras.utils.set_random_seed(0)
    features = keras.layers.Conv2D(4, 3, activation="relu")
    head = keras.Sequential(
        [
            keras.layers.BatchNormalization(),
            keras.layers.MaxPooling2D(),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(5, "softmax"),
        ]
    )
    head(features(IMAGE.array))

    def heat_map(x):
        with tf.GradientTape() as tape:
            maps = features(x)
            scores = head(maps)
            best = scores[:, tf.argmax(scores[0])]
        weights = tf.reduce_mean(tape.gradient(best, maps), (0, 1, 2))
        return tf.nn.relu(maps @ weights[:, None])

    return heat_map


def resized(method, **options):
    resize = partial(tf.image.resize, method=method, **options)
    return lambda x: [gradient(partial(resize, size=size), x) for size in [(14, 16), (3, 11)]]


def resized_the_old_way(x):
    old = tf.compat.v1.image
    return [
        gradient(partial(resize, size=(9, 5), align_corners=corners), x)
        for resize in (old.resize_bilinear, old.resize_nearest_neighbor, old.resize_bicubic)
        for corners in (False, True)
    ]


def mirrored(x, pads):
    return [gradient(partial(tf.pad, paddings=pads, mode=mode), x) for mode in ("REFLECT", "SYMMETRIC")]


ROWS = [
    *(Row(f"resize_{m}", resized(m), IMAGE, more=OTHER_SIZES) for m in ("bilinear", "nearest", "bicubic")),
    Row("resize_antialiased", resized("lanczos3", antialias=True), IMAGE, more=OTHER_SIZES, tolerance=1e-4),
    Row("resize_the_old_way", resized_the_old_way, IMAGE),
    Row("mirror_pad", lambda x: mirrored(x, [[0, 0], [2, 0], [1, 5], [0, 2]]), IMAGE, more=OTHER_SIZES),
    Row("mirror_pad_at_run_time", mirrored, X, Fixed([[3, 1], [0, 2]]), more=[[X, [[0, 0], [3, 3]]]]),
    Row("bias", lambda x: raw.BiasAddGrad(out_backprop=x), IMAGE),
    Row("activations", lambda x: [gradient(f, x) for f in ACTIVATIONS], X),
    Row("softplus", lambda g, x: raw.SoftplusGrad(gradients=g, features=x), X, X * 9),
    Row(
        "exponential_units",
        lambda g, y: [op(gradients=g, outputs=y) for op in (raw.EluGrad, raw.SeluGrad)],
        -X,
        X,
    ),
    Row(
        "broadcast_axes", lambda a, c: raw.BroadcastGradientArgs(s0=a, s1=c), Fixed([2, 1, 3]), Fixed([4, 1])
    ),
    Row(
        "roots", lambda x: [gradient(f, x) for f in (tf.sqrt, tf.math.rsqrt, tf.math.reciprocal)], abs(X) + 1
    ),
    Row("max_pools", through_pools(tf.nn.max_pool2d), IMAGE, more=[*OTHER_SIZES, [np.round(IMAGE.array)]]),
    Row("average_pools", through_pools(tf.nn.avg_pool2d), IMAGE, more=OTHER_SIZES),
    Row(
        "batch_norm",
        lambda x: [
            gradient(batch_norm(op), x, SCALE, OFFSET)
            for op in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
        ],
        IMAGE,
    ),
    Row(
        "training",
        lambda x: gradient(lambda *xs: tf.sin(batch_norm(raw.FusedBatchNormV3, True)(*xs)), x, SCALE, OFFSET),
        IMAGE,
        tolerance=1e-4,
    ),
    Row("slices", lambda x: gradient(lambda x: x[None, ::-2, 1], x), X),
    Row("joins", lambda *xs: gradient(lambda *parts: tf.concat(parts, -1), *xs), X, X[:, :1], X[:, 1:]),
    Row(
        "broadcasts",
        lambda x, y: gradient(tf.multiply, x, y),
        noise(2, 1, 3),
        noise(4, 1),
        more=[[noise(1, 4, 3), noise(4, 3)], [noise(1, 1, 1), noise(1, 1)]],
    ),
    Row(
        "broadcast_of_a_batch",
        lambda x: gradient(lambda x: x * x[:, :1], x),
        Fixed(X, [None, 4]),
        counts={"NonZero": 0},
    ),
    Row("grad_cam", grad_cam(), IMAGE, more=OTHER_SIZES, tolerance=1e-4),
]
test_rows = table(ROWS)
