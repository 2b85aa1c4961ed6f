"""Simpler branches and loops."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.edits import replace_uses
from flow2onnx.ir.liveness import FIRST_STATE, drop_unused_outputs_of
from flow2onnx.rewrite import Rules

simplify_control_flow = Rules()


@simplify_control_flow.rule("If")
def decided_branch(b: Builder, node: Node) -> list[Value] | None:
    """If(constant, then, else)  ->  the branch that is taken"""
    if not node[0].is_const:
        return None
    return b.inline(node.attrs["then_branch" if node[0].item() else "else_branch"])


@simplify_control_flow.rule("If")
def same_in_both_branches(b: Builder, node: Node) -> None:
    """If(c, then: x, else: x)  ->  x"""
    for output, one, other in zip(node.outputs, *(branch.outputs for branch in node.subgraphs)):
        if one is other:
            replace_uses(output, one)


@simplify_control_flow.rule("Loop")
def unchanging_state(b: Builder, node: Node) -> None:
    """A Loop's state that every round hands on, or sets to its initial value  ->  that initial value"""
    body: Graph = node.attrs["body"]
    for k, parameter in enumerate(body.inputs[FIRST_STATE:]):
        initial = node[k + FIRST_STATE]
        if body.sink[k + 1] in (parameter, initial):
            replace_uses(parameter, initial)
            replace_uses(node.outputs[k], initial)


@simplify_control_flow.rule("If", "Loop")
def unused_outputs(b: Builder, node: Node) -> None:
    """a, unused = If(...)  ->  a = If(...), and the same for a Loop"""
    drop_unused_outputs_of(node)


@simplify_control_flow.rule("Gather")
def packed_and_picked(b: Builder, node: Node) -> Value | None:
    """Gather(Concat(..., Unsqueeze(i), ...), its position)  ->  i, as in `x[:, round]`"""
    axis, index = node.attrs["axis"], node[1]
    if not index.is_const or index.known_shape != () or node[0].known_shape is None:
        return None
    joined = node[0].made_by("Concat")
    parts = joined.operands if joined and joined.attrs["axis"] == axis else [node[0]]
    if any(part.known_shape is None or part.shape[axis] != 1 for part in parts):
        return None
    packed = parts[index.item()].made_by("Unsqueeze") if -len(parts) <= index.item() < len(parts) else None
    return packed[0] if packed and packed.attrs.get("axes") == (axis,) else None
