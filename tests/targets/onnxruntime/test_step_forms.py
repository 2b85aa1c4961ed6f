"""The rules that merge the small nodes of a step. `tests/generation` runs them in whole models."""

from collections import Counter

import numpy as np
import pytest

from flow2onnx.builder import Builder
from flow2onnx.ir import Model
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.onnx_file.encoder import encode
from flow2onnx.precision.block_rounding import in_blocks
from flow2onnx.runtimes.onnxruntime import open_session
from flow2onnx.targets import ONNXRUNTIME, lower
from flow2onnx.targets.onnxruntime.block_kernels import BlockKernels
from flow2onnx.targets.onnxruntime.fast_forms.steps import speed_up_step
from flow2onnx.targets.onnxruntime.own_ops import own_ops
from graphs import weights

X = weights(1, 3, 32, seed=9)


def ops_once_rewritten(build):
    """Count the ops that the rules leave, after asserting that they change no result."""
    results = []
    for is_rewritten in (False, True):
        b = Builder(Model(23), ONNXRUNTIME)
        for index, output in enumerate(build(b, b.input(FLOAT32, X.shape, "x"))):
            b.output(output, f"y{index}")
        if is_rewritten:
            speed_up_step(b)
        lower(b, ONNXRUNTIME)
        results.append(open_session(bytes(encode(b.model))).run(None, {"x": X}))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return Counter(node.op for node in b.model.graph.nodes)


def in_bits(b, x, width, bits, seed):
    blocks = in_blocks(weights(width, 32, seed=seed), bits, None, has_signed_scales=True, name="")
    return BlockKernels().product(b, x, blocks, is_tied=False)


def test_products_of_one_tensor_become_one_for_each_kind_of_weight():
    def build(b, x):
        floats = [x @ weights(32, width, seed=width) for width in (8, 16, 24)]
        return [*floats, *(in_bits(b, x, 16, bits, seed) for seed, bits in enumerate([4, 8, 4]))]

    ops = ops_once_rewritten(build)
    assert (ops["MatMul"], ops["MatMulNBits"], ops["Split"]) == (1, 2, 2)


def test_a_product_with_a_weight_that_is_also_looked_up_stays_apart():
    def build(b, x):
        table = b.const(weights(32, 16))
        return x @ table, x @ weights(32, 8, seed=1), b.gather(table, b.op("ArgMax", x, axis=2))

    assert ops_once_rewritten(build)["Split"] == 0


@pytest.mark.parametrize("is_bias", [False, True])
def test_a_residual_sum_joins_its_normalization_and_a_bias_does_not(is_bias):
    def build(b, x):
        total = x + (weights(32) if is_bias else b.op("Tanh", x))
        return -total, b.op("RMSNormalization", total, weights(32, seed=1), axis=2, epsilon=0.1), total

    ops = ops_once_rewritten(build)
    assert (ops["SkipSimplifiedLayerNormalization"], ops["Add"]) == ((0, 1) if is_bias else (1, 0))


@pytest.mark.parametrize("has_other_angles", [False, True])
def test_queries_and_keys_are_rotated_together_only_by_the_same_angles(has_other_angles):
    def build(b, x):
        def rotated(x, heads, seed):
            angles = weights(1, 3, 4, seed=seed)
            return b.op("RotaryEmbedding", x, np.cos(angles), np.sin(angles), num_heads=heads)

        q = rotated(x @ weights(32, 32, seed=1), 4, 0)
        k = rotated(x @ weights(32, 16, seed=2), 2, int(has_other_angles))
        lengths = b.const(np.int32([2])), b.const(np.int32(3))
        inputs = [q, k, in_bits(b, x, 16, 8, 3), None, None, *lengths]
        shapes = [X.shape, (1, 2, 3, 8), (1, 2, 3, 8)]
        return own_ops(b, "GroupQueryAttention", inputs, FLOAT32, shapes, num_heads=4, kv_num_heads=2)

    assert ops_once_rewritten(build)["RotaryEmbedding"] == 1 + has_other_angles
