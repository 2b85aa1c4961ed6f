"""Rules that write self-attention in the one form that onnxruntime's transformer optimizer fuses.

Below opset 23, ONNX has no Attention op. But a user can run `onnxruntime.transformers.optimizer` on our
file, which replaces each layer with onnxruntime's own op if the layer is written just as in BERT:

    q, k, v  =  Transpose(Reshape(MatMul(x, W) + B)), each with its own W and B
    scores   =  (1 - Unsqueeze(Unsqueeze(mask))) * number  +  q @ k' / sqrt(size)
    result   =  MatMul(Reshape(Transpose(Softmax(scores) @ v)), W) + B  +  residual

The mask is optional, and has the shape [batch, keys]. The form computes the same without that tool.
"""

import math
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import FUSED_ATTENTION, HEADS, SIZE, Fill, Mask
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.optimizer.fusions.attention.heads import HEADS_FIRST, Heads, split_bias
from flow2onnx.optimizer.fusions.attention.masks import ABSORBS, HIDES, flags_and_number
from flow2onnx.optimizer.matching import operands_in_both_orders
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known, sole
from flow2onnx.targets.attention.layer import AttentionLayer, layer_of
from flow2onnx.targets.attention.score_bounds import always_hides

_write_fusable_form = Rules()
_add_zero_biases = Rules()


def respell_attention(b: Builder) -> bool:
    """Write each attention layer in that form if it can be, and add the biases that the tool requires.

    Tell whether any layer has that form now.
    """
    is_written = _write_fusable_form(b)
    if is_written:
        _add_zero_biases(b)
    return is_written


class DenseLayer(NamedTuple):
    """`x @ weights + bias` for an x of the shape [batch, length, features], with constant weights."""

    x: Value
    weights: Value
    bias: Value | None

    def build(self, b: Builder, factor: float = 1.0) -> Value:
        """Build the layer times `factor`.

        It gets a bias even if that is zeros, since the tool needs the Add.
        """
        zeros = np.zeros(typical(self.weights.shape[1]), self.x.dtype)
        bias = b.reshape(self.bias or b.const(zeros), [-1])
        if math.isclose(factor, 1, rel_tol=1e-6):
            return self.x @ self.weights + bias
        return self.x @ (self.weights * factor) + bias * factor


@_write_fusable_form.rule("Add")
def fusable_attention(b: Builder, node: Node) -> Rewritten:
    """Respell a whole self-attention block, which ends in the Add of its residual, as BERT has it.

    residual + Dense(attention(Dense(x), Dense(x), Dense(x)))  ->  the same, in the form shown above
    """
    for residual, branch in operands_in_both_orders(node):
        if residual.is_const or len(branch.consumers) > 1:
            continue
        output_layer = as_dense_layer(branch)
        merge = sole(output_layer.x, "Reshape") if output_layer else None
        attention = _attention_before_merge(merge) if merge else None
        if output_layer is None or merge is None or attention is None:
            continue
        heads = _build_as_in_bert(b, layer_of(attention))
        if isinstance(heads, NoMatch):
            return heads
        merged = b.op("Reshape", b.transpose(heads, HEADS_FIRST), merge[1], **merge.attrs)
        merged = b.assume(merged, output_layer.x.shape)
        return output_layer._replace(x=merged).build(b) + residual
    return None


@_add_zero_biases.rule("LayerNormalization")
def normalization_with_bias(b: Builder, node: Node) -> list[Value] | None:
    """Give a bias of zeros to a LayerNormalization that has none, since the tool requires one.

    LayerNormalization(x, scale)  ->  LayerNormalization(x, scale, 0)
    """
    x, scale = node[0], node[1]
    if node.optional(2) or scale.static_shape is None:
        return None
    return b.ops(
        node.op, len(node.outputs), x, scale, np.zeros(scale.static_shape, scale.dtype), **node.attrs
    )


def _has_fusable_mask(layer: AttentionLayer) -> bool:
    """Tell whether the layer has no mask, or one that is the same as an added mask of [batch, keys]."""
    if layer.zeroing or len(layer.masks) > 1:
        return False
    return not layer.masks or _as_padding_mask(layer, layer.masks[0]) is not None


def _attention_before_merge(merge: Node) -> Node | None:
    """Return the attention whose heads the Reshape `merge` merges, after a Transpose has put them last."""
    transpose = sole(merge[0], "Transpose")
    if transpose is None or transpose.attrs.get("perm") != HEADS_FIRST:
        return None
    return sole(transpose[0], FUSED_ATTENTION)


def _build_as_in_bert(b: Builder, layer: AttentionLayer) -> Value | NoMatch:
    """Build the layer from its three Dense layers to the product with v, or say why it has no such form."""
    projections = [_projection_that_gives(heads) for heads in (layer.q, layer.k, layer.v)]
    dense_layers = [dense for dense in projections if dense is not None]
    is_self_attention = len(dense_layers) == 3 and len({dense.x for dense in dense_layers}) == 1
    if not is_self_attention or layer.q.dim(HEADS) != layer.k.dim(HEADS):
        return NoMatch("onnxruntime fuses only three Dense layers of one tensor; opset 23 has an op for it")
    if not _has_fusable_mask(layer):
        return NoMatch("onnxruntime fuses only an added mask of [batch, keys]; opset 23 has an op for it")
    if layer.softcap or layer.node.output.dtype != FLOAT32:
        return NoMatch("onnxruntime fuses only float32 without a soft cap; opset 23 has an op for it")

    # The tool takes the usual scale, 1 / sqrt(size), for granted. So any other goes into the weights of q.
    root_of_size = math.sqrt(typical(layer.q.dim(SIZE)))
    q = _split_into_heads(b, dense_layers[0].build(b, layer.scale * root_of_size), layer.q)
    k = _split_into_heads(b, dense_layers[1].build(b), layer.k)
    v = _split_into_heads(b, dense_layers[2].build(b), layer.v)
    scores = b.transpose(q, HEADS_FIRST) @ b.transpose(k, (0, 2, 3, 1)) / root_of_size
    padding = _as_padding_mask(layer, layer.masks[0]) if layer.masks else None
    if padding:
        # The mask comes first in this sum. In the other order, a plain session of onnxruntime would fuse the
        # layer too, and would then read any mask as 0 or 1.
        scores = _build_padding_bias(b, padding) + scores
    return b.op("Softmax", scores, axis=3) @ b.transpose(v, HEADS_FIRST)


def _split_into_heads(b: Builder, projected: Value, heads: Heads) -> Value:
    """Reshape [batch, length, heads * size] to [batch, length, heads, size], with a constant target."""
    _, _, head_count, size = heads.source.shape
    return b.reshape(projected, [0, 0, typical(head_count), typical(size)], zero_copies=True)


def as_dense_layer(value: Value) -> DenseLayer | None:
    """Read `value` as a MatMul of a 3-D tensor by a constant matrix, with or without a constant bias."""
    product = value.made_by("MatMul")
    bias = None
    for constant, other in operands_in_both_orders(value.made_by("Add")):
        if constant.is_const:
            product, bias = sole(other, "MatMul"), constant
            break
    if product is None or not ranks_known(product) or not product[1].is_const:
        return None
    x, weights = product[0], product[1]
    if x.rank != 3 or weights.rank != 2 or (bias and bias.shape != weights.shape[1:]):
        return None
    return DenseLayer(x, weights, bias)


def _projection_that_gives(heads: Heads) -> DenseLayer | None:
    """Return the Dense layer whose result is split into these heads. Its bias may follow the split."""
    split, late_bias = split_bias(heads.source)
    reshape = split.made_by("Reshape")
    if reshape is None or heads.perm != HEADS_FIRST:
        return None
    dense = as_dense_layer(reshape[0])
    if dense is None or dense.x.shape[:2] != split.shape[:2] or (late_bias and dense.bias):
        return None
    return dense._replace(bias=late_bias or dense.bias)


def _as_padding_mask(layer: AttentionLayer, mask: Mask) -> Fill | None:
    """Return the mask as flags of the shape [batch, 1, 1, keys], and the number to add for a hidden key.

    A mask that replaces scores can be added instead only if its keys get no weight whatever the scores are.
    """
    found = flags_and_number(mask)
    if found is None or not found.number < 0:
        return None
    if isinstance(mask, Fill):
        if not -math.inf < mask.number <= HIDES or not always_hides(layer, mask.number):
            return None
        found = mask._replace(number=min(mask.number, ABSORBS))
    if found.flags.rank != 4 or found.flags.shape[1:3] != (1, 1):
        return None
    return found


def _build_padding_bias(b: Builder, padding: Fill) -> Value:
    """Build `(1 - Cast(Unsqueeze(Unsqueeze(flags)))) * number`, from flags of the shape [batch, keys].

    The tool looks for just these nodes. So the flags are first traced back past the model's own Cast and
    Unsqueezes, and any axes of size 1 that remain between the batch and the keys are squeezed.
    """
    flags = padding.flags
    cast = flags.made_by("Cast")
    if cast and flags.dtype.kind == "f":
        flags = cast[0]
    while unsqueeze := flags.made_by("Unsqueeze"):
        axes = unsqueeze.attrs.get("axes")
        key_axis = flags.rank - 1
        if axes not in ((1,), (2,), (1, 2)) or key_axis in unsqueeze.attrs["axes"]:
            break
        flags = unsqueeze[0]
    flags = b.squeeze(flags, range(1, flags.rank - 1))
    is_visible = flags if padding.visible_if else ~flags
    is_visible = b.unsqueeze(b.unsqueeze(is_visible, [1]), [2])
    return (1 - b.cast(is_visible, FLOAT32)) * padding.number
