"""From the source graph to ONNX: walk back from the outputs, and call each node's handler.

First the passes of `source/passes.py` prepare the model. Then each node that an output needs goes to its
handler, after the nodes that it takes values from. The handler of a call, a branch or a loop gets its
functions as `_Call` objects, and calling one translates that function's nodes in the same way. So every
function is inlined.

A value that cannot be made becomes a `Blocked`, which remembers its causes, and the walk goes on. So a
refusal lists every obstacle that the outputs depend on, and no other (see `problems.py`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from flow2onnx.builder import Builder
from flow2onnx.builder.capabilities import TargetCapabilities
from flow2onnx.errors import Flow2OnnxError, InternalError, ModelError, UnsupportedError
from flow2onnx.ir import Model, Value
from flow2onnx.ir.dtypes import DType
from flow2onnx.ir.liveness import drop_unused_outputs
from flow2onnx.readers.stablehlo import with_stablehlo
from flow2onnx.source.calls import BRANCHES, CALLS, LOOPS, Frame, callees
from flow2onnx.source.graph import FunctionRef, Ref, SourceFunction, SourceModel, SourceNode, State
from flow2onnx.source.limits import BrokenGraphError, check_count
from flow2onnx.source.passes import prepare_for_translation
from flow2onnx.source.reachability import producers, running_nodes
from flow2onnx.source.resources import is_write
from flow2onnx.translate.boundary_casts import cast_at_boundary
from flow2onnx.translate.dim_labels import find_dim_labels
from flow2onnx.translate.effects import LostWrites, write_error
from flow2onnx.translate.frames import TranslatedFrame
from flow2onnx.translate.handler_call import call_handler
from flow2onnx.translate.handler_choice import HandlerChoice
from flow2onnx.translate.inputs import declare_inputs
from flow2onnx.translate.narrow_types import translate_widely
from flow2onnx.translate.origins import origin_of
from flow2onnx.translate.problems import Blocked, blocked_by, raise_if_blocked
from flow2onnx.translate.ramps import merge_steps_into_ramps
from flow2onnx.translate.registry import Handler, handler_for, handlers_of
from flow2onnx.translate.run_time_values import (
    AT_RUN_TIME,
    Dependence,
    dependence_of_input,
    dependence_of_result,
)
from flow2onnx.translate.state import (
    TranslatedState,
    as_next_value,
    declare_state,
    lasting_states,
    state_note,
)
from flow2onnx.translate.text.private_ops import has_text_ops
from flow2onnx.translate.values import Item, Outcome

# These ops pass each input on separately, so a blocked input need not block all of their outputs.
_TRANSPARENT = frozenset({*CALLS, *BRANCHES, *LOOPS, "IdentityN"})

# Is told of each translated node: its full name, the node, its handler, its inputs and its outputs.
# A loop's body may be translated several times, of which the last counts.
Observer = Callable[[str, SourceNode, Handler, Sequence[Item], Sequence[Item]], None]


def translate(
    source: SourceModel,
    opset: int,
    target: TargetCapabilities,
    *,
    custom_ops: Mapping[str, str] | None = None,
    keep_unsupported: bool = False,
    domains: Mapping[str, int] | None = None,
    observe: Observer | None = None,
    may_raise_opset: bool = False,
) -> Builder:
    """Return a Builder with the model as the handlers make it, or raise one error that lists every obstacle.

    `custom_ops` keeps ops as they are, each in the domain given; `keep_unsupported` does that for every op
    without a handler. `domains` gives the versions of such domains. `may_raise_opset` says that the caller
    will try again after an `OpsetError`, so an op may ask for an opset at which it takes more inputs.

    A model that writes variables or tables may take several attempts. One attempt can show that a state is
    needless, so that its variable can be a constant, or that a write is lost (see `effects.py`). The next
    attempt starts afresh with that knowledge, until nothing new is found.
    """
    prepared = prepare_for_translation(source, partial(with_stablehlo, has_handler=handler_for))
    handlers = HandlerChoice(prepared, opset, custom_ops or {}, keep_unsupported)
    lost_writes = LostWrites(prepared)
    states = [state for state in prepared.states if state.variable is not None]
    while True:
        b = Builder(Model(opset, domains=dict(domains or {}), notes=list(prepared.notes)), target)
        b.model.narrow_types.update(prepared.stored_types)
        results, translated_states = _Translator(b, prepared, handlers, lost_writes, observe).run(states)
        lasting = lasting_states(b, results, translated_states)
        has_new_writes = lost_writes.end_attempt()
        if len(lasting) == len(states) and not has_new_writes:
            break
        states = lasting

    outputs = dict(zip(prepared.outputs, results))
    outputs |= {each.state.next_name: each.after for each in translated_states}
    raise_if_blocked(outputs.values(), source)
    _add_outputs(b, outputs, source.output_dtypes)
    from_reader = [state for state in prepared.states if state.variable is None]
    b.model.states = {state.name: state.next_name for state in [*from_reader, *states]}
    if states:
        b.note(state_note(states))
    if any(node.subgraphs for node in b.graph.nodes):  # a branch or a loop may have results that nothing uses
        drop_unused_outputs(b.graph)
    merge_steps_into_ramps(b)
    b.model.dim_labels = find_dim_labels(b.model, prepared.inputs)
    if has_text_ops(b.model.graph):
        from flow2onnx.translate.text.expansion import expand_text_ops

        expand_text_ops(b, may_raise_opset=may_raise_opset)
    return b


def _add_outputs(b: Builder, results: Mapping[str, Outcome], dtypes: Mapping[str, DType]) -> None:
    """Make these the graph's outputs, with the user's `dtypes` for some.

    A composite gives the tensor that stands for it, or refuses.
    """
    for name, result in results.items():
        assert not isinstance(result, Flow2OnnxError)
        value = result if isinstance(result, Value) else result.as_output(b, name)
        b.output(cast_at_boundary(b, value, dtypes.get(name, value.dtype), f"the output {name}"), name)


@dataclass
class _Translator:
    """One attempt to translate a prepared model into the graph of `b`."""

    b: Builder
    source: SourceModel
    handlers: HandlerChoice
    lost_writes: LostWrites
    observe: Observer | None
    # While the initializers fill the lookup tables, nodes are translated for their effects too.
    is_initializing: bool = False
    node_count: int = 0

    def run(self, states: Sequence[State]) -> tuple[list[Outcome], list[TranslatedState]]:
        """Declare the inputs, run the initializers, and return the model's outputs and its states."""
        source = self.source
        given = declare_inputs(self.b, source.inputs)
        variables = [(state, state.variable) for state in states if state.variable]
        for state, variable in variables:
            given[variable.before] = declare_state(self.b, source, state.name, variable)
        main = TranslatedFrame(Frame(source.nodes, source.functions, given), given)
        main.dependences.update((each.ref, dependence_of_input(each)) for each in source.inputs)

        self.is_initializing = True
        self.evaluate(main, [], source.initializers)
        self.is_initializing = False
        results = self.evaluate(main, list(source.outputs.values()))

        last_values = self.evaluate(main, [variable.after for _, variable in variables])
        translated_states = []
        for (state, variable), after in zip(variables, last_values):
            before = given[variable.before]
            if isinstance(after, Value):
                try:
                    after = as_next_value(self.b, before, after)
                except UnsupportedError as error:
                    after = blocked_by(variable.nodes[0], error)
            translated_states.append(TranslatedState(state, before, after))
        return results, translated_states

    def evaluate(
        self, frame: TranslatedFrame, results: Sequence[Ref], controls: Sequence[str] = ()
    ) -> list[Outcome]:
        """Translate what the tensors `results` of a frame need, and return their values.

        `controls` are the nodes that run for their effects. An ONNX graph has no effects, so those are
        translated only during initialization. Later they are only searched for writes.
        """
        roots = producers(results, frame.given)
        if self.is_initializing:
            self._translate_all(frame, [*controls, *roots])
            raise_if_blocked(frame.done[name] for name in controls)
        else:
            self._translate_all(frame, roots)
            if self.lost_writes.are_possible:
                self._find_lost_writes(frame, [*controls, *roots])
        return [frame[ref] for ref in results]

    def _translate_all(self, frame: TranslatedFrame, roots: Sequence[str]) -> None:
        """Translate these nodes and all that they need, unless that is done already."""
        for node in frame.in_order(roots, with_controls=self.is_initializing):
            self.node_count += 1
            check_count(self.node_count)  # the body of a loop counts each time that it is translated
            frame.done[node.name] = self._translate_node(frame, node)

    def _find_lost_writes(self, frame: TranslatedFrame, roots: Sequence[str]) -> None:
        """Record each write that runs with `roots` in the source, and that the ONNX graph does not hold."""
        for node in running_nodes(frame.source.nodes, roots, frame.given):
            if is_write(node.op):
                # A write to a tensor array has a handler, whose result holds the new content.
                is_held = node.name in frame.done and handlers_of(node.op)
                if not is_held:
                    # An optimizer's Apply op also writes its slots, which are its later inputs.
                    handles = node.inputs if "Apply" in node.op else node.inputs[:1]
                    self.lost_writes.record(frame.source, node, handles)
            elif self.lost_writes.calls_a_writer(node):
                # Translating the call finds the writes inside, but for those in a branch that is never taken.
                self._translate_all(frame, [node.name])
                if isinstance(frame.done[node.name], Blocked):  # then it may write whatever it is given
                    self.lost_writes.record(frame.source, node, node.inputs)

    def _translate_node(self, frame: TranslatedFrame, node: SourceNode) -> Sequence[Outcome] | Blocked:
        """Give a node to its handler, and return its outputs, or one Blocked that stands for them all.

        The handler is chosen even if an input is blocked, so that a refusal also lists a missing op that lies
        behind another obstacle.
        """
        if write := self.lost_writes.known_write_to(node):
            return blocked_by(write, write_error())
        path = frame.source.path
        inputs = [frame[ref] for ref in node.inputs]
        awaited = [frame.done.get(name) for name in node.controls] if self.is_initializing else []
        blockers = [item for item in (*inputs, *awaited) if isinstance(item, Blocked)]
        dependences = [frame.dependence(ref) for ref in node.inputs]
        frame.dependences[node.name] = dependence_of_result(node.op, inputs, dependences)

        outer_origin = self.b.origin
        self.b.origin = origin_of(node)
        try:
            handler = self.handlers.handler(node, inputs)
            if blockers and node.op not in _TRANSPARENT:
                return Blocked(*blockers, *self.handlers.missing_in(node))
            if handler.attributes and AT_RUN_TIME in handler.attributes:
                flags = [each != Dependence.CONSTANTS for each in dependences]
                node = replace(node, attrs={**node.attrs, AT_RUN_TIME: flags})
            call = partial(call_handler, self.b, handler, function_for=partial(_Call, self, frame, node))
            outputs = translate_widely(self.b, frame.source, node, inputs, call)
        except (BrokenGraphError, InternalError):
            raise
        except Flow2OnnxError as error:
            return Blocked(*blockers, blocked_by(node, error, path), *self.handlers.missing_in(node))
        finally:
            self.b.origin = outer_origin

        if any(isinstance(output, Flow2OnnxError) for output in outputs):
            return _with_errors_blocked(outputs, node, path)
        if self.observe and not blockers:
            self.observe(
                path + node.name, node, handler, cast("list[Item]", inputs), cast("list[Item]", outputs)
            )
        return outputs


def _with_errors_blocked(outcomes: Sequence[Outcome], node: SourceNode, path: str) -> list[Outcome]:
    """Turn each error that a node's handler gives in place of a value into an obstacle at that node."""
    return [blocked_by(node, item, path) if isinstance(item, Flow2OnnxError) else item for item in outcomes]


@dataclass
class _Call:
    """One of the functions of `node`, as its handler gets it. It implements `values.Function`."""

    translator: _Translator
    caller: TranslatedFrame
    node: SourceNode
    function: FunctionRef

    @property
    def source(self) -> SourceFunction:
        """The function in the source graph."""
        if not self.function.name:
            raise ModelError("it names no function")
        return self.translator.source.functions[self.function.name]

    def __call__(self, *arguments: Item) -> list[Item]:
        """Translate the function for these arguments. Raise if any of its results is blocked."""
        results = self.outcomes(arguments)
        if blockers := [result for result in results if isinstance(result, Blocked)]:
            raise Blocked(*blockers)
        return cast("list[Item]", results)

    def outcomes(self, arguments: Sequence[Outcome]) -> list[Outcome]:
        """Translate the function in a new frame, and return its results, each of which may be blocked."""
        function, caller = self.source, self.caller
        if len(arguments) != len(function.parameters):
            raise ModelError(
                f"it gives {len(arguments)} arguments to a function of {len(function.parameters)}"
            )
        given = dict(zip(function.parameters, _with_errors_blocked(arguments, self.node, caller.source.path)))
        # Two branches may name the same function, so only the very object tells which attribute this is.
        callee = next(each for each in callees(self.node) if each.function is self.function)
        frame = TranslatedFrame(caller.source.enter(self.node, callee), given, caller)
        results = self.translator.evaluate(frame, function.results, function.controls)
        if self.node.op in CALLS:
            # TensorFlow inlines a plain call before it optimizes, so each result has its own dependence.
            for index, result in enumerate(function.results):
                caller.dependences[Ref(self.node.name, index)] = frame.dependence(result)
        return results
