"""Lowering, the last step before a model is encoded: rewriting it into ops that its opset and target have.

In memory an op has one form at every opset, and a few ops are our own, such as `Check` and `SpaceToBatch`.
`lower` writes them all in standard ONNX, and runs the target's passes, each in its phase.
"""

from collections.abc import Iterable

from flow2onnx.builder import Builder
from flow2onnx.builder.measured_sizes import write_measured_shapes
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Graph, Node
from flow2onnx.ir.invariants import check_invariants
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.block_ops import expand_block_ops
from flow2onnx.targets.attention.plain import write_plain_ops
from flow2onnx.targets.error_function import expand_error_functions
from flow2onnx.targets.limits import Gap
from flow2onnx.targets.narrow_weights import store_narrow_weights
from flow2onnx.targets.opsets import for_older_opsets, respell
from flow2onnx.targets.portable_forms import portable_forms
from flow2onnx.targets.run_time_checks import expand_checks
from flow2onnx.targets.served import BeyondReleases
from flow2onnx.targets.shared_weights import store_shared_weights_once
from flow2onnx.targets.target import Target


def lower(b: Builder, target: Target, *, narrows_weights: bool = True) -> None:
    """Rewrite the model for its opset and for `target`, or refuse it with a list of what cannot run.

    Afterwards the model can only be encoded, since its nodes are no longer in the form that rules expect.
    """
    for note in target.notes:
        b.note(note)
    for add_checks in target.passes.input_checks:
        add_checks(b, target)
    # The optimizer leaves these only if it is stopped early. A block op adds a check, so this comes first.
    private_ops = Rules(expand_block_ops, write_plain_ops)
    if any(node.op in private_ops.by_op for node in b.model.graph.walk()):
        private_ops(b)
    expand_checks(b, target)
    store_shared_weights_once(b)
    for guard in target.passes.node_guards:
        guard(b, target)
    _rules_for_every_file(b, target)(b)
    if target.can_refuse or target.warnings or target.passes.before_rules or target.rules.by_op:
        _close_gaps_or_refuse(b, target)
    for edit in target.passes.last_edits:
        edit(b)
    if narrows_weights:
        store_narrow_weights(b, target)
    write_measured_shapes(b)
    for node in b.model.graph.walk():
        if not node.domain:
            respell(b, node)
    _give_outputs_their_own_nodes(b, b.model.graph)
    check_invariants(b.model.graph)


def _rules_for_every_file(b: Builder, target: Target) -> Rules:
    """Return the rules of the first walk: those for the opset, the portable forms, and the workarounds.

    Portable forms cost onnxruntime the same, and are right in other runtimes too. Workarounds avoid kernels
    that are wrong or inaccurate. An imported file, which was ONNX to begin with, gets no workarounds. It gets
    the portable forms only if the user names a runtime that has a support table.
    """
    standard = Rules(expand_error_functions, for_older_opsets)
    if not b.model.is_imported:
        return Rules(standard, portable_forms, target.passes.wanted_workarounds())
    return Rules(standard, portable_forms) if target.is_measured else standard


def _close_gaps_or_refuse(b: Builder, target: Target) -> None:
    """Apply the target's rules, and refuse the model if a gap is left: something that a runtime cannot do.

    This is a walk of its own, so that no workaround for onnxruntime's accuracy undoes one of those rules.
    If leaving out optional releases may help (see `releases.py`), this raises `BeyondReleases` instead.
    """
    from flow2onnx.targets.obstacles import gaps_left, note_warnings, refuse_obstacles

    b.target = target
    b.folds_weights = True
    try:
        for prepare in target.passes.before_rules:
            prepare(b)
        Rules(for_older_opsets, target.rules)(b)
        gaps = gaps_left(b.model, target)
    except UnsupportedError as error:  # a rule has given up, and left the graph half rewritten
        if releases := _optional_releases_to_blame(target, ()):
            raise BeyondReleases(releases) from error
        raise
    if gaps and (releases := _optional_releases_to_blame(target, [each.gap for each in gaps])):
        raise BeyondReleases(releases)
    refuse_obstacles(b.model, gaps)
    note_warnings(b.model, target)


def _optional_releases_to_blame(target: Target, gaps: Iterable[Gap]) -> frozenset[str]:
    """Return the optional releases without which the model may be lowered after all, as "NAME:VERSION".

    Those are the ones that have gaps left. If none has, they are all suspect, since a rule that closed one of
    their gaps may have made the node at which another release fails.

    One result never mixes numbered releases with editions, such as TensorRT-RTX, so that neither kind is
    given up because of a rewrite that only the other needs. The result is the first of these that is not
    empty: the editions with gaps, the numbered releases with gaps, all numbered releases, all editions.
    """
    optional = {release for served in target.served for release in served.optional}
    editions = {release for release in optional if release.is_edition}
    with_gaps = optional & {gap.release for gap in gaps}
    return frozenset(map(str, with_gaps & editions or with_gaps or optional - editions or editions))


def _give_outputs_their_own_nodes(b: Builder, graph: Graph) -> None:
    """Put an Identity before each output that no node of its own computes, in `graph` and its subgraphs.

    ONNX names an output by the node that computes it in that very graph. So a constant, a value of an outer
    graph, or a value that is an output twice needs a copy. So does an input, unless it is an input of the
    main graph that has the output's name.
    """
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            _give_outputs_their_own_nodes(b, subgraph)
    is_main_graph = graph is b.model.graph
    seen = set()
    for i, value in enumerate(graph.outputs):
        is_named_input = is_main_graph and value in graph.inputs and value.name == b.model.output_names[i]
        has_own_node = value not in seen and value.node is not None and value.graph is graph
        if not is_named_input and not has_own_node:
            copy = Node("Identity", [value], {})
            copy.graph = graph
            copy.outputs = [b.value(value.dtype, value.known_shape)]
            copy.output.type_proto = value.type_proto
            graph.nodes.append(copy)
            graph.sink.set_input(i, copy.output)
        seen.add(value)
