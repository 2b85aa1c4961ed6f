"""Replaces the ops that opsets 23 and 24 added for transformers with their formulas.

A conversion does not choose these ops for a target that lacks them, so they mostly come from an ONNX file.
"""

import math

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import product_by_groups
from flow2onnx.formulas.elementwise import widened
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import NoMatch, Rewritten
from flow2onnx.targets.decompositions.attention import score_bias
from flow2onnx.targets.decompositions.gaps import Decompositions
from flow2onnx.targets.target import target_of

decompositions = Decompositions()

_SWAP_HEADS_AND_LENGTH = (0, 2, 1, 3)


@decompositions.of("Swish")
def swish(b: Builder, node: Node) -> Value:
    """Replace Swish(x) with x * Sigmoid(alpha * x)."""
    x, alpha = node[0], node.attrs.get("alpha", 1)
    return x * b.op("Sigmoid", x if alpha == 1 else x * alpha)


@decompositions.of("RMSNormalization")
def rms_normalization(b: Builder, node: Node) -> Value:
    """Replace RMSNormalization(x, scale) with x / Sqrt(Mean(x * x) + epsilon) * scale."""
    x = widened(b, node[0])
    mean_square = b.reduce("Mean", x * x, range(node.attrs["axis"], x.rank), keepdims=True)
    return b.cast(x / b.op("Sqrt", mean_square + node.attrs.get("epsilon", 1e-5)), node[1].dtype) * node[1]


@decompositions.of("RotaryEmbedding")
def rotary_embedding(b: Builder, node: Node) -> Rewritten:
    """Replace a RotaryEmbedding with the rotation of each pair (u, v) of a head's features.

    (u, v)  ->  (u * cos - v * sin, u * sin + v * cos)

    The pairs are neighbours if the op is `interleaved`, and otherwise lie half the rotated width apart.
    """
    x, is_merged = node[0], node[0].rank == 3
    heads = node.attrs.get("num_heads", 1) if is_merged else 1
    if not isinstance(x.shape[-1], int):
        return NoMatch("the size of its heads is open")
    size = x.shape[-1] // heads
    width = node.attrs.get("rotary_embedding_dim") or size
    if is_merged:
        x = b.reshape(x, [0, 0, heads, size], zero_copies=True)
    tables = [b.gather(table, node[3]) if node.optional(3) else table for table in (node[1], node[2])]
    cos, sin = (b.unsqueeze(table, [2 if is_merged else 1]) for table in tables)  # the axis of the heads
    if node.attrs.get("interleaved"):
        u, v = (b.unsqueeze(b.slice(x, [start], [width], [3], [2]), [4]) for start in (0, 1))
        cos, sin = b.unsqueeze(cos, [4]), b.unsqueeze(sin, [4])
        pairs = b.concat([u * cos - v * sin, u * sin + v * cos], 4)
        parts = [b.reshape(pairs, [0, 0, 0, width], zero_copies=True)]
    else:
        u, v = (b.slice(x, [start], [start + width // 2], [3]) for start in (0, width // 2))
        parts = [u * cos - v * sin, u * sin + v * cos]
    if width < size:
        parts.append(b.slice(x, [width], [size], [3]))
    y = b.concat(parts, 3)
    return b.reshape(y, [0, 0, heads * size], zero_copies=True) if is_merged else y


@decompositions.of("Attention")
def attention_with_split_heads(b: Builder, node: Node) -> list[Value] | None:
    """Turn an Attention on [batch, length, heads * size] into one on [batch, heads, length, size].

    Some runtimes have only that form, and `attention` takes only that form apart.
    """
    if node[0].rank != 3:
        return None
    attrs = dict(node.attrs)
    query_heads, key_heads = attrs.pop("q_num_heads"), attrs.pop("kv_num_heads")
    tensors = []
    for x, heads in zip(node.operands, (query_heads, key_heads, key_heads)):
        split = b.reshape(x, [0, 0, heads, b.dim(x, 2) / heads], zero_copies=True)
        tensors.append(b.transpose(split, _SWAP_HEADS_AND_LENGTH))
    y, *others = b.ops("Attention", len(node.outputs), *tensors, *node.inputs[3:], **attrs)
    merged = [0, 0, b.dim(y, 3) * query_heads]
    return [b.reshape(b.transpose(y, _SWAP_HEADS_AND_LENGTH), merged, zero_copies=True), *others]


@decompositions.of("Attention")
def attention_with_full_mask(b: Builder, node: Node) -> Value | None:
    """Unsqueeze the mask of an Attention to four dims, for a runtime that takes only such a mask."""
    mask = node.optional(3)
    if mask is None or mask.rank == 4 or len(node.outputs) > 1 or not target_of(b).allows("Attention"):
        return None
    inputs = [*node.inputs[:3], b.unsqueeze(mask, range(4 - mask.rank)), *node.inputs[4:]]
    return b.op("Attention", *inputs, **node.attrs)


@decompositions.of("Attention")
def attention(b: Builder, node: Node) -> Rewritten:
    """Replace an Attention on tensors of four dims with its formula.

    Attention(q, k, v, mask)  ->  Softmax(q * scale @ Transpose(k) + bias) @ v

    The keys and values are first appended to `past_key` and `past_value`, if the node has those. A query
    whose keys are all masked out gives zeros.
    """
    has_window = any(node.attrs.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if has_window or node.optional(6) or len(node.outputs) > 3:
        return NoMatch("it has a window or the lengths of its keys, or gives its scores")
    q, k, v = node.operands[:3]
    if q.rank != 4 or not all(isinstance(dim, int) for dim in (q.shape[1], k.shape[1], q.shape[3])):
        return NoMatch("the number or the size of its heads is open")
    if node.optional(4):
        k, v = b.concat([node[4], k], 2), b.concat([node[5], v], 2)
    size = b.dim(q, 3).item()
    scores = product_by_groups(b, q * node.attrs.get("scale", size**-0.5), b.transpose(k, (0, 1, 3, 2)))
    if cap := node.attrs.get("softcap"):
        scores = b.op("Tanh", scores / cap) * cap
    bias = score_bias(b, node, b.dim(k, 2))
    weights = b.op("Softmax", widened(b, scores if bias is None else scores + bias), axis=3)
    y = product_by_groups(b, b.cast(weights, v.dtype), v)
    if bias is not None and node.optional(3):
        y = b.where(b.reduce("Max", bias, [-1], keepdims=True) > -math.inf, y, 0)
    return [b.cast(y, q.dtype), k, v][: len(node.outputs)]
