import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

raw = tf.raw_ops
IMAGE = noise(2, 7, 8, 4) - 3  # negative, so that a pad of 0 would win
OTHER_SIZES = [[noise(1, 8, 9, 2) - 3], [noise(1, 9, 6, 1)]]
TINY = [[noise(1, 1, 2, 3) - 3]]
VOLUME = noise(1, 4, 5, 6, 2) - 3
TIES = np.round(noise(2, 7, 8, 3))
WINDOWS = [(3, 2), (2, 2), ((3, 4), (2, 3)), (2, 4), (1, 2), (5, 1)]


def with_argmax(x, padding, windows=WINDOWS):
    return [
        tf.nn.max_pool_with_argmax(x, size, stride, padding, include_batch_in_index=i % 2 == 1)
        for i, (size, stride) in enumerate(windows)
    ]


ROWS = [
    *(
        Row(
            f"{pool.__name__}_{padding.lower()}",
            lambda x, pool=pool, padding=padding: [pool(x, *window, padding) for window in WINDOWS],
            IMAGE,
            more=OTHER_SIZES + TINY * (padding == "SAME"),
        )
        for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        for padding in ("SAME", "VALID")
    ),
    Row("one_node", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), IMAGE, counts={"MaxPool": 1, "Pad": 0}),
    Row(
        "no_images",
        lambda x: [tf.nn.max_pool2d(x, 3, 2, "SAME"), tf.nn.avg_pool2d(x, 2, 2, "VALID")],
        noise(0, 4, 4, 2),
    ),
    Row("explicit", lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [2, 0], [1, 2], [0, 0]]), IMAGE),
    Row(
        "fits_nowhere",
        lambda x: [
            pool(raw.PlaceholderWithDefault(input=x, shape=[None] * 4), 3, 1, "VALID")
            for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        ],
        Fixed(noise(1, 2, 4, 4, dtype=np.float64)),
    ),
    Row(
        "max_v2",
        lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"),
        IMAGE,
    ),
    Row(
        "max_v2_at_run_time",
        lambda x, size: [
            raw.MaxPoolV2(input=x, ksize=size, strides=[1, 2, 3, 1], padding=padding)
            for padding in ("SAME", "VALID")
        ],
        IMAGE,
        Fixed([1, 2, 3, 1]),
        more=[[IMAGE, [1, 4, 1, 1]], [IMAGE, [1, 7, 8, 1]]],
    ),
    Row("over_channels", lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"), IMAGE),
    Row(
        "one_axis",
        lambda x: [pool(x, 3, 2, "SAME") for pool in (tf.nn.max_pool1d, tf.nn.avg_pool1d)],
        IMAGE[0],
    ),
    Row(
        "three_axes",
        lambda x: [
            pool(x, (2, 3, 2), step, "SAME")
            for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)
            for step in (2, 3)
        ],
        VOLUME,
    ),
    Row(
        "nchw",
        tf.function(
            lambda x: [pool(x, 3, 2, "SAME", "NCHW") for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)],
            jit_compile=True,
            autograph=False,
        ),
        IMAGE,
        counts={"Transpose": 0},
    ),
    Row(
        "dilated",
        lambda x: [tf.nn.pool(x, (2, 3), kind, padding="VALID", dilations=(2, 2)) for kind in ("MAX", "AVG")],
        IMAGE,
    ),
    *(
        Row(
            f"max_of_{dtype}",
            lambda x: [tf.nn.max_pool2d(x, *window, "SAME") for window in [(3, 2), (2, 4)]],
            values.astype(dtype),
        )
        for dtype, values in [
            ("uint8", IMAGE * -20),
            ("int8", IMAGE * 9),
            ("int32", IMAGE * 1e8),
            ("int64", IMAGE * 1e17),
            ("float64", IMAGE),
            ("float16", IMAGE),
        ]
    ),
    Row("argmax_same", lambda x: with_argmax(x, "SAME"), IMAGE, more=OTHER_SIZES + TINY),
    Row("argmax_valid", lambda x: with_argmax(x, "VALID", WINDOWS[:2]), IMAGE),
    Row("argmax_of_ties", lambda x: with_argmax(x, "SAME", WINDOWS[:4]), TIES),
    Row("fractional", lambda x: tf.nn.fractional_max_pool(x, [1, 1.5, 1.5, 1]), IMAGE, refused="at random"),
]
test_rows = table(ROWS)
