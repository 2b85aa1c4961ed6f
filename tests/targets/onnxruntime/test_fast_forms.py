"""The forms of `--target onnxruntime` give the default file's numbers, and only it writes them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from flow2onnx.onnx_file.encoder import encode
from flow2onnx.options import Options
from flow2onnx.runtimes.child_process import Child
from flow2onnx.targets import ONNXRUNTIME, target_for
from graphs import assert_same, checked_session, op_counts, weights
from in_releases import feed_of, lowered, outputs_in
from target_probes.environments import runtime_of

NAMED = target_for(Options(targets=("onnxruntime",)))
IMAGE = ["n", 16, 9, 8]
END = np.iinfo(np.int64).max


def encoded(build, shape, target=NAMED, opset=18, dtype=np.float32):
    return bytes(encode(lowered(build, [np.zeros(0, dtype)], target, shapes=[shape], opset=opset)))


def compared(build, shape, opset=18):
    """Return the fast file, once it has given the default file's results at three sizes, one of them 0."""
    fast, default = (encoded(build, shape, target, opset) for target in (NAMED, ONNXRUNTIME))
    found, expected = checked_session(fast), checked_session(default, optimized=False)
    for size in (0, 1, 3):
        sizes = {"n": size, "steps": 3 - size, "w": 20 + size}
        feed = feed_of([weights(*(sizes.get(dim, dim) for dim in shape))])
        assert_same(found.run(None, feed), expected.run(None, feed), 1e-4)
    return fast


def assert_untouched(build, shape, **options):
    fast, default = (onnx.load_from_string(encoded(build, shape, t, **options)) for t in (NAMED, ONNXRUNTIME))
    assert (fast.graph.node, fast.graph.initializer) == (default.graph.node, default.graph.initializer)


def reorders(model, tmp_path):
    """Count how often onnxruntime moves an image into the blocked layout or out of it."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 4
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    counts = op_counts((tmp_path / "loaded.onnx").read_bytes())
    return counts["ReorderInput"] + counts["ReorderOutput"]


def conv(b, x, filters, size=1, seed=0, **attrs):
    kernel = weights(filters, x.shape[1] // attrs.get("group", 1), size, size, seed=seed) / 4
    return b.op("Conv", x, kernel.astype(x.dtype), weights(filters, seed=seed).astype(x.dtype), **attrs)


def excited(b, x):
    x = conv(b, x, 32)
    x = x * b.op("Sigmoid", x)
    gate = b.op("Sigmoid", conv(b, b.op("Relu", conv(b, b.op("GlobalAveragePool", x), 16)), 32))
    return x * gate


def squeeze_and_excite(b, x):
    return conv(b, excited(b, x), 16)


def gated(b, x):
    x = conv(b, x, 16)
    halves = [conv(b, x, 16, 2, seed, dilations=(2, 2), pads=(2, 2, 0, 0)) for seed in (1, 2)]
    return conv(b, b.op("Tanh", halves[0]) * b.op("Sigmoid", halves[1]), 16)


def cell(b, x, channels=11):
    x = b.op("Clip", conv(b, x, channels), 0.0, 6.0)
    pooled = b.op("AveragePool", x, kernel_shape=(3, 3), pads=(1, 1, 1, 1))
    joined = b.concat([pooled + conv(b, x, channels, 3, group=channels, pads=(1, 1, 1, 1)), x], 1)
    parameters = [np.abs(weights(2 * channels, seed=seed)) + 0.5 for seed in range(4)]
    return b.op("BatchNormalization", joined, *parameters)


def odd_channels(b, x):
    return conv(b, cell(b, x), 16)


def padded_pool(b, x, fill=0.0):
    padded = b.pad(conv(b, x, 16), [0, 0, 1, 0], [0, 0, 1, 2], fill)
    return conv(b, b.op("MaxPool", padded, kernel_shape=(3, 3), strides=(2, 2)), 16)


def shifted(b, x, start=1, size=1):
    x = b.slice(b.pad(x, [0] * 4, [0, 0, 1, 1]), [start] * 2, [END] * 2, [2, 3])
    return conv(b, b.op("AveragePool", x, kernel_shape=(size, size), strides=(2, 2)), 16)


def attention(b, x, has_bias=True, axis=3, masks=False):
    def heads(seed, perm):
        projected = x @ (weights(8, 8, seed=seed) / 3)
        projected = projected + weights(8, seed=seed) if has_bias or seed else projected
        return b.transpose(b.reshape(projected, [0, 0, 2, 4], zero_copies=True), perm)

    scores = heads(0, (0, 2, 1, 3)) @ heads(1, (0, 2, 3, 1)) / 3.0
    scores = scores + weights(2, 1, 1) if masks else scores
    mixed = b.transpose(b.op("Softmax", scores, axis=axis) @ heads(2, (0, 2, 1, 3)), (0, 2, 1, 3))
    return b.reshape(mixed, [0, 0, 8], zero_copies=True)


def residual(b, x):
    return b.op("LayerNormalization", x + b.op("Tanh", x), weights(8).astype(x.dtype), axis=2)


@pytest.mark.parametrize(
    ("build", "shape", "counts"),
    [
        (squeeze_and_excite, IMAGE, {"Resize": 1}),
        (gated, ["n", 16, 4, "w"], {"Conv": 4}),
        (odd_channels, ["n", 16, 4, "w"], {"Conv": 3}),
        (padded_pool, IMAGE, {"Pad": 0, "Conv": 3}),
    ],
)
def test_an_image_stays_in_the_blocked_layout(build, shape, counts, opset, tmp_path):
    fast = compared(build, shape, opset)
    assert {op: op_counts(fast)[op] for op in counts} == counts
    # One reorder leads in and one leads out. A CPU without that layout, such as an ARM one, has none.
    assert reorders(fast, tmp_path) in (0, 2)


def test_channels_are_filled_to_whole_blocks():
    graph = onnx.load_from_string(encoded(odd_channels, IMAGE)).graph
    kernels = [tuple(tensor.dims) for tensor in graph.initializer if len(tensor.dims) == 4]
    assert kernels == [(16, 16, 1, 1), (16, 1, 3, 3), (16, 32, 1, 1)]


@pytest.mark.parametrize("shape", [IMAGE, ["n", 16, 1, "w"]])
def test_a_shift_follows_the_strided_convolution(shape):
    nodes = onnx.load_from_string(compared(shifted, shape)).graph.node
    assert [node.op_type for node in nodes if node.op_type in ("Pad", "AveragePool", "Conv", "Slice")][
        -2:
    ] == [
        "Conv",
        "Slice",
    ]


def test_another_shift_stays_before_the_convolution():
    nodes = onnx.load_from_string(compared(lambda b, x: shifted(b, x, start=2), IMAGE)).graph.node
    assert [node.op_type for node in nodes] == ["Pad", "Slice", "Conv"]


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: conv(b, conv(b, b.op("Sigmoid", conv(b, x, 11)), 11, 3, group=11), 16),
        lambda b, x: b.op("Conv", conv(b, conv(b, x, 2), 2, group=2), np.float32([[[[1]], [[-2]]]])),
        shifted,
    ],
)
def test_infinity_and_nan_spread_no_further(build, odd):
    x = weights(1, 16, 9, 8)
    x[0, 3, 5, 5] = odd
    expected = checked_session(encoded(build, IMAGE, ONNXRUNTIME), optimized=False).run(None, feed_of([x]))
    assert_same(checked_session(encoded(build, IMAGE)).run(None, feed_of([x])), expected, 1e-4)


def test_attention_is_one_op(opset):
    assert op_counts(compared(attention, ["n", "steps", 8], opset)) == {"Attention": 1}


@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e30])
def test_attention_gives_nan_where_its_formula_does(odd):
    x = weights(2, 5, 8)
    x[0, 1, 2] = odd
    found, expected = (
        checked_session(encoded(attention, x.shape, target)).run(None, feed_of([x]))
        for target in (NAMED, ONNXRUNTIME)
    )
    assert_same(found, expected, 1e-4)


def test_a_residual_is_not_fused_with_its_normalization():
    assert op_counts(compared(residual, ["n", "steps", 8])) == {"Tanh": 1, "Sum": 1, "LayerNormalization": 1}


def test_the_oldest_release_runs_every_form():
    def build(b, image, tokens):
        layers = (squeeze_and_excite, gated, odd_channels, padded_pool, shifted)
        return [*(layer(b, image) for layer in layers), residual(b, attention(b, tokens))]

    feeds = [[weights(2, 16, 9, 8), weights(*rows, 8)] for rows in [(2, 5), (0, 5), (2, 0)]]
    model = lowered(build, feeds[0], NAMED, shapes=[IMAGE, ["rows", "steps", 8]])
    assert NAMED.oldest_releases(model) == {"onnxruntime": ("1.18",)}
    with Child() as child:
        found = outputs_in(runtime_of("onnxruntime:1.18"), child, model, *feeds)
    default = lowered(build, feeds[0], ONNXRUNTIME, shapes=[IMAGE, ["rows", "steps", 8]])
    session = checked_session(bytes(encode(default)), optimized=False)
    assert_same(found, [y for feed in feeds for y in session.run(None, feed_of(feed))], 1e-4)


LOOK_ALIKES = {
    "a gate on an image of any size": (squeeze_and_excite, ["n", 16, 4, "w"]),
    "a gated image that is an output": (excited, IMAGE),
    "odd channels that are an output": (cell, IMAGE),
    "odd channels that a Softmax mixes": (
        lambda b, x: conv(b, b.op("Softmax", cell(b, x), axis=3), 16),
        IMAGE,
    ),
    "odd channels before a costly layer": (lambda b, x: conv(b, cell(b, x, 4), 256, 5), IMAGE),
    "a sum of two layouts": (lambda b, x: conv(b, cell(b, x, 5) + conv(b, x, 10), 16), IMAGE),
    "a pad of ones": (lambda b, x: padded_pool(b, x, 1.0), IMAGE),
    "a pool of several pixels": (lambda b, x: shifted(b, x, size=2), IMAGE),
    "a softmax over the queries": (lambda b, x: attention(b, x, axis=2), [2, 5, 8]),
    "a projection without a bias": (lambda b, x: attention(b, x, has_bias=False), [2, 5, 8]),
    "a masked attention": (lambda b, x: attention(b, x, masks=True), [2, 5, 8]),
    "a bias before a normalization": (
        lambda b, x: b.op("LayerNormalization", x + weights(8), weights(8), axis=2),
        [2, 5, 8],
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays(name):
    assert_untouched(*LOOK_ALIKES[name])


@pytest.mark.parametrize(("build", "shape"), [(squeeze_and_excite, IMAGE), (residual, [2, 5, 8])])
def test_float16_stays(build, shape):
    assert_untouched(build, shape, dtype=np.float16)


@pytest.mark.parametrize("names", [("onnxruntime:1.23",), ("onnxruntime", "coreml")])
def test_a_file_for_other_runtimes_stays_standard(names):
    model = onnx.load_from_string(encoded(attention, [2, 5, 8], target_for(Options(targets=names))))
    assert {node.domain for node in model.graph.node} == {""}
