"""Carrying a plan out: each site that changed gets transposes all around it, and neighbours cancel."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.edits import replace_uses, sort_nodes
from flow2onnx.optimizer.transposes.axes import AxisMap, Order, Permuted, permutation
from flow2onnx.optimizer.transposes.cancellation import merge_transposes
from flow2onnx.optimizer.transposes.layout_cost import Site
from flow2onnx.rewrite import ANY_OP, Rules
from flow2onnx.rewrite.patterns import Perm, inverse


def apply_plan(b: Builder, sites: list[Site]) -> None:
    changed = [site for site in sites if list(site.order) != sorted(site.order)]
    slots = [(site.node, site.slot, site.order) for site in changed if site.slot is not None]
    for node, slot, order in slots:
        _permute_slot(b, node, slot, order)
    if slots:
        sort_nodes(b.model.graph)
    ops = {site.node: (site.axes, site.order) for site in changed if site.axes}
    rebuild = Rules()
    rebuild.rule(ANY_OP)(lambda b, node: _permute_op(b, node, *ops.pop(node)) if node in ops else None)
    if changed:
        Rules(rebuild, merge_transposes)(b)
    if _hoist_transposes(b.model.graph):
        sort_nodes(b.model.graph)
        merge_transposes(b)


def _permute_op(b: Builder, node: Node, axes: AxisMap, order: Order) -> list[Value]:
    inputs = list(node.inputs)
    for index, labels in axes.inputs.items():
        inputs[index] = b.transpose(node[index], permutation(labels, order))
    perms = [permutation(labels, order) for labels in axes.outputs]
    input_perm = permutation(axes.inputs.get(0, ()), order)
    op = Permuted(b, node, inputs, dict(node.attrs), order, input_perm, perms[0])
    result = axes.adjust(op)
    results = [result] if result else b.ops(node.op, len(node.outputs), *op.inputs, **op.attrs)
    return [
        b.transpose(b.assume(new, [old.shape[axis] for axis in perm]), inverse(perm))
        for new, old, perm in zip(results, node.outputs, perms)
    ]


def _permute_slot(b: Builder, node: Node, slot: int, perm: Perm) -> None:
    """Let one result of an If, or one state or scan output of a Loop, travel permuted."""
    if node.op == "If":
        for branch in node.subgraphs:
            _permute_read(b, branch.sink, slot, perm)
    elif slot + 2 >= len(node.inputs):
        _permute_read(b, node.attrs["body"].sink, slot + 1, tuple(axis - 1 for axis in perm[1:]))
    else:
        body = node.attrs["body"]
        _permute_read(b, node, slot + 2, perm)
        _permute_read(b, body.sink, slot + 1, perm)
        _permute_made(b, body.inputs, slot + 2, perm)
    _permute_made(b, node.outputs, slot, perm)


def _permute_read(b: Builder, reader: Node, index: int, perm: Perm) -> None:
    assert reader.graph is not None
    with b.inside(reader.graph):
        reader.set_input(index, b.transpose(reader[index], perm))


def _permute_made(b: Builder, values: list[Value], index: int, perm: Perm) -> None:
    old = values[index]
    assert old.graph is not None
    values[index] = new = b.value(old.dtype, [old.shape[axis] for axis in perm], old.name)
    new.graph, new.node = old.graph, old.node
    with b.inside(old.graph):
        replace_uses(old, b.transpose(new, inverse(perm)))


def _hoist_transposes(graph: Graph) -> bool:
    """Transpose a captured tensor once, where it is made, and not in each round or branch."""
    moved = False
    for node in list(graph.walk()):
        home = node[0].graph if node.output.made_by("Transpose") else None
        if home is not None and home is not node.graph:
            node.graph = node.output.graph = home
            home.nodes.append(node)
            moved = True
    return moved
