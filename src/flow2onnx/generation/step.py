"""The optimizer's pass that turns a language model's whole call into its step.

It runs once the layers of attention and the rotary embeddings are single nodes. All other nodes stay as they
are, and from then on see only the new tokens.
"""

from typing import TypeAlias

from flow2onnx.builder import Builder
from flow2onnx.builder.run_time_checks import check_at_run_time
from flow2onnx.formulas.attention import FUSED_ATTENTION, HEADS, LENGTH, SIZE, Bias, FusedAttention, Mask
from flow2onnx.generation import interface
from flow2onnx.generation.interface import BATCH, PAST_SEQUENCE, SEQUENCE, TOTAL_SEQUENCE, Layers
from flow2onnx.generation.positions import follow_position_ids
from flow2onnx.generation.reach import Reach, read_reach, step_bias
from flow2onnx.generation.token_flow import TokenFlow, no_step
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import INT64
from flow2onnx.ir.edits import detach, is_check, remove_dead_nodes, replace_uses, sort_nodes
from flow2onnx.optimizer.fusions.attention.heads import Heads, heads_of

# For each pair of new keys and values, those two joined with the past ones.
_Caches: TypeAlias = dict[tuple[Heads, Heads], tuple[Value, Value]]


def derive_step(b: Builder) -> Layers:
    """Give the model a mask, positions and a cache, or refuse it with the reason why it can have none."""
    model = b.model
    remove_dead_nodes(model.graph)
    flow = TokenFlow(model)
    flow.refuse_other_mixing()
    layers = [node for node in flow.nodes if node.op == FUSED_ATTENTION]
    if not layers:
        raise no_step("it has no layer of attention")
    reaches = _reaches(b, flow, layers)
    for node in model.graph.nodes:
        # A check of the whole text's length makes no sense in the step, which sees only the new tokens.
        if is_check(node) and node[0] in flow.of_length:
            detach(node)

    (ids,) = model.graph.inputs
    with b.inside(model.graph):
        attention_mask = b.input(INT64, [BATCH, TOTAL_SEQUENCE], interface.ATTENTION_MASK)
        limits = [follow_position_ids(b, flow)]
        if limit := min((reach.limit for reach in reaches if reach.limit), default=None):
            check_at_run_time(b, b.dim(attention_mask, 1) <= limit, f"the text has over {limit} tokens")
            limits.append(limit)
        caches: _Caches = {}
        for node, reach in zip(layers, reaches):
            b.origin = node.origin
            bias = step_bias(b, reach, attention_mask, b.dim(ids, 1), node.output.dtype)
            bias = b.assume(bias, [BATCH, len(reach.slopes) or 1, SEQUENCE, TOTAL_SEQUENCE])
            replace_uses(node.output, _attend_to_cache(b, FusedAttention.of(node), bias, caches))
    sort_nodes(model.graph)
    remove_dead_nodes(model.graph)
    return Layers(
        query_heads=typical(layers[0].output.shape[HEADS]),
        hidden_size=_hidden_size(flow),
        longest_window=max((reach.window for reach in reaches if reach.window), default=None),
        most_tokens=min(filter(None, limits), default=None),
    )


def _reaches(b: Builder, flow: TokenFlow, layers: list[Node]) -> list[Reach]:
    """Return the reach of each layer. Most layers share their masks, which are then read only once."""
    by_masks: dict[tuple[Mask, ...], Reach] = {}
    reaches = []
    for node in layers:
        layer = FusedAttention.of(node)
        if any((x.shape[0], x.shape[LENGTH]) != (BATCH, SEQUENCE) for x in (layer.q, layer.k, layer.v)):
            raise no_step("attention is not over the tokens of each text", node)
        if layer.masks not in by_masks:
            by_masks[layer.masks] = read_reach(b.model, flow, node)
        reaches.append(by_masks[layer.masks])
    return reaches


def _attend_to_cache(b: Builder, layer: FusedAttention, bias: Value, caches: _Caches) -> Value:
    """Build the layer with the past keys and values before its own, and with `bias` as its only mask.

    Layers that share their keys and values, as the later ones of Gemma 4 do, share one entry of `caches`.
    """
    k, v = heads_of(layer.k), heads_of(layer.v, may_scale=False)
    if (k, v) not in caches:
        name = f"{interface.PAST}.{len(caches)}"
        caches[k, v] = _appended(b, k.transposed(b), f"{name}.key"), _appended(b, layer.v, f"{name}.value")
    keys, values = caches[k, v]
    return layer._replace(
        k=keys, v=values, scale=layer.scale * k.scale, masks=(Bias(bias),), zeroing=None, is_step=True
    ).node(b)


def _appended(b: Builder, new: Value, name: str) -> Value:
    """Add an input for the past part of `new`, and an output for the two joined. Return the joined tensor."""
    past = b.input(new.dtype, [BATCH, new.shape[HEADS], PAST_SEQUENCE, new.shape[SIZE]], name)
    present = b.concat([past, new], LENGTH)
    b.output(present, interface.present_name(name))
    return present


def _hidden_size(flow: TokenFlow) -> int:
    """Return the width of a token's embedding: that of the first tensor with a vector for each token."""
    return next(typical(node.output.shape[-1]) for node in flow.nodes if node.output.rank >= 3)
