"""The rule that spells a `FusedAttention` in plain ops, which every opset and every target has."""

from collections.abc import Callable
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import FUSED_ATTENTION, FusedAttention, masked, product_by_groups
from flow2onnx.ir import Node, Value
from flow2onnx.optimizer.clean_up import clean_up
from flow2onnx.optimizer.fusions.products import fuse_products
from flow2onnx.optimizer.preferred_forms import PreferredForms
from flow2onnx.optimizer.reshapes import collapse_reshapes
from flow2onnx.optimizer.shape_arithmetic import shorten_shape_arithmetic
from flow2onnx.optimizer.transposes.absorption import into_reshape
from flow2onnx.optimizer.transposes.cancellation import merge_transposes
from flow2onnx.rewrite import Rewritten, Rules
from flow2onnx.rewrite.patterns import behind_transposes

write_plain_ops = Rules()
# Removes the Transposes and Reshapes that a spelling has made redundant.
tidy_up = Rules(merge_transposes, collapse_reshapes, fuse_products, clean_up, shorten_shape_arithmetic)
tidy_up.rule("Transpose")(into_reshape)


def plain_ops_where(is_better: Callable[[FusedAttention], bool]) -> PreferredForms:
    """Return a target's preference for plain ops over Attention in each layer where `is_better` holds."""
    rules = Rules()

    @rules.rule(FUSED_ATTENTION)
    def preferred_formula(b: Builder, node: Node) -> Rewritten:
        return formula_of_attention(b, node) if is_better(FusedAttention.of(node)) else None

    def spell(b: Builder) -> None:
        if b.supports("Attention") and rules(b):
            tidy_up(b)

    return PreferredForms(attention=(spell,))


@write_plain_ops.rule(FUSED_ATTENTION)
def formula_of_attention(b: Builder, node: Node) -> Value:
    """Write the layer's formula, with its masks as the source had them.

    FusedAttention(q, k, v, masks)  ->  Softmax(masks(scale * q @ k')) @ v

    The scale goes on q, which is smaller than the scores, and keeps a float16 product from overflowing.
    """
    layer = FusedAttention.of(node)
    scale = layer.scale / (layer.softcap or 1)
    scores = _raw_scores(b, layer.q if scale == 1 else layer.q * scale, layer)
    if layer.softcap:
        scores = b.op("Tanh", scores) * layer.softcap
    for mask in layer.masks:
        scores = masked(b, scores, mask)
    probabilities = b.op("Softmax", b.cast(scores, layer.softmax_dtype), axis=3)
    if layer.zeroing:
        probabilities = masked(b, probabilities, layer.zeroing)
    return product_by_groups(b, b.cast(probabilities, layer.v.dtype), layer.v)


def _raw_scores(b: Builder, q: Value, layer: FusedAttention) -> Value:
    """Build q @ k'. In a step that is (k @ q')', since one token's scores are far smaller than the cache."""
    if layer.is_step:
        swapped = partial(b.transpose, perm=(0, 1, 3, 2))
        return product_by_groups(b, q, layer.k, lambda rows, keys: swapped(keys @ swapped(rows)))
    k, (batch, heads, length, size) = behind_transposes(layer.k)
    return product_by_groups(b, q, b.transpose(k, (batch, heads, size, length)))
