"""`AttentionLayer`: a `FusedAttention` node, with its inputs traced back to where a spelling takes them."""

from typing import NamedTuple

from flow2onnx.formulas.attention import Fill, FusedAttention, Mask
from flow2onnx.ir import Node
from flow2onnx.ir.dims import Shape
from flow2onnx.optimizer.fusions.attention.heads import Heads, heads_of


class AttentionLayer(NamedTuple):
    """The parts of an attention layer. A field without a comment is explained in `FusedAttention`."""

    node: Node
    q: Heads
    k: Heads
    v: Heads
    scale: float  # the product of the scales on q, on k and on the scores
    softcap: float | None
    masks: list[Mask]
    zeroing: Fill | None
    scores_shape: Shape


def layer_of(node: Node) -> AttentionLayer:
    """Read a `FusedAttention` node."""
    fused = FusedAttention.of(node)
    q, k, v = heads_of(fused.q), heads_of(fused.k), heads_of(fused.v, may_scale=False)
    scale = fused.scale * q.scale * k.scale
    masks = list(fused.masks)
    return AttentionLayer(node, q, k, v, scale, fused.softcap, masks, fused.zeroing, fused.scores_shape)
