"""Faults that noise of a small size does not show. The file of a faulty twin must be a mismatch."""

from pathlib import Path

import pytest
import tensorflow as tf

from flow2onnx.options import Options
from flow2onnx.pipeline import convert
from flow2onnx.verify import Check
from oracle import noise
from verifying import assert_verified, source_of, spec


def attention(wrong, x, ruled_out):
    scores = tf.matmul(x, x, transpose_b=True) * (0.25 if wrong else 0.5)
    return tf.nn.softmax(scores + ruled_out[:, None] * -1e9) @ x


def curve(wrong, x):
    return tf.sigmoid(x) if wrong else tf.tanh(x)


def suppressed(wrong, boxes, scores):
    return tf.gather(boxes, tf.image.non_max_suppression(boxes, scores, 10, 0.6 if wrong else 0.5))


def fitted(wrong, image):
    """TensorFlow's graph optimizer turns the division into a product, which the twin's rounding avoids."""
    height, width = tf.unstack(tf.cast(tf.shape(image)[1:3], tf.float32))
    ratio = tf.cast(tf.cast(width, tf.float64) / 224, tf.float32) if wrong else width / 224
    return tf.image.resize(image, tf.cast(tf.floor(tf.stack([height, width]) / ratio), tf.int32))


def running_sum(wrong, x):
    rows = tf.reshape(x, [tf.shape(x)[0], -1])
    return (tf.cumsum(rows, 1)[:, -1] if wrong else tf.reduce_sum(rows, 1)) / 1000


ROWS, IMAGES = spec(None, 6), spec(1, None, None, 3)
SEQUENCES = spec(None, None, 4)
TWINS = {
    "float mask": (lambda w, x, mask: attention(w, x, 1 - mask), SEQUENCES, spec(None, None)),
    "integer padding": (
        lambda w, x, padding: attention(w, x, tf.cast(padding, tf.float32)),
        SEQUENCES,
        spec(None, None, dtype=tf.int32),
    ),
    "rows of a sentinel": (
        lambda w, x: x if w else tf.where(tf.reduce_any(x != -7, -1, True), x, 0.0),
        SEQUENCES,
    ),
    "at least for greater": (lambda w, x: tf.where(x >= 0.3 if w else x > 0.3, x, -x), ROWS),
    "scaled threshold": (lambda w, x: tf.where(x / 50 - 1 > (9.5 if w else 9), x, -x), ROWS),
    "one case of five": (
        lambda w, x, n: tf.switch_case(n, [lambda: curve(w, x), *[lambda: x * 2] * 4]),
        ROWS,
        spec(dtype=tf.int32),
    ),
    "tall images": (lambda w, x: tf.cond(tf.shape(x)[1] > 700, lambda: curve(w, x), lambda: x * 2), IMAGES),
    "NaN": (lambda w, x: tf.where(tf.math.is_inf(x) if w else tf.math.is_nan(x), 0.0, x), ROWS),
    "overlap": (suppressed, spec(None, 4), spec(None)),
    "large ids": (
        lambda w, ids: (tf.cast(tf.cast(ids, tf.int32), tf.int64) if w else ids) % 1000,
        spec(None, dtype=tf.int64),
    ),
    "size of a photo": (fitted, IMAGES),
    "long sum": (running_sum, IMAGES),
    "rare branch": (
        lambda w, x: tf.cond(
            tf.reduce_mean(tf.square(x @ noise(6, 3))) > 9e3, lambda: x * (2 + w), lambda: x
        ),
        ROWS,
    ),
}


def file_of(function, specs, wrong):
    source = source_of(lambda *inputs: function(wrong, *inputs), *specs)
    convert(source, Path("out.onnx"), Options(), None)
    return source, Path("out.onnx").read_bytes()


@pytest.mark.parametrize("name", TWINS)
def test_a_faulty_twin_is_a_mismatch(name):
    function, *specs = TWINS[name]
    (source, right), (_, wrong) = (file_of(function, specs, wrong) for wrong in (False, True))
    with Check(source) as check:
        assert check.run(wrong).status == "mismatch"
        assert_verified(check.run(right))
