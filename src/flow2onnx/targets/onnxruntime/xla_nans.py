"""Keeps NaN and -infinity in the max pools and the resizes of JAX, where onnxruntime's kernels lose them.

TensorFlow's ops of the same names give no such promise, so they get no extra nodes.
"""

import math

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.value_facts import may_be_nan
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import scalar
from flow2onnx.targets.onnxruntime.cures import cured_copy

nans_as_in_xla = Rules()

_RUNTIME = "onnxruntime"


def _needs_cure(node: Node) -> bool:
    """Tell whether the node is from XLA, and none of these rules made it."""
    return node.origin.is_xla and _RUNTIME not in node.origin.cured_for


@nans_as_in_xla.rule("MaxPool")
def _max_pool_that_keeps_nan(b: Builder, node: Node) -> Value | None:
    """Make a MaxPool give NaN for a window with a NaN, and -infinity for a window of only that.

    MaxPool(x)  ->  MaxPool(x) / (1, or NaN for a window with a NaN, or 0 for a window of only -infinity)

    The kernel passes over a NaN, and gives the lowest finite float for a window of only -infinity. An
    AveragePool over the same windows sees both. HardSigmoid, which is Clip(alpha * x + beta, 0, 1) and keeps
    a NaN, turns its result into the divisor. onnxruntime runs both ops in the blocked layout of its
    convolutions, whereas IsNaN and Where would make it convert the tensor there and back.
    """
    x = node[0]
    if not _needs_cure(node) or not may_be_nan(x):
        return None
    if _is_never_negative(x):
        # Every average is 0 or more, so adding 1 and clipping gives 1.
        divisor = b.op("HardSigmoid", b.op("AveragePool", x, **node.attrs), alpha=1.0, beta=1.0)
    else:
        # This is 0 for -infinity, NaN for NaN, and 1 for all else. The smallest normal float times the lowest
        # finite one is about -4, so adding 6 takes every finite number past 1, where it is clipped.
        flags = b.op("HardSigmoid", x, alpha=float(np.finfo(x.dtype).tiny), beta=6.0)
        # A window with any other element has an average of at least 1 / size, which is scaled up to 1.
        size = math.prod(node.attrs["kernel_shape"])
        divisor = b.op("HardSigmoid", b.op("AveragePool", flags, **node.attrs), alpha=2.0 * size, beta=0.0)
    return cured_copy(b, node, _RUNTIME) / divisor


def _is_never_negative(x: Value) -> bool:
    """Tell whether `x` comes from an activation that gives no negative number."""
    while node := x.made_by("Cast", "Transpose"):
        x = node[0]
    if clip := x.made_by("Clip"):
        lowest = scalar(clip.optional(1))
        return lowest is not None and lowest >= 0
    return x.made_by("Abs", "Relu", "Sigmoid") is not None


@nans_as_in_xla.rule("Resize")
def _resize_that_spreads_nan(b: Builder, node: Node) -> Value | None:
    """Make a linear Resize spread a NaN or an infinity over its whole channel, as JAX does.

    Resize(x, linear)  ->  Resize(x, linear) + ReduceSum(x * 0), over the resized axes

    JAX resizes by multiplying with a matrix of weights. Most weights are 0, and 0 times a NaN or an infinity
    is NaN, so one such pixel spoils its whole channel. Resize reads only the neighbouring pixels.
    """
    x, scales = node[0], node.optional(2)
    if not _needs_cure(node) or node.attrs.get("mode") != "linear" or not may_be_nan(x):
        return None
    if scales is None or not scales.is_const:
        return None
    axes = np.flatnonzero(scales.array() != 1).tolist()
    return cured_copy(b, node, _RUNTIME) + b.reduce("Sum", x * 0, axes, keepdims=True)
