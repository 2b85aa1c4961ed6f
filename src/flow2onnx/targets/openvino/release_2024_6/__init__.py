"""What OpenVINO 2024.6 needs beyond the later releases.

Its support table records which single nodes run. This package works around the faults that the table does not
show, such as those that appear only in a second inference, on large integers, or in a pair of nodes.
"""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import INT64
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known
from flow2onnx.targets.decompositions.gaps import Decompositions
from flow2onnx.targets.openvino.release_2024_6.control_flow import (
    copy_moved_states,
    guard_idle_loops,
    mend_dynamic_ifs,
    vectors_from_empty,
)
from flow2onnx.targets.openvino.release_2024_6.exact_choices import choose_without_floats
from flow2onnx.targets.openvino.release_2024_6.scatters import scatter_by_elements
from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Passes, Target
from flow2onnx.targets.traits import Kind, Trait

_rules = Decompositions()


@_rules.of("Reshape", blamed=[Trait(Kind.SCALAR_RESULT)])
def scalar_by_squeeze(b: Builder, node: Node) -> Value:
    """Replace a Reshape to a scalar with a Squeeze of all axes, each of which must have a size of 1."""
    return b.squeeze(node[0], range(node[0].rank))


@_rules.rule("ReduceMax", "ReduceMin")
def extreme_of_three_parts(b: Builder, node: Node) -> Value | None:
    """Repeat the second input of a two-input Concat that a ReduceMax or ReduceMin reduces along its axis.

    ReduceMax(Concat(x, y))  ->  ReduceMax(Concat(x, y, y))

    The result is the same. OpenVINO 2024.6 turns the first form into Max(x, y), which is right only if x and
    y have a size of 1 along that axis.
    """
    joined = node[0].made_by("Concat")
    if not joined or len(joined.inputs) != 2 or not ranks_known(node, joined) or node.optional(1):
        return None
    rank = joined.output.rank
    axis = joined.attrs["axis"] % rank
    is_reduced = axis in [each % rank for each in node.attrs.get("axes", range(rank))]
    if not is_reduced or all(part.shape[axis] == 1 for part in joined.operands):
        return None
    return b.op(node.op, b.concat([*joined.operands, joined[1]], axis), **node.attrs)


@_rules.rule("Softsign")
def softsign_by_formula(b: Builder, node: Node) -> Value:
    """Replace Softsign(x) with x / (|x| + 1), since the op gives 1 for every element in some graphs."""
    return node[0] / (b.op("Abs", node[0]) + 1)


def _count_indices_from_start(b: Builder) -> None:
    """Add the size of the axis to each negative index of a GatherElements, which would otherwise read 0."""
    gathers = {node for node in b.model.graph.walk() if node.op == "GatherElements" and ranks_known(node)}
    rules = Rules()

    @rules.rule("GatherElements")
    def indices_from_start(b: Builder, node: Node) -> Value | None:
        if node not in gathers or (node[1].is_const and (node[1].array() >= 0).all()):
            return None
        x, places = node[0], b.cast(node[1], INT64)
        size = b.dim(x, node.attrs["axis"])
        return b.op(node.op, x, places + b.cast(places < 0, INT64) * size, **node.attrs)

    if gathers:
        rules(b)


def _read_unused_inputs(b: Builder) -> None:
    """Give each input that nothing reads a Shape node, whose result nothing reads either.

    OpenVINO 2024.6 drops such an input as it loads the file, and then fails on a feed that has it.
    """
    graph = b.model.graph
    with b.inside(graph), b.as_written():  # or a static shape would become a constant
        for x in graph.inputs:
            if not x.consumers:
                b.shape(x)


OPENVINO_2024_6 = Target(
    "2024.6",
    limits=(support_table("openvino-2024.6"), vectors_from_empty),
    rules=_rules,
    passes=Passes(
        before_rules=(
            scatter_by_elements,
            _count_indices_from_start,
            guard_idle_loops,
            mend_dynamic_ifs,
            choose_without_floats,
        ),
        last_edits=(
            copy_moved_states,
            _read_unused_inputs,
        ),
    ),
)
