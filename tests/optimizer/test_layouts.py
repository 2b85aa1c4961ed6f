"""Graphs whose fewest transposes are plain to see. Inputs and outputs are channels-first."""

import numpy as np
import pytest

from flow2onnx.errors import InternalError
from flow2onnx.optimizer import Pass, optimize
from flow2onnx.optimizer.transposes.report import explain_transposes, nchw_advice
from graphs import Rewrite, built, conv, optimized_counts, rewrite_table, weights

IMAGE = ["n", 3, 8, 10]


def between(name, step, shape=IMAGE, Transpose=0, **counts):
    """`step` on a channels-last tensor between two convolutions."""

    def build(b, x):
        return b.channels_first(conv(b, step(b, conv(b, b.channels_last(x), 6)), 2, 1))

    return Rewrite(name, build, shape, Transpose=Transpose, **counts)


def swapped_product(b, x, y, perm):
    return b.transpose(b.transpose(x, [0, 2, 1]) @ b.transpose(y, [0, 2, 1]), perm)


def quantized(b, x):
    scales, zeros = np.float32([1, 2, 4, 8, 16, 32]), np.zeros(6, np.int8)
    return b.op("DequantizeLinear", b.op("QuantizeLinear", x, scales, zeros, axis=3), scales, zeros, axis=3)


def looped(b, x):
    body = lambda _, y: (None, b.op("Tanh", conv(b, y, 6, 1) + x))
    return b.loop(body, [x], count=b.const(3))[0]


def scanned(b, x):
    """Each round convolves one image of the batch."""
    body = lambda i: (None, b.squeeze(conv(b, b.unsqueeze(b.gather(x, i), [0]), 6, 1), [0]))
    return b.loop(body, [], count=b.dim(x, 0))[0]


def convnext_block(b, x):
    return x + b.op("LayerNormalization", x, weights(6), axis=3) @ weights(6, 24) @ weights(24, 6)


def branched(b, x):
    return b.cond(b.reduce("Sum", x) > 0, lambda: [conv(b, x, 6, 1)], lambda: [x * 2])[0]


def flattened(b, x, between=lambda x: x):
    return between(b.reshape(conv(b, b.channels_last(x)), [-1], offset=1)) @ weights(192, 5)


def joined(b, x, z, axis=1):
    first, second = (b.reshape(conv(b, b.channels_last(x), 4, size), [-1], offset=1) for size in (3, 5))
    parts = [z, b.op("Relu", first), second * weights(96), first] if axis else [first, -first]
    y = b.concat(parts, axis)
    return (y * weights(y.shape[1])) @ weights(y.shape[1], 5)


def unflattened(b, x):
    image = b.reshape(b.op("Relu", x @ weights(7, 60) + weights(60)), [-1, 4, 5, 3])
    return b.channels_first(conv(b, image))


def heads(channels, row):
    def build(b, x):
        maps = [conv(b, b.channels_last(x), count, size) for count, size in zip(channels, (1, 3, 5))]
        return b.concat([b.reshape(y, [-1, row], offset=1) for y in maps], 1)

    return build


test_rewrites = rewrite_table([
    between("broadcasting", lambda b, x: b.op("Max", x, weights(6)) * weights(8, 1)),
    between("reduction", lambda b, x: x * b.reduce("Max", x, [1, 3], keepdims=True)),
    between("reduction that drops axes", lambda b, x: x + b.reduce("Mean", x, [0, 1])),
    between("argmax", lambda b, x: b.cast(b.op("ArgMax", x, axis=1), np.float32)),
    between("softmax", lambda b, x: b.op("Softmax", x, axis=3)),
    between("split and concat", lambda b, x: b.concat(b.ops("Split", 2, x, axis=3, split=[2, 4])[::-1], 3)),
    between("slice", lambda b, x: b.slice(x, [1, -1], [5, -99], [3, 1], [1, -2])),
    between("pad", lambda b, x: b.pad(x, [0, 1, 2, 0], [0, 2, 0, 0], mode="reflect")),
    between("tile", lambda b, x: b.op("Tile", x, [1, 2, 1, 3])),
    between("gather", lambda b, x: b.gather(x, [4, 0], 3)),
    between("cumsum", lambda b, x: b.op("CumSum", x, b.const(1))),
    between("resize", lambda b, x: b.op("Resize", x, None, np.float32([1, 2, 3, 1]), mode="linear")),
    between("shape", lambda b, x: b.op("ConstantOfShape", b.shape(x)) + b.op("Tanh", x)),
    between("squeeze", lambda b, x: b.squeeze(b.slice(x, [0], [1], [1]), [1])),
    between("unsqueeze and expand", lambda b, x: b.expand(b.unsqueeze(x, [1]), [1, 2, 1, 1, 1])),
    between("quantization per channel", quantized),
    between("rank 3", lambda b, x: b.op("Softmax", x, axis=2), ["n", 3, 9]),
    between("rank 5", lambda b, x: b.op("Softmax", x, axis=4), ["n", 3, 4, 5, 6]),
    between("reshape of neighbours", lambda b, x: b.reshape(x, [-1, 4, 12, 6])),
    between("reshape across channels", lambda b, x: b.reshape(x, [-1, 6, 12, 4]), Transpose=2),
    between("dense on channels", lambda b, x: b.op("Relu", x @ weights(6, 5) + weights(5)), Conv=3, Add=0),
    between("dense on channels of a sequence", lambda b, x: x @ weights(6, 5), ["n", 3, 9], MatMul=0),
    between("dense after a normalization", convnext_block, Transpose=2, MatMul=0),
    between("not a product of two tensors", lambda b, x: x @ b.reduce("Sum", x, [0, 2]),
            Transpose=2, Conv=2),
    Rewrite("not dense away from convolutions",
            lambda b, x: b.channels_first(b.channels_last(x) @ weights(3, 5)), IMAGE, Conv=0),
    between("op outside the table", lambda b, x: b.op("Trilu", x), Transpose=2),
    between("the user's swap of two axes", lambda b, x: b.transpose(x, [0, 2, 1, 3]), Transpose=1),
    between("loop state and captures", looped, Loop=1),
    between("scan outputs", scanned, Loop=1),
    between("not the axis of the rounds", lambda b, x: b.transpose(scanned(b, x), [1, 0, 2, 3]),
            Transpose=1),
    between("branches", branched, If=1),
    Rewrite("joined before the one transpose", heads([6, 6, 6], 6), IMAGE, Transpose=1),
    Rewrite("heads with several anchors", heads([6, 6, 6], 2), ["n", 3, 8, 10], Transpose=1),
    Rewrite("not heads with other anchors", heads([6, 4, 6], 2), IMAGE, Transpose=3, Concat=1),
    Rewrite("into rows of a weight", flattened, IMAGE, Transpose=0),
    Rewrite("into rows past a scale", lambda b, x: flattened(b, x, lambda y: b.op("Relu", y * weights(192))),
            IMAGE, Transpose=0),
    Rewrite("not into rows past a running sum",
            lambda b, x: flattened(b, x, lambda y: b.op("CumSum", y, b.const(1))), IMAGE, Transpose=1),
    Rewrite("into rows past a join", joined, IMAGE, ["n", 7], Transpose=0),
    Rewrite("not past a join of rows", lambda b, x, z: joined(b, x, z, 0), IMAGE, ["n", 7], Transpose=1),
    Rewrite("into columns of a weight", unflattened, ["n", 7], Transpose=0),
    Rewrite("into flags of Gemm", lambda b, x, y: b.transpose(x, [1, 0]) @ b.transpose(y, [1, 0]),
            [3, 4], [5, 3], Transpose=0, Gemm=1),
    Rewrite("into the order of Gemm", lambda b, x, y: b.transpose(x @ y + weights(5), [1, 0]),
            [3, 4], [4, 5], Transpose=0, Gemm=1),
    Rewrite("not into a batched product", lambda b, x, y: b.transpose(x, [0, 2, 1]) @ y,
            [2, 3, 4], [2, 3, 5], Transpose=1),
    Rewrite("into the order of a product", lambda b, x, y: swapped_product(b, x, y, [0, 2, 1]),
            ["n", 3, 4], ["n", 5, 3], Transpose=0),
    Rewrite("not into its order if the batch moves", lambda b, x, y: swapped_product(b, x, y, [2, 1, 0]),
            [2, 3, 4], [2, 5, 3], Transpose=3),
    Rewrite("into a reshape", lambda b, x: b.transpose(x, [0, 3, 1, 2]), ["n", 4, 5, 1], Transpose=0),
    Rewrite("not into a reshape", lambda b, x: b.transpose(x, [0, 3, 1, 2]), [1, 4, 1, 2], Transpose=1),
])  # fmt: skip


def test_the_smaller_tensor_is_transposed():
    b = built(lambda b, x: b.reduce("Max", conv(b, b.channels_last(x)), [1], keepdims=True), [2, 3, 8, 10])
    optimize(b)
    assert [node[0].shape for node in b.model.graph.nodes if node.op == "Transpose"] == [(2, 4, 1, 8)]


def upsampled(b, x):
    return b.op("Resize", x, None, np.float32([1, 2, 2, 1]), mode="linear")


@pytest.mark.parametrize(
    ("filters", "last", "channel_axis"),
    [(256, upsampled, 1), (2, upsampled, 3), (2, lambda b, x: b.op("PRelu", x, weights(3)), 1)],
)
def test_an_op_stays_channels_first_where_that_costs_little(filters, last, channel_axis):
    build = lambda b, x: last(b, conv(b, conv(b, x, filters), 3))
    assert optimized_counts(build, [1, 12, 12, 8])["Transpose"] == 2
    optimize(b := built(build, [1, 12, 12, 8]))
    (node,) = (node for node in b.model.graph.nodes if node.op in ("Resize", "PRelu"))
    assert node.output.shape.index(3) == channel_axis


def test_a_transpose_that_stays_is_explained():
    b = built(lambda b, x: b.op("Relu", conv(b, b.op("Tanh", x))), ["n", 8, 10, 3])
    optimize(b)
    assert explain_transposes(b) == [
        "Transpose [0, 3, 1, 2] stays between the input x0 and Conv",
        "Transpose [0, 2, 3, 1] stays between Conv and the output y0",
    ]
    assert nchw_advice(b) == [
        "--inputs-as-nchw x0 would remove 1 transpose",
        "--outputs-as-nchw y0 would remove 1 transpose",
    ]


def test_a_flag_that_would_not_help_is_not_advised():
    b = built(lambda b, x: b.op("Trilu", b.transpose(b.op("Trilu", x), [0, 2, 1])), [2, 3, 4])
    optimize(b)
    assert nchw_advice(b) == []


def test_a_pass_that_fails_is_an_error_that_names_it():
    with pytest.raises(InternalError, match="the optimizer pass 'divide' failed: ZeroDivisionError"):
        optimize(built(lambda b, x: x, [2]), passes=[Pass("divide", lambda b: 1 / 0)])
