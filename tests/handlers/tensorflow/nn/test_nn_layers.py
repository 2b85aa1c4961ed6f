"""Activations, normalization, losses and pixel shuffles."""

import numpy as np
import pytest
import tensorflow as tf

from covering import covers
from flow2onnx.readers.graphdef.reader import read_graph_def
from graphs import assert_same, checked_session
from oracle import Row, awkward, convert, noise, table

raw = tf.raw_ops
X = awkward(3, 8)
WIDE = np.array([-1e4, -200, -90, -20, -1e-4, 1e-6, 7, 20, 90, 200, 1e30], np.float32)
IMAGE = noise(2, 4, 6, 8)
SCALE, OFFSET, MEAN = (noise(8, seed=seed) for seed in range(3))
VARIANCE = SCALE**2 + 0.1
LOGITS = noise(4, 5) * 10
ACTIVATIONS = [
    tf.nn.relu,
    tf.nn.relu6,
    tf.nn.elu,
    tf.nn.selu,
    tf.nn.softplus,
    tf.nn.softsign,
    tf.nn.leaky_relu,
]


def batch_norm(op, x, **attrs):
    return op(x=x, scale=SCALE, offset=OFFSET, mean=MEAN, variance=VARIANCE, epsilon=0.01, **attrs)[:3]


def both_shuffles(x):
    return [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)]


ROWS = [
    *(Row(function.__name__, function, X, more=[[WIDE[None]], [noise(0, 2)]]) for function in ACTIVATIONS),
    Row("float64_activations", lambda x: [f(x) for f in ACTIVATIONS], noise(9, dtype=np.float64) * 4),
    Row(
        "float16_activations",
        lambda x: [f(x) for f in ACTIVATIONS],
        noise(9, dtype=np.float16) * 4,
        tolerance=2e-3,
    ),
    Row("steep_leaky_relu", lambda x: [tf.nn.leaky_relu(x, alpha) for alpha in (-0.5, 3.0)], X),
    Row("integer_relu", lambda x: [tf.nn.relu(x), tf.nn.relu6(x)], np.array([-(2**40), -1, 3, 7, 2**60 + 1])),
    Row(
        "softmax",
        lambda x: [f(x, axis) for f in (tf.nn.softmax, tf.nn.log_softmax) for axis in (-1, 0, 2)],
        IMAGE * 9,
    ),
    Row(
        "softmax_of_masked",
        tf.nn.softmax,
        [[0, -np.inf, 1], [-1e9, -1e9, -1e9], [1e4, 0, -1e4]],
        more=[[noise(0, 3)]],
    ),
    Row("bias", lambda x: [tf.nn.bias_add(x, OFFSET), raw.BiasAddV1(value=x, bias=OFFSET)], IMAGE),
    Row(
        "bias_nchw",
        lambda x: [tf.nn.bias_add(y, noise(4), "NCHW") for y in (x, x[..., 0])],
        IMAGE,
    ),
    Row(
        "batch_norm",
        lambda x: [
            batch_norm(op, x, is_training=False)
            for op in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
        ],
        IMAGE,
    ),
    Row(
        "batch_norm_float16",
        lambda x: batch_norm(raw.FusedBatchNormV3, x, is_training=False),
        IMAGE.astype(np.float16),
        tolerance=2e-3,
    ),
    Row(
        "batch_norm_layouts",
        lambda x, y: [
            batch_norm(raw.FusedBatchNormV3, z, is_training=False, data_format=layout)
            for z, layout in [(x, "NCHW"), (y, "NCDHW"), (y, "NDHWC")]
        ],
        noise(2, 8, 3, 4),
        noise(1, 8, 2, 3, 8),
    ),
    Row(
        "batch_norm_training",
        lambda x: [batch_norm(raw.FusedBatchNormV3, x, exponential_avg_factor=share) for share in (1.0, 0.3)],
        IMAGE,
        more=[[noise(1, 1, 1, 8)]],
    ),
    Row(
        "lrn",
        lambda x: [
            tf.nn.lrn(x),
            tf.nn.lrn(x, 2, 2.0, 0.3, 0.75),
            tf.nn.lrn(x, 0),
            tf.nn.lrn(x, 1, 1.0, 0.5, -1.0),
        ],
        IMAGE,
    ),
    Row("pixel_shuffles", both_shuffles, IMAGE, counts={"DepthToSpace": 1, "SpaceToDepth": 1}),
    Row("pixel_shuffles_of_integers", both_shuffles, (IMAGE * 1e17).astype(np.int64)),
    Row(
        "pixel_shuffles_nchw",
        tf.function(
            lambda x: [
                tf.nn.depth_to_space(x, 2, data_format="NCHW"),
                tf.nn.space_to_depth(x, 2, data_format="NCHW"),
            ],
            jit_compile=True,
            autograph=False,
        ),
        IMAGE,
    ),
    Row(
        "cross_entropy",
        lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y),
        LOGITS,
        abs(noise(4, 5, seed=1)),
    ),
    Row(
        "cross_entropy_broadcast",
        lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y),
        LOGITS[:1],
        abs(noise(4, 5)),
    ),
    Row(
        "sparse_cross_entropy",
        lambda x, y: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y),
        LOGITS,
        [0, 4, 2, 2],
    ),
    Row(
        "greedy_decoding",
        lambda x, lengths: [
            raw.CTCGreedyDecoder(inputs=x, sequence_length=lengths, merge_repeated=merges, blank_index=blank)
            for merges, blank in [(True, -1), (False, 0), (True, 1)]
        ],
        np.round(noise(9, 4, 3)),
        [9, 0, 4, 1],
        more=[[noise(1, 2, 2), [0, 0]]],
    ),
    Row("l2_loss", tf.nn.l2_loss, IMAGE),
    Row(
        "in_top_k",
        lambda x, y, k: [tf.math.in_top_k(y, x, k), raw.InTopK(predictions=x, targets=y, k=1)],
        [[1, 1, 1], [3, 2, 1], [0, np.nan, 1], [0, 1, 2], [0, 1, 2], [3, 2, 1], [-np.inf, 0, 1]],
        [2, 1, 2, 3, -1, 2, 2],
        2,
    ),
]
test_rows = table(ROWS)


@pytest.mark.parametrize("scales", [False, True])
@covers("BatchNormWithGlobalNormalization")
def test_batch_norm_of_the_oldest_graphs(scales, opset):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None] * 4, "x")
        operands = [x, *map(tf.constant, (MEAN, VARIANCE, OFFSET, SCALE))]
    graph_def = graph.as_graph_def()
    graph_def.versions.producer = 8  # the last that has the op
    node = graph_def.node.add(
        name="y", op="BatchNormWithGlobalNormalization", input=[t.op.name for t in operands]
    )
    node.attr["T"].type = tf.float32.as_datatype_enum
    node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 0.01, scales

    session = checked_session(convert(read_graph_def(graph_def.SerializeToString(), ["x:0"], ["y:0"]), opset))
    expected = tf.nn.batch_norm_with_global_normalization(IMAGE, MEAN, VARIANCE, OFFSET, SCALE, 0.01, scales)
    assert_same(session.run(None, {session.get_inputs()[0].name: IMAGE}), [expected.numpy()])
