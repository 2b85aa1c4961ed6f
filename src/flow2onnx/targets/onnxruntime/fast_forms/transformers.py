"""Rules for the layers of a transformer."""

import math

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.optimizer.fusions.attention.heads import HEADS_FIRST
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, scalar, sole
from flow2onnx.targets.onnxruntime.fusable_attention import as_dense_layer
from flow2onnx.targets.onnxruntime.own_ops import own_op

speed_up_transformers = Rules()

_KEYS_LAST = (0, 2, 3, 1)


@speed_up_transformers.rule("Add")
def residual_as_sum(b: Builder, node: Node) -> Value | None:
    """Write the residual Add before a LayerNormalization as a Sum, so that onnxruntime does not fuse them.

    LayerNormalization(x + y)  ->  LayerNormalization(Sum(x, y))

    On a CPU, the fused SkipLayerNormalization takes several times as long as its parts. A residual that
    something else reads too is never fused.
    """
    if node.output.dtype != FLOAT32 or not ranks_known(node) or node.output.rank != 3:
        return None
    if node[0].shape != node[1].shape or [each.op for each in node.output.consumers] != [
        "LayerNormalization"
    ]:
        return None
    return b.op("Sum", *node.inputs)


@speed_up_transformers.rule("Reshape")
def self_attention(b: Builder, node: Node) -> Value | None:
    """Replace self-attention as `fusable_attention.py` spells it with onnxruntime's own op.

    merge(Softmax(split(q) @ split(k)' / number) @ split(v))  ->  Attention(x, weights, biases)

    Here q, k and v are Dense layers of x, which the op computes too. Attention with a mask is left alone,
    since the op is no faster for it. The op MultiHeadAttention would be as fast, but up to onnxruntime 1.23
    it crashes the process on an empty input.
    """
    merge = _sole_transpose(node[0], HEADS_FIRST)
    weighted_sum = sole(merge[0], "MatMul") if merge else None
    softmax = sole(weighted_sum[0], "Softmax") if weighted_sum else None
    if weighted_sum is None or softmax is None or softmax.attrs["axis"] != 3 or node.output.dtype != FLOAT32:
        return None
    division = sole(softmax[0], "Div")
    product = sole(division[0], "MatMul") if division else None
    divisor = scalar(division[1]) if division and division[1].known_shape == () else None
    if product is None or divisor is None or not 1 <= divisor < math.inf:
        return None
    moves = zip((product[0], product[1], weighted_sum[1]), (HEADS_FIRST, _KEYS_LAST, HEADS_FIRST))
    splits = [split for value, perm in moves if (split := _split_into_heads(value, perm))]
    layers = [layer for split in splits if (layer := as_dense_layer(split[0])) and layer.bias]
    if len(layers) < 3 or len({(layer.x, split.output.shape) for layer, split in zip(layers, splits)}) > 1:
        return None
    if node.output.known_shape != splits[0][0].shape:
        return None
    weights = _joined(b, [layer.weights for layer in layers])
    biases = _joined(b, [layer.bias for layer in layers if layer.bias])
    settings = {"num_heads": typical(splits[0].output.shape[2]), "scale": 1 / divisor}
    return own_op(b, "Attention", [layers[0].x, weights, biases], FLOAT32, node.output.shape, **settings)


def _sole_transpose(value: Value, perm: tuple[int, ...]) -> Node | None:
    transpose = sole(value, "Transpose")
    return transpose if transpose and transpose.attrs.get("perm") == perm else None


def _split_into_heads(value: Value, perm: tuple[int, ...]) -> Node | None:
    """Return the Reshape of [batch, length, features] into heads that gives `value` once it is transposed."""
    transpose = _sole_transpose(value, perm)
    split = sole(transpose[0], "Reshape") if transpose else None
    if split is None or not ranks_known(split) or split[0].rank != 3:
        return None
    *rows, heads, size = split.output.shape
    is_fixed = isinstance(heads, int) and isinstance(size, int) and heads * size > 0
    return split if is_fixed and split[0].shape == (*rows, heads * size) else None


def _joined(b: Builder, constants: list[Value]) -> Value:
    """Return constants of one shape, joined along their last axis."""
    *rows, width = constants[0].shape
    return b.computed(_side_by_side, constants, FLOAT32, (*rows, len(constants) * width))


def _side_by_side(*arrays: Array) -> Array:
    return np.concatenate(arrays, axis=-1)
