import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

raw = tf.raw_ops
IMAGE = noise(2, 7, 8, 4)
OTHER_SIZES = [[noise(1, 8, 9, 4)], [noise(1, 9, 6, 4)]]
TINY = [[noise(1, 1, 2, 4)]]
VOLUME = noise(1, 4, 5, 6, 2)
KERNEL = noise(3, 2, 4, 5)
PADS = [[0, 0], [2, 0], [1, 3], [0, 0]]


def any_size(x):
    return Fixed(x, [*[None] * (x.ndim - 1), x.shape[-1]])


def shapeless(x):
    """Hides the shape from TensorFlow, as when `--inputs` gives it afterwards."""
    return raw.PlaceholderWithDefault(input=x, shape=[None] * 4)


def conv(kernel, strides, padding, dilations=(1, 1)):
    pads = [] if isinstance(padding, str) else np.ravel(padding).tolist()
    return lambda x: raw.Conv2D(
        input=x,
        filter=kernel,
        strides=[1, *strides, 1],
        padding="EXPLICIT" if pads else padding,
        explicit_paddings=pads,
        dilations=[1, *dilations, 1],
    )


def spread_to(like, kernel, strides, padding):
    """The transposed convolution that has the shape of `like`."""
    return tf.nn.conv2d_transpose(
        tf.nn.conv2d(like, kernel, strides, padding), kernel, tf.shape(like), strides, padding
    )


def upsample(x, size, stride, padding):
    extra = 0 if padding == "SAME" else max(size - stride, 0)
    batch, height, width, _ = tf.unstack(tf.shape(x))
    shape = [batch, height * stride + extra, width * stride + extra, 3]
    return tf.nn.conv2d_transpose(x, noise(size, size, 3, 4), shape, stride, padding)


def channels_first(function):
    """Compiled, because TensorFlow's plain CPU kernels may lack this layout."""
    return tf.function(function, jit_compile=True, autograph=False)


ROWS = [
    Row("valid", conv(KERNEL, (2, 1), "VALID"), IMAGE, more=OTHER_SIZES, counts={"Conv": 1, "Pad": 0}),
    Row("same", conv(KERNEL, (1, 1), "SAME"), IMAGE, more=OTHER_SIZES + TINY, counts={"Pad": 0}),
    Row("same_strided", conv(KERNEL, (2, 2), "SAME"), IMAGE, more=OTHER_SIZES + TINY, counts={"Pad": 0}),
    Row("same_stride_beyond_kernel", conv(KERNEL, (4, 5), "SAME"), IMAGE, more=OTHER_SIZES + TINY),
    Row(
        "same_pointwise", conv(noise(1, 1, 4, 2), (3, 2), "SAME"), IMAGE, more=OTHER_SIZES, counts={"Pad": 0}
    ),
    Row("same_dilated", conv(KERNEL, (1, 1), "SAME", (2, 3)), IMAGE, more=OTHER_SIZES, counts={"Pad": 0}),
    Row("same_dilated_strided", conv(KERNEL, (2, 3), "SAME", (2, 3)), IMAGE, more=OTHER_SIZES + TINY),
    Row("explicit", conv(KERNEL, (2, 1), PADS), IMAGE, more=OTHER_SIZES, counts={"Pad": 0}),
    Row(
        "fits_nowhere",
        lambda x: conv(KERNEL.astype(np.float64), (1, 1), "VALID")(shapeless(x)),
        Fixed(noise(1, 2, 4, 4, dtype=np.float64)),
    ),
    Row("grouped", conv(noise(3, 3, 2, 6), (1, 1), "SAME"), any_size(IMAGE), counts={"Conv": 1}),
    Row("kernel_at_run_time", lambda x, k: tf.nn.conv2d(x, k, 2, "SAME"), IMAGE, KERNEL),
    Row(
        "unknown_rank",
        lambda x, shape: conv(KERNEL, (1, 1), "SAME")(tf.reshape(x, shape)),
        IMAGE,
        [2, 8, 7, 4],
    ),
    Row("float64", conv(KERNEL.astype(np.float64), (1, 1), "SAME"), IMAGE.astype(np.float64)),
    Row("float16", conv(KERNEL.astype(np.float16), (1, 1), "SAME"), IMAGE.astype(np.float16), tolerance=1e-2),
    Row(
        "nchw",
        channels_first(lambda x: tf.nn.conv2d(x, noise(3, 2, 7, 2), (2, 1), "SAME", "NCHW")),
        IMAGE,
        counts={"Transpose": 0},
    ),
    Row(
        "one_axis",
        lambda x: tf.nn.conv1d(x, noise(4, 3, 2), 2, "SAME"),
        noise(2, 9, 3),
        more=[[noise(1, 2, 3)]],
    ),
    Row("three_axes", lambda x: tf.nn.conv3d(x, noise(2, 3, 1, 2, 3), [1, 2, 3, 1, 1], "SAME"), VOLUME),
    Row("atrous", lambda x: tf.nn.atrous_conv2d(x, KERNEL, 2, "SAME"), IMAGE, more=OTHER_SIZES),
    Row(
        "batch_dims",
        lambda x: raw.Conv(input=x, filter=KERNEL, strides=[1, 2, 1, 1], padding="SAME", batch_dims=2),
        noise(2, 3, 5, 6, 4),
    ),
    Row(
        "depthwise",
        lambda x: [tf.nn.depthwise_conv2d(x, noise(3, 2, 4, m), [1, 2, 2, 1], "SAME") for m in (1, 3)],
        IMAGE,
        more=OTHER_SIZES,
        counts={"Conv": 2},
    ),
    Row("depthwise_explicit", lambda x: tf.nn.depthwise_conv2d(x, KERNEL, [1] * 4, PADS), IMAGE),
    Row(
        "depthwise_kernel_at_run_time",
        lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"),
        any_size(IMAGE),
        KERNEL,
    ),
    Row(
        "separable", lambda x: tf.nn.separable_conv2d(x, KERNEL, noise(1, 1, 20, 3), [1] * 4, "VALID"), IMAGE
    ),
    *(
        Row(
            f"upsample_{padding.lower()}",
            lambda x, padding=padding: [
                upsample(x, *pair, padding) for pair in [(3, 2), (4, 2), (2, 3), (1, 2), (3, 1)]
            ],
            IMAGE,
            more=TINY,
            counts={"ConvTranspose": 5, "Pad": 0},
        )
        for padding in ("SAME", "VALID")
    ),
    *(
        Row(
            f"transposed_to_any_size_{name}",
            lambda x, padding=padding: [
                spread_to(x, KERNEL, strides, padding) for strides in [(2, 3), (4, 1)]
            ],
            any_size(IMAGE),
            more=OTHER_SIZES,
        )
        for name, padding in [("same", "SAME"), ("valid", "VALID"), ("explicit", PADS)]
    ),
    Row(
        "transposed_shape_at_run_time",
        lambda x, shape: tf.nn.conv2d_transpose(x, noise(3, 3, 2, 4), shape, 2, "SAME"),
        IMAGE,
        Fixed([2, 13, 16, 2]),
        more=[[IMAGE, [2, 14, 15, 2]]],
    ),
    Row(
        "transposed_spatial_sizes_only",
        lambda x: raw.Conv2DBackpropInput(
            input_sizes=[13, 16],
            filter=noise(3, 3, 2, 4),
            out_backprop=x,
            strides=[1, 2, 2, 1],
            padding="SAME",
        ),
        IMAGE,
    ),
    Row(
        "transposed_dilated",
        lambda x: tf.nn.atrous_conv2d_transpose(x, noise(3, 3, 2, 4), [2, 7, 8, 2], 2, "SAME"),
        Fixed(IMAGE),
    ),
    Row(
        "transposed_dilated_and_grouped",
        channels_first(
            lambda x: tf.nn.conv2d_transpose(x, noise(3, 2, 3, 4), [2, 7, 8, 6], 1, "SAME", dilations=2)
        ),
        Fixed(IMAGE),
    ),
    Row(
        "transposed_one_axis",
        lambda x: tf.nn.conv1d_transpose(x, noise(3, 2, 3), [2, 18, 2], 2),
        noise(2, 9, 3),
    ),
    Row(
        "transposed_three_axes",
        lambda x: tf.nn.conv3d_transpose(x, noise(3, 1, 2, 3, 2), [1, 8, 9, 6, 3], [2, 2, 1], "SAME"),
        VOLUME,
    ),
    Row(
        "transposed_depthwise",
        lambda x: tf.nn.depthwise_conv2d_backprop_input(
            [2, 14, 15, 2], noise(3, 3, 2, 2), x, [1, 2, 2, 1], "SAME"
        ),
        IMAGE,
    ),
    # TensorFlow's fused kernels agree with its plain ones only on the first image of a batch.
    Row(
        "fused_pad",
        lambda x: raw.FusedPadConv2D(
            input=x, paddings=PADS, filter=KERNEL, mode="REFLECT", strides=[1, 2, 1, 1], padding="SAME"
        ),
        IMAGE[:1],
    ),
    Row(
        "fused_resize_and_pad",
        lambda x: [
            raw.FusedResizeAndPadConv2D(
                input=x,
                size=[9, 5],
                paddings=PADS,
                filter=KERNEL,
                mode="SYMMETRIC",
                strides=[1] * 4,
                padding="VALID",
                resize_align_corners=align,
            )
            for align in (False, True)
        ],
        IMAGE[:1],
    ),
]
test_rows = table(ROWS)
