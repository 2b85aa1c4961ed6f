"""Of two equal forms, the one that runtimes have the better kernels for. These run once layouts are set.

onnxruntime runs these forms in the blocked layout of its convolutions, and the others only in the plain one.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, sole, varying_axes

choose_runtime_forms = Rules()

_EPSILON = 2.0**-16  # some runtimes refuse 0, and this one leaves the sum with the variance exactly 1


@choose_runtime_forms.rule("ReduceMean")
def global_pool(b: Builder, node: Node) -> Value | None:
    """ReduceMean(image, axes=[2, 3])  ->  GlobalAveragePool(image)"""
    x = node[0]
    if not ranks_known(node) or x.rank != 4 or node.attrs.get("axes") != (2, 3):
        return None
    if x.dtype not in (FLOAT32, FLOAT16) or not _follows_convolution(x):
        return None
    pooled = b.op("GlobalAveragePool", x)
    return pooled if node.attrs["keepdims"] else b.squeeze(pooled, [2, 3])


@choose_runtime_forms.rule("Add")
def batch_norm(b: Builder, node: Node) -> Value | None:
    """image * scale + shift, both per channel  ->  BatchNormalization(image)"""
    if not ranks_known(node) or node.output.rank != 4 or node.output.dtype != FLOAT32:
        return None
    scaled, shift = sorted(node.operands, key=lambda value: value.is_const)
    if (product := sole(scaled, "Mul")) is None or not ranks_known(product):
        return None
    x, scale = sorted(product.operands, key=lambda value: value.is_const)
    is_per_channel = all(v.is_const and varying_axes(v, 4) == [1] for v in (scale, shift))
    if x.shape != node.output.shape or not is_per_channel or not _follows_convolution(x):
        return None
    scale, shift = b.reshape(scale, [-1]), b.reshape(shift, [-1])
    mean, variance = (np.full(scale.array().shape, number, FLOAT32) for number in (0, 1 - _EPSILON))
    return b.op("BatchNormalization", x, scale, shift, mean, variance, epsilon=_EPSILON)


def _follows_convolution(value: Value) -> bool:
    """Then the tensor is channels-first, and the image is not empty, which a pool would refuse."""
    for _ in range(8):
        if value.node is None or value.made_by("Conv", "MaxPool", "AveragePool"):
            return value.node is not None
        sources = [v for v in value.node.operands if v.node and (v.known_shape or ())[2:] == value.shape[2:]]
        if not sources or value.made_by("Transpose"):
            return False
        value = sources[-1]
    return False
