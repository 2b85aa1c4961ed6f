"""Spelling the attention of a language model's step as onnxruntime's GroupQueryAttention.

That op writes the new keys and values into the past ones' buffer if the caller binds both to the same memory,
as onnxruntime-genai does. All other spellings copy the whole cache on each step.

The op has no mask. It takes the number of tokens of each text, and assumes that they stand at the start of
the cache, which is wrong for padding on the left. So every text is given the full length, and the step's own
bias hides the padding. That bias holds the sliding window too, since the op's window would count padding.

Once the cache holds tokens, the op takes several new ones only for a batch of one, and else raises an error.
"""

import math

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import BATCH, FUSED_ATTENTION, HEADS, LENGTH, SIZE, FusedAttention
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import FLOAT32, INT32
from flow2onnx.ir.edits import replace_uses, sort_nodes
from flow2onnx.optimizer.fusions.attention.heads import HEADS_FIRST, heads_of, with_heads_merged
from flow2onnx.rewrite import Rules
from flow2onnx.targets.attention.key_value_cache import cache_of
from flow2onnx.targets.attention.layer import layer_of
from flow2onnx.targets.attention.plain import tidy_up
from flow2onnx.targets.onnxruntime.own_ops import own_ops

GROUP_QUERY_ATTENTION = "GroupQueryAttention"
_HEAD_SIZE_MULTIPLE = 8  # the kernel takes no other size

_write_op = Rules()


def write_group_query_attention(b: Builder) -> None:
    """Spell all the layers of a step as this op, or none, since the caller treats all caches alike."""
    if all(_fits(node) for node in b.model.graph.walk() if node.op == FUSED_ATTENTION):
        _write_op(b)
        sort_nodes(b.model.graph)
        tidy_up(b)


def _fits(node: Node) -> bool:
    """Tell whether a layer belongs to a step, has a cache of its own, and has sizes that the kernel takes."""
    layer = FusedAttention.of(node)
    if not layer.is_step or node.output.dtype != FLOAT32 or cache_of(layer_of(node)) is None:
        return False
    is_shared = sum(each.op == FUSED_ATTENTION for each in layer.k.consumers) > 1
    size = layer.k.shape[SIZE]
    return not is_shared and size == layer.v.shape[SIZE] and typical(size) % _HEAD_SIZE_MULTIPLE == 0


@_write_op.rule(FUSED_ATTENTION)
def group_query_attention(b: Builder, node: Node) -> Value:
    """Replace a layer and the two Concats of its cache with one node.

    FusedAttention(q, Concat(past keys, k), Concat(past values, v), bias)
        ->  GroupQueryAttention(q, k, v, past keys, past values, lengths, bias)
    """
    layer, cache = FusedAttention.of(node), cache_of(layer_of(node))
    assert cache is not None
    q, bias = heads_of(layer.q), layer.masks[0].tensor
    new = [
        with_heads_merged(b, _with_length_first(b, x))
        for x in (q.transposed(b), cache.keys[1], cache.values[1])
    ]
    heads, size = typical(q.dim(HEADS)), typical(q.dim(SIZE))
    total = b.cast(b.dim(bias, 3), INT32)
    last_places = b.expand(total - 1, [b.dim(bias, BATCH)])
    past = [cache.keys[0], cache.values[0]]
    present_shape = (*past[0].shape[:LENGTH], bias.shape[3], size)
    scale = layer.scale * q.scale
    y, *present = own_ops(
        b,
        GROUP_QUERY_ATTENTION,
        [*new, *past, last_places, total, None, None, None, bias],
        FLOAT32,
        [new[0].shape, present_shape, present_shape],
        num_heads=heads,
        kv_num_heads=typical(layer.k.shape[HEADS]),
        scale=None if math.isclose(scale, size**-0.5, rel_tol=1e-6) else scale,
        softcap=layer.softcap,
    )
    for concat, joined in zip(cache, present):
        replace_uses(concat.output, joined)
    return b.transpose(b.reshape(y, [0, 0, heads, size], zero_copies=True), HEADS_FIRST)


def _with_length_first(b: Builder, x: Value) -> Value:
    """Return [batch, heads, length, size] as [batch, length, heads, size], by undoing its Transpose."""
    heads = heads_of(x, may_scale=False)
    return b.transpose(heads.source, [heads.perm[axis] for axis in HEADS_FIRST])
