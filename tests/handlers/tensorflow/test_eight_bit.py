"""Each op gets the same integers as TensorFlow's, and gives its integers and its range."""

import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, table

raw = tf.raw_ops
RANDOM = np.random.default_rng(0)
IMAGE = Fixed(RANDOM.integers(0, 256, (2, 5, 6, 3), np.uint8), [None, None, None, 3])
KERNEL = tf.constant(RANDOM.integers(0, 256, (3, 3, 3, 4)), tf.quint8)
BIAS = tf.constant([0, 200, 255], tf.quint8)
SUMS = RANDOM.integers(-(2**20), 2**21, (400, 500), np.int32)
WINDOW = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}


def row(name, op, x=IMAGE, **options):
    """`op` takes a quantized tensor and its range."""

    def function(integers, low, high):
        q, *ends = op(tf.bitcast(integers, tf.quint8 if x is IMAGE else tf.qint32), low, high)
        if q.dtype == tf.qint32:
            return tf.cast(tf.bitcast(q, tf.int32), tf.float32), ends
        return tf.bitcast(q, tf.uint8), ends

    ranges = [(0.0, 9.0), (0.7, 3.0)] if x is IMAGE else [(-0.01, 0.01)]
    first = (-1.3, 7.0) if x is IMAGE else (-900.0, 900.0)
    return Row(name, function, x, *first, more=[[x, *ends] for ends in ranges], **options)


def convolution(q, low, high):
    return raw.QuantizedConv2D(
        input=q, filter=KERNEL, min_input=low, max_input=high, min_filter=-0.4, max_filter=1.0,
        strides=[1, 2, 2, 1], padding="SAME",
    )  # fmt: skip


def product(q, low, high):
    rows, low, high = raw.QuantizedReshape(tensor=q, shape=[-1, 6], input_min=low, input_max=high)
    return raw.QuantizedMatMul(a=rows, b=rows, min_a=low, max_a=high, min_b=-2.0, max_b=1.0, transpose_a=True)


def binary(op):
    return lambda q, low, high: op(x=q, y=BIAS, min_x=low, max_x=high, min_y=-1.0, max_y=2.5)


def bias(q, low, high):
    return raw.QuantizedBiasAdd(
        input=q, bias=BIAS, min_input=low, max_input=high, min_bias=-1.0, max_bias=2.5, out_type=tf.qint32
    )


def join(q, low, high):
    return raw.QuantizedConcat(concat_dim=3, values=[q, q], input_mins=[low, -2.1], input_maxes=[high, 1.7])


def requantize(q, low, high):
    ends = {"input": q, "input_min": low, "input_max": high}
    least, most = raw.RequantizationRange(**ends)
    return raw.Requantize(**ends, requested_output_min=least, requested_output_max=most, out_type=tf.quint8)


def shrink(q, low, high):
    return raw.QuantizeDownAndShrinkRange(input=q, input_min=low, input_max=high, out_type=tf.quint8)


ROWS = [
    row("convolution", convolution),
    row("product", product),
    row("multiply", binary(raw.QuantizedMul)),
    row("add", binary(raw.QuantizedAdd), tolerance=1e-3),
    row("bias", bias, tolerance=1e-3),
    row("relu", lambda q, low, high: raw.QuantizedRelu(features=q, min_features=low, max_features=high)),
    row("relu6", lambda q, low, high: raw.QuantizedRelu6(features=q, min_features=low, max_features=high)),
    row(
        "max_pool",
        lambda q, low, high: raw.QuantizedMaxPool(input=q, min_input=low, max_input=high, **WINDOW),
    ),
    row(
        "mean_pool",
        lambda q, low, high: raw.QuantizedAvgPool(input=q, min_input=low, max_input=high, **WINDOW),
    ),
    row("join", join),
    row("requantize", requantize, SUMS),
    row("shrink", shrink, SUMS),
]
test_rows = table(ROWS)
