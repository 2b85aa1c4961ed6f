"""Refuses a model that still has gaps after the lowering, with one error that lists them all.

Each gap is reported under the name of the source's node, and with a way out. The most useful thing to know is
whether fixed input shapes would lift the gap, since that is a flag and not a change of the model.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Model, Node, Value, dims
from flow2onnx.ir.dtypes import FLOAT64
from flow2onnx.ir.edits import dependencies
from flow2onnx.ir.graph import Origin
from flow2onnx.targets.allowances import ALLOW_FLOAT32
from flow2onnx.targets.limits import Gap
from flow2onnx.targets.target import Target
from flow2onnx.targets.traits import FROM_DATA, FROM_SIZES, Kind, Trait, computed
from flow2onnx.targets.traits.finding import element_type
from flow2onnx.targets.traits.parameters import parameters
from flow2onnx.translate.problems import Blocked, Obstacle, raise_if_blocked

NOT_BY_SHAPES = "fixed input shapes would not lift this"
_CUT = "end the model before this op with --outputs, or drop the --target"


class GapLeft(NamedTuple):
    """A gap that no rule has closed, and where it is."""

    origin: Origin  # as the refusal names the place
    node: Node | None  # None for a gap of the model as a whole
    gap: Gap


def gaps_left(model: Model, target: Target) -> list[GapLeft]:
    """Return all gaps of the model. A gap that several releases have comes once for each."""
    found = [GapLeft(origin, None, gap) for origin, gap in target.model_gaps(model)]
    for node in model.graph.walk():
        for gap in target.gaps(node):
            origin = Origin(node.origin.name or node.output.name, node.origin.op or node.op)
            found.append(GapLeft(origin, node, gap))
    return found


def refuse_obstacles(model: Model, gaps: Sequence[GapLeft]) -> None:
    """Raise one error for all these gaps, if there are any.

    A gap that several releases of a runtime have is told once, in the words of the oldest.
    """
    alike: dict[Hashable, list[GapLeft]] = defaultdict(list)
    for each in gaps:
        gap = each.gap
        same = (gap.release.runtime, gap.what or gap.reason) if gap.release else gap
        alike[each.origin, each.node, same].append(each)
    obstacles = []
    for (origin, node, gap), *others in alike.values():
        # A later release is added only if its reason differs, since an equal reason names no release.
        later = [each.gap.release for each in others if each.gap.reason != gap.reason]
        versions = ", ".join(dict.fromkeys(release.version for release in later if release))
        reason = f"{gap.reason} (the same goes for {versions})" if versions else gap.reason
        error = UnsupportedError(f"{reason}; {_way_out(model, node, gap)}")
        obstacles.append(Obstacle(origin.op, origin.name, error))
    raise_if_blocked([Blocked(*obstacles)])


def note_warnings(model: Model, target: Target) -> None:
    """Add one note for each distinct warning. It names the first source node, and counts the others."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for node in model.graph.walk():
        for find_warnings in target.warnings:
            for gap in find_warnings(node):
                names_by_reason[gap.reason].append(node.origin.name or node.op)
    for reason, names in names_by_reason.items():
        first, *others = dict.fromkeys(names)
        more = f" and {len(others)} more" if others else ""
        model.notes.append(f"{reason} (at {first!r}{more})")


def _way_out(model: Model, node: Node | None, gap: Gap) -> str:
    """Return what the user can do about a gap at `node`, or one of the model as a whole."""
    if gap.way_out:
        return gap.way_out
    if node is None:
        is_due_to_shapes = Trait(Kind.DYNAMIC_SHAPES) in gap.traits
        return _by_fixed_shapes(model, "would") if is_due_to_shapes else f"{NOT_BY_SHAPES}: {_CUT}"
    if gap.is_of_type and element_type(node) == FLOAT64:
        return ALLOW_FLOAT32
    if _has_dynamic_inputs(model) and _is_due_to_dynamic_shapes(node, gap):
        return _by_fixed_shapes(model, "would")
    return f"{NOT_BY_SHAPES}: {_CUT}"


def way_out_of_unforeseen(model: Model) -> str:
    """Return what the user can do about a failure that no limit foresaw, and whose cause we do not know."""
    if _has_dynamic_inputs(model):
        return f"{_by_fixed_shapes(model, 'may')}; or else {_CUT}"
    return f"{NOT_BY_SHAPES}: {_CUT}"


def _by_fixed_shapes(model: Model, verb: str) -> str:
    """Return the advice to fix the shapes, with the flag for this model. `verb` is "would" or "may"."""
    how = f"as in {model.fixed_shapes_flag}" if model.fixed_shapes_flag else "when the file is exported"
    return f"fixed input shapes {verb} lift this, {how}"


def _has_dynamic_inputs(model: Model) -> bool:
    return any(value.static_shape is None for value in model.graph.inputs)


def _is_due_to_dynamic_shapes(node: Node, gap: Gap) -> bool:
    """Tell whether the gap would go away if all the model's inputs had static shapes."""
    if node.op == "Loop":  # it is unrolled once its trip count and its conditions are constants
        count_and_condition = [value for value in node.inputs[:2] if value]
        return not _depend_on_data([*count_and_condition, node.attrs["body"].outputs[0]], node)
    if node.operands and not node.subgraphs and not _depend_on_data(node.operands, node):
        return True  # the node would be folded
    # A parameter counts as "from data" whenever shape inference lost track of it, so look at its sources.
    blamed = [value for name, value in parameters(node) if computed(name, FROM_DATA) in gap.traits]
    if blamed and not _depend_on_data(blamed, node):
        return True
    if Trait(Kind.DYNAMIC_SHAPES) in gap.traits:
        return not any(map(_has_size_from_data, node.operands))
    return any(trait.kind is Kind.COMPUTED and trait.value == FROM_SIZES for trait in gap.traits)


def _has_size_from_data(value: Value) -> bool:
    """Tell whether the shape of `value` is not known to follow from the shapes of the model's inputs."""
    return value.known_shape is None or any(map(dims.is_anonymous, value.shape))


def _depend_on_data(values: list[Value], node: Node) -> bool:
    """Tell whether these values depend on the elements of an input, and not only on its shape.

    They are inputs of `node`. If that is a Loop, they may also be values of its body.
    """
    loop_inputs = node.attrs["body"].inputs if node.op == "Loop" else []
    pending, seen = list(values), set(values)
    while pending:
        value = pending.pop()
        if value in loop_inputs:
            sources = _sources_of_body_input(node, loop_inputs.index(value))
        elif value.node is None:
            if not value.is_const:
                return True
            sources = []
        elif value.made_by("Shape", "Size") and not _has_size_from_data(value.node[0]):
            sources = []
        else:
            sources = dependencies(value.node)
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return False


def _sources_of_body_input(loop: Node, index: int) -> list[Value]:
    """Return what feeds an input of a Loop's body: its initial value, and the body's result for it."""
    if index == 0:  # the number of the iteration
        return []
    initial, result = loop.optional(index), loop.attrs["body"].outputs[index - 1]
    return [initial, result] if initial else [result]


def source_name(node: Node) -> str:
    """Return how a message names a node: by the source's op and name where it has them, as in `Add 'sum'`."""
    op, name = node.origin.op or node.op, node.origin.name or node.output.name
    return f"{op} {name!r}" if name else op
