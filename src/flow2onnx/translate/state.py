"""The inputs and outputs of the ONNX graph that stand for state.

`source/state/` has found each variable that the model may write, and the tensor that holds its last value.
Such a variable `count` becomes the optional input `count` and the output `count_next`, which the caller feeds
back. Only translation shows which of these pairs the file really needs.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.errors import Flow2OnnxError, UnsupportedError
from flow2onnx.formulas.rounding import widened
from flow2onnx.ir import Value
from flow2onnx.ir.liveness import needed_values
from flow2onnx.source.calls import all_nodes
from flow2onnx.source.graph import SourceModel, SourceNode, SourceShape, State, Variable
from flow2onnx.source.interface import listing
from flow2onnx.translate.values import Outcome


class TranslatedState(NamedTuple):
    """A state, with its value in the ONNX graph when a call begins and when it ends."""

    state: State
    before: Value
    after: Outcome


def declare_state(b: Builder, source: SourceModel, name: str, variable: Variable) -> Value:
    """Add the input of a state. It is optional: unless it is fed, it has the variable's saved value."""
    node = variable.nodes[0]
    prefix = re.sub(r"\W", "_", name)
    shape = [f"{prefix}_dim{axis}" if dim is None else dim for axis, dim in enumerate(_shape(source, node))]
    saved = widened(b, b.const(node.attrs["value"]))
    value = b.input(saved.dtype, shape, name)
    b.model.input_defaults[value] = saved
    return value


def _shape(source: SourceModel, variable: SourceNode) -> Sequence[int | None]:
    """Return a variable's shape, with None for each dim that a write may change.

    A resource variable keeps to the shape that it declares. A reference variable of TensorFlow 1 does not, if
    the model has an Assign that skips the check of shapes.
    """
    saved = variable.attrs["value"]
    declared: SourceShape = variable.attrs.get("shape", saved.shape)
    may_be_reshaped = variable.op != "VarHandleOp" and any(
        node.op == "Assign" and not node.attrs.get("validate_shape", True) for node in all_nodes(source)
    )
    if may_be_reshaped or declared is None or len(declared) != saved.ndim:
        return [None] * saved.ndim
    return declared


def as_next_value(b: Builder, before: Value, after: Value) -> Value:
    """Return `after` as a state's output.

    Refuse it if the next call could not take it in place of `before`.
    """
    old_shape, new_shape = before.shape, after.known_shape
    if new_shape is not None:
        pairs = zip(old_shape, new_shape)
        changes_size = any(old != new for old, new in pairs if isinstance(old, int) and isinstance(new, int))
        changes_rank = len(old_shape) != len(new_shape)
        if changes_size or changes_rank:
            raise UnsupportedError(
                f"a call changes the variable's {'rank' if changes_rank else 'size'}; give it a first"
                " value of the rank that it will have, and a shape with None for each dim that changes"
            )
    return b.assume(after, before.static_shape)


def lasting_states(b: Builder, results: Sequence[Outcome], states: Sequence[TranslatedState]) -> list[State]:
    """Return the states that the file needs: those that a call changes, and that later results depend on.

    The dependence may be indirect. If a result reads the state a, and the next value of a reads the state b,
    then both last. A counter that only feeds its own next value does not.
    """
    next_values = {each.before: each.after for each in states if each.after is not each.before}
    needed: set[Value] = set()
    while True:
        tensors = _tensors_in([*results, *(next_values[before] for before in needed)])
        if tensors is None:  # what a blocked value depends on is unknown, so keep all that change
            needed = set(next_values)
            break
        found = needed_values(b.graph, tensors) & next_values.keys()
        if found == needed:
            break
        needed = found
    return [each.state for each in states if each.before in needed]


def _tensors_in(outcomes: Sequence[Outcome]) -> list[Value] | None:
    """Return the ONNX values that these outcomes consist of, or None if one of them is an error."""
    tensors = []
    for outcome in outcomes:
        if isinstance(outcome, Flow2OnnxError):
            return None
        tensors += [outcome] if isinstance(outcome, Value) else outcome.tensors()
    return tensors


def state_note(states: Sequence[State]) -> str:
    """Return the note that tells the user which output to feed back to which input."""
    pairs = listing(f"{state.next_name} to {state.name}" for state in states)
    return f"the model has state, which starts from its saved value unless you feed it back: {pairs}"
