"""Computing the logits of only each text's last token, since generation reads no others.

The product with the vocabulary is a third of a small model's work, and the logits of a long prompt take
gigabytes. But a lower precision is best measured on all tokens. So this has two parts. `pick_tokens` makes
the end of the model work on the tokens that a further input names, and the search for a precision names them
all. `keep_last_tokens` then replaces that input.
"""

from flow2onnx.builder import Builder
from flow2onnx.builder.subgraphs import copy_node
from flow2onnx.formulas.attention import FUSED_ATTENTION
from flow2onnx.generation.interface import ATTENTION_MASK, BATCH, KEPT_TOKENS, SEQUENCE
from flow2onnx.generation.token_flow import TokenFlow
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.ir.edits import remove_dead_nodes, replace_uses, sort_nodes
from flow2onnx.rewrite import Rules
from flow2onnx.source.language_model import INPUT_IDS


def pick_tokens(b: Builder) -> None:
    """Compute the logits of only those tokens whose places a new input [batch, kept] holds."""
    graph = b.model.graph
    start, nodes = _end_of_model(b)
    with b.inside(graph):
        kept = b.input(INT64, [BATCH, "kept"], KEPT_TOKENS)
        picked = b.op("GatherND", start, b.unsqueeze(kept, [2]), batch_dims=1)
        copies = {start: b.assume(picked, [*kept.shape, *start.shape[2:]])}
        for node in nodes:
            copies.update(zip(node.outputs, copy_node(b, node, copies)))
    graph.sink.set_input(0, copies[graph.outputs[0]])
    remove_dead_nodes(graph)


def _end_of_model(b: Builder) -> tuple[Value, list[Node]]:
    """Return the earliest tensor from which alone the logits follow, and the nodes in between.

    That is usually the sum after the last attention. Going back from the logits, we keep the set of tensors
    that the nodes so far need. It ends at attention, or at a node that needs the number of tokens.
    """
    graph = b.model.graph
    flow = TokenFlow(b.model)
    start = graph.outputs[0]
    needed, passed = {start}, list[Node]()
    count = 0  # of the passed nodes that follow `start`
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        if node.op == FUSED_ATTENTION or not flow.of_length.isdisjoint(node.operands):
            break
        needed = needed.difference(node.outputs).union(flow.of_tokens.intersection(node.operands))
        passed.append(node)
        if len(needed) == 1 and (only := next(iter(needed))).shape[:2] == (BATCH, SEQUENCE):
            start, count = only, len(passed)
    return start, passed[:count][::-1]


def keep_last_tokens(b: Builder) -> None:
    """Replace the input of `pick_tokens` with the place of each text's last real token among the new ones."""
    graph = b.model.graph
    inputs = {value.name: value for value in graph.inputs}
    if KEPT_TOKENS not in inputs:
        return
    with b.inside(graph):
        mask = inputs[ATTENTION_MASK]
        of_new = b.slice(mask, [-b.dim(inputs[INPUT_IDS], 1)], [b.dim(mask, 1)], [1])
        last = b.op("ArgMax", b.cast(of_new, FLOAT32), axis=1, keepdims=1, select_last_index=1)
    replace_uses(inputs[KEPT_TOKENS], b.assume(last, [BATCH, 1]))
    graph.inputs.remove(inputs[KEPT_TOKENS])
    sort_nodes(graph)
    Rules()(b)  # infers the new shapes
