"""Rewrites an Attention's `is_causal` and bool mask as an additive mask, which every runtime gets right."""

import math

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import BOOL
from flow2onnx.rewrite import NoMatch, Rewritten
from flow2onnx.targets.decompositions.gaps import Decompositions
from flow2onnx.targets.decompositions.sizes import positions
from flow2onnx.targets.traits import Kind, Trait

decompositions = Decompositions()

# The positions of the optional inputs `attn_mask`, `past_key` and `nonpad_kv_seqlen`.
_MASK = 3
_PAST_KEYS = 4
_KEY_COUNTS = 6
_SHORT_MASKS_OPSET = 24  # from this opset on, a mask may be shorter than the keys, and hides the rest


@decompositions.of("Attention", blamed=[Trait(Kind.CAUSAL), Trait(Kind.MASK_OF_FLAGS)])
def with_added_mask(b: Builder, node: Node) -> Rewritten:
    """Replace `is_causal` and a bool mask with one float mask, which is -inf at each masked key.

    Attention(q, k, v, is_causal=1)  ->  Attention(q, k, v, Where(key > past length + query, -inf, 0))
    """
    if node.optional(_KEY_COUNTS):
        return NoMatch("each row of the batch has its own number of keys")
    key_count = b.dim(node[1], -2)
    if past := node.optional(_PAST_KEYS):
        key_count = key_count + b.dim(past, -2)
    mask = score_bias(b, node, key_count)
    inputs = [*node.inputs[:_MASK], mask, *node.inputs[_MASK + 1 :]]
    return b.ops(node.op, len(node.outputs), *inputs, **node.attrs_with(is_causal=None))


def score_bias(b: Builder, node: Node, key_count: Value) -> Value | None:
    """Return what the mask and `is_causal` add to the scores, which is -inf for a hidden key.

    `key_count` includes the keys in the cache (`past_key`). Those come first, and every query sees them. The
    sequence length is axis -2, whether the heads have an axis of their own or not.
    """
    dtype, bias = node[0].dtype, node.optional(_MASK)
    zero, hidden = b.const(0, dtype), b.const(-math.inf, dtype)
    if bias is not None:
        bias = b.where(bias, zero, hidden) if bias.dtype == BOOL else b.cast(bias, dtype)
        if b.opset >= _SHORT_MASKS_OPSET:
            missing = key_count - b.dim(bias, -1)
            if not missing.is_const or missing.item():
                bias = b.pad(bias, [0] * bias.rank, [*[0] * (bias.rank - 1), missing], hidden)
    if not node.attrs.get("is_causal"):
        return bias
    last_seen = positions(b, b.dim(node[0], -2), 0, 2)
    if past := node.optional(_PAST_KEYS):
        last_seen = last_seen + b.dim(past, -2)
    return b.where(b.range(key_count) > last_seen, hidden, zero if bias is None else bias)
