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
