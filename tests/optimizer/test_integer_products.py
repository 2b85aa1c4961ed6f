"""Products of 8-bit integers become MatMulInteger, and LoRA adapters are merged into their weights."""

import tracemalloc

import numpy as np

from flow2onnx.onnx_file.encoder import encode
from flow2onnx.optimizer import optimize
from flow2onnx.targets import ONNXRUNTIME, lower
from graphs import Rewrite, built, rewrite_table, weights

INTEGERS = np.clip(weights(48, 40) * 90, -128, 127).astype(np.int8)


def quantized(b, x, dtype=np.int32, limit=127):
    return b.cast(b.cast(b.op("Clip", b.op("Round", x * 90), -limit, limit), np.int8), dtype)


def stored(b, dtype=np.int32, integers=INTEGERS):
    return b.cast(b.const(integers), dtype)


def through_floats(b, x):
    product = b.op("Gemm", b.reshape(quantized(b, x, np.float32), [-1, 40]), stored(b, np.float32), transB=1)
    return b.cast(b.reshape(product, [-1, 6, 8]), np.int32)


def unsigned(b, x):
    return b.cast(b.cast(b.op("Clip", x * 200, 0, 255), np.uint8), np.int32) @ stored(b)


def low_rank(b, seed=0):
    return b.const(weights(160, 2, seed=seed)) @ b.const(weights(2, 160)) * 0.5


def adapter(b, x, seed=0):
    return x @ weights(160, 2, seed=seed) @ weights(2, 160) * 0.5


KERNEL = weights(160, 160)
REWRITES = [
    Rewrite("int8", lambda b, x: quantized(b, x) @ stored(b), ["n", 48], MatMulInteger=1, Round=0, Cast=0),
    Rewrite("at opset 11", lambda b, x: quantized(b, x) @ stored(b), ["n", 48], opset=11, MatMulInteger=1),
    Rewrite("through floats", through_floats, ["n", 5, 8], MatMulInteger=1, Cast=0, Transpose=0),
    Rewrite("uint8", unsigned, ["n", 2, 48], MatMulInteger=1, QuantizeLinear=0),
    Rewrite("small", lambda b, x: quantized(b, x) @ stored(b, integers=INTEGERS[:4, :3]), [2, 4], MatMul=0),
    Rewrite("bounds between integers", lambda b, x: quantized(b, x, limit=9.6) @ stored(b), [2, 48], Round=1),
    Rewrite("float inputs", lambda b, x: x @ stored(b, np.float32), ["n", 48], MatMulInteger=0),
    Rewrite("float weights", lambda b, x: quantized(b, x, np.float32) @ weights(4, 3), [2, 4], Gemm=1),
    Rewrite("LoRA in the weights", lambda b, x: x @ (KERNEL + low_rank(b)), ["n", 160], Gemm=1, Add=0, Mul=0),
    Rewrite(
        "two updates of one weight",
        lambda b, x: x @ (KERNEL + low_rank(b)) @ (KERNEL + low_rank(b, seed=1)),
        ["n", 3, 160],
        Gemm=1,
        Add=1,
    ),
    Rewrite("LoRA beside", lambda b, x: x @ KERNEL + weights(160) + adapter(b, x), ["n", 160], Gemm=1, Add=0),
    Rewrite("on a sequence", lambda b, x: adapter(b, x) + (x @ KERNEL + 1), ["n", 3, 160], MatMul=1, Add=1),
    Rewrite("of another input", lambda b, x: x @ KERNEL + adapter(b, x * x), ["n", 3, 160], MatMul=3),
]
test_rewrites = rewrite_table(REWRITES)


def test_both_operands_are_unsigned():
    """uint8 times int8 would saturate on a CPU without VNNI, and int8 inputs have only a slow kernel."""
    b = built(lambda b, x: quantized(b, x) @ stored(b), ["n", 48])
    optimize(b)
    (product,) = (node for node in b.graph.nodes if node.op == "MatMulInteger")
    assert {value.dtype.name for value in product.operands} == {"uint8"}


def test_merged_weights_are_held_one_at_a_time():
    kernels = [weights(256, 256, seed=seed) for seed in range(20)]

    def layers(b, x):
        for seed, kernel in enumerate(kernels):
            x = x @ (kernel + b.const(weights(256, 2, seed=seed)) @ b.const(weights(2, 256)))
        return x

    tracemalloc.start()
    b = built(layers, ["n", 256])
    optimize(b)
    lower(b, ONNXRUNTIME)
    size = sum(len(chunk) for chunk in encode(b.model).chunks())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(b.graph.nodes) == 20 and peak < size / 2
