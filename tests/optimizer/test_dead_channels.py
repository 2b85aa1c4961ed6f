import numpy as np
import pytest

from flow2onnx.optimizer import optimize
from graphs import built, optimized_counts, weights

SHAPE = ["n", 40, 5, 5]


def channels_left(dead, *, dtype=np.float32, kernel=1, pad=0, is_read_twice=False, tiny=0):
    """Check the numbers of a block with 48 channels, and return how many its depthwise layer keeps."""
    filters = weights(48, 1, 3, 3)
    filters[np.random.default_rng(0).permutation(48)[:dead]] = tiny

    def build(b, x):
        stored = lambda array: b.cast(b.const(array.astype(dtype)), np.float32)
        x = b.op("Clip", b.op("Conv", x, stored(weights(48, 40, 1, 1) / 6), weights(48)), 0.0, 6.0)
        x = b.op("Tanh", b.op("Conv", x, stored(filters), weights(48, seed=1), group=48, pads=[1] * 4))
        y = b.op("Conv", x, stored(weights(40, 48, kernel, kernel) / 8), weights(40), pads=[pad] * 4)
        return y + b.reduce("Max", x, [1], keepdims=True) if is_read_twice else y

    assert optimized_counts(build, SHAPE)["Conv"] == 3
    b = built(build, SHAPE)
    optimize(b)
    assert all(each.dtype == dtype for each in b.model.graph.constants() if each.shape[2:] == (1, 1))
    return max(node.attrs.get("group", 1) for node in b.model.graph.nodes)


@pytest.mark.parametrize(("dead", "left"), [(0, 48), (15, 48), (16, 32), (31, 32), (47, 16), (48, 48)])
def test_dead_channels_go_in_whole_blocks(dead, left):
    assert channels_left(dead) == left


@pytest.mark.parametrize("options", [{"dtype": np.float16}, {"kernel": 3}])
def test_narrow_weights_and_a_larger_kernel(options):
    assert channels_left(20, **options) == 32


@pytest.mark.parametrize("options", [{"kernel": 3, "pad": 1}, {"is_read_twice": True}, {"tiny": 1e-30}])
def test_look_alikes_keep_all_channels(options):
    assert channels_left(20, **options) == 48


def separable(b, x, activation, first_bias):
    """Return the first two layers of a block whose first 16 channels of 32 are dead."""
    filters = weights(32, 1, 3, 3)
    filters[:16] = 0
    x = b.op(activation, b.op("Conv", x, weights(32, 40, 1, 1) / 60, first_bias))
    return b.op("Relu", b.op("Conv", x, filters, weights(32), group=32))


def test_a_nan_that_only_a_dead_channel_has_still_spreads():
    bias = np.repeat(np.float32([-9, 9]), 16)
    build = lambda b, x: b.op("Conv", separable(b, x, "Sqrt", bias), weights(8, 32, 1, 1))
    assert optimized_counts(build, SHAPE)["Conv"] == 3


def test_convolutions_do_not_move_into_a_loop():
    def build(b, x):
        y = separable(b, x, "Relu", weights(32, seed=1))
        body = lambda i, total: [None, total + b.reduce("Sum", b.op("Conv", y, weights(8, 32, 1, 1)))]
        return b.loop(body, [b.const(0.0, np.float32)], count=b.dim(x, 0))[0]

    b = built(build, SHAPE)
    optimize(b)
    assert sum(node.op == "Conv" for node in b.model.graph.nodes) >= 2
