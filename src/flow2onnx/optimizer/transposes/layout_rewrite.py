"""Changing the graph to follow the plan of layouts: the last step of the TransposeOptimizer.

Each site (an op, or an output of an If or Loop) that the plan gave another order is rebuilt in that order,
with a Transpose before each input and the inverse after each output. That is correct for each site alone,
whatever its neighbours do. Where the plan made neighbours agree, the transposes between them then cancel:

    Conv -> T -> Relu -> T' -> Conv                 as translated; T' undoes T
    Conv -> T -> T' -> Relu -> T -> T' -> Conv      with the Relu rebuilt
    Conv -> Relu -> Conv                            after cancelling
"""

from flow2onnx.builder import Builder
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.edits import replace_uses, sort_nodes
from flow2onnx.ir.liveness import FIRST_STATE
from flow2onnx.optimizer.matching import FIRST_BODY_RESULT
from flow2onnx.optimizer.transposes.axes import AxisMap, Order, PermutedOp, permutation
from flow2onnx.optimizer.transposes.cancellation import merge_transposes
from flow2onnx.optimizer.transposes.layout_cost import Site
from flow2onnx.rewrite import ANY_OP, Rules
from flow2onnx.rewrite.patterns import Perm, behind_transposes, inverse


def apply_plan(b: Builder, sites: list[Site]) -> None:
    """Rebuild each site whose order has changed, and cancel the transposes that meet."""
    changed = [site for site in sites if list(site.order) != sorted(site.order)]
    if changed:
        _permute_control_flow(b, changed)
        _permute_ops(b, changed)
    if _hoist_transposes(b.model.graph):
        sort_nodes(b.model.graph)
        merge_transposes(b)


def _permute_ops(b: Builder, sites: list[Site]) -> None:
    """Rebuild the sites that are ops of the table, and merge transposes in the same walk over the graph."""
    pending = {site.node: (site.axes, site.order) for site in sites if site.axes}
    rebuild = Rules()

    @rebuild.rule(ANY_OP)
    def planned_order(b: Builder, node: Node) -> list[Value] | None:
        if node not in pending:
            return None
        axes, order = pending.pop(node)
        return _permute_op(b, node, axes, order)

    Rules(rebuild, merge_transposes)(b)


def _permute_op(b: Builder, node: Node, axes: AxisMap, order: Order) -> list[Value]:
    """Build `node` in `order`, and return its results transposed back, so that they can replace the old."""
    inputs = list(node.inputs)
    for index, labels in axes.inputs.items():
        inputs[index] = _transposed(b, node[index], permutation(labels, order))
    input_perm = permutation(axes.inputs.get(0, ()), order)
    output_perms = [permutation(labels, order) for labels in axes.outputs]
    op = PermutedOp(b, node, inputs, dict(node.attrs), order, input_perm, output_perms[0])
    if replacement := axes.adjust(op):
        results = [replacement]
    else:
        results = b.ops(node.op, len(node.outputs), *op.inputs, **op.attrs)
    restored = []
    for new, old, perm in zip(results, node.outputs, output_perms):
        # Inference may know less about the new node's shape than was known about the old one's.
        b.assume(new, [old.shape[axis] for axis in perm])
        restored.append(b.transpose(new, inverse(perm)))
    return restored


def _transposed(b: Builder, value: Value, perm: Perm) -> Value:
    """Transpose a value. Mostly that undoes the Transpose before it, and then no node is built to cancel."""
    source, earlier = behind_transposes(value)
    is_undone = all(earlier[axis] == place for place, axis in enumerate(perm))
    return source if is_undone else b.transpose(value, perm)


def _permute_control_flow(b: Builder, sites: list[Site]) -> None:
    """Permute the sites that are outputs of an If or Loop. These nodes are edited in place."""
    slots = [(site.node, site.slot, site.order) for site in sites if site.slot is not None]
    for node, slot, order in slots:
        _permute_slot(b, node, slot, order)
    if slots:
        sort_nodes(b.model.graph)  # the new transposes were added at the ends of their graphs


def _permute_slot(b: Builder, node: Node, slot: int, perm: Perm) -> None:
    """Let output `slot` of an If or Loop pass through that node transposed by `perm`.

    Each value that enters the slot is transposed, and each value that leaves it is transposed back. A
    loop-carried value enters twice, as the initial value and from the body, and leaves twice, into the body
    and as the Loop's output.
    """
    if node.op == "If":
        for branch in node.subgraphs:
            _transpose_input(b, branch.sink, slot, perm)
    elif slot + FIRST_STATE < len(node.inputs):
        body = node.attrs["body"]
        _transpose_input(b, node, slot + FIRST_STATE, perm)
        _transpose_input(b, body.sink, slot + FIRST_BODY_RESULT, perm)
        _replace_with_transposed(b, body.inputs, slot + FIRST_STATE, perm)
    else:
        # This is a scan output. What the body gives for it lacks the first axis, that of the iterations.
        element_perm = tuple(axis - 1 for axis in perm[1:])
        _transpose_input(b, node.attrs["body"].sink, slot + FIRST_BODY_RESULT, element_perm)
    _replace_with_transposed(b, node.outputs, slot, perm)


def _transpose_input(b: Builder, consumer: Node, index: int, perm: Perm) -> None:
    """Insert a Transpose before input `index` of `consumer`."""
    assert consumer.graph is not None
    with b.inside(consumer.graph):
        consumer.set_input(index, b.transpose(consumer[index], perm))


def _replace_with_transposed(b: Builder, values: list[Value], index: int, perm: Perm) -> None:
    """Replace one of a node's outputs, or of a graph's inputs, with a value of the permuted shape.

    The consumers of the old value get the new one transposed back, so they see no change.
    """
    old = values[index]
    assert old.graph is not None
    new = b.value(old.dtype, [old.shape[axis] for axis in perm], old.name)
    new.graph = old.graph
    new.node = old.node
    values[index] = new
    with b.inside(old.graph):
        replace_uses(old, b.transpose(new, inverse(perm)))


def _hoist_transposes(graph: Graph) -> bool:
    """Move each Transpose of a captured value out to the graph that produces it. Tell whether any moved.

    The value is then transposed once, as the plan assumed, and not in each iteration or branch. The caller
    must sort the nodes afterwards.
    """
    moved = False
    for node in list(graph.walk()):
        if not node.output.made_by("Transpose"):
            continue
        home = node[0].graph
        if home is not None and home is not node.graph:
            node.graph = node.output.graph = home
            home.nodes.append(node)
            moved = True
    return moved
