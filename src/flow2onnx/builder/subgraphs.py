"""Building the subgraphs of If and Loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from flow2onnx.builder.core import Core
from flow2onnx.builder.shape_rules import PartialShape
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.dtypes import BOOL, INT64
from flow2onnx.ir.edits import discard

LoopBody: TypeAlias = Callable[..., Sequence[Value | None]]


def cond(
    b: Core, condition: Value, if_true: Callable[[], Sequence[Value]], if_false: Callable[[], Sequence[Value]]
) -> list[Value]:
    if condition.is_const:
        return list(if_true() if condition.item() else if_false())
    branches = Graph(b.graph), Graph(b.graph)
    with discarded_on_error(*branches):
        for branch, build in zip(branches, (if_true, if_false)):
            with b.inside(branch):
                for value in build():
                    branch.add_output(value)
    return add_if(b, condition, *branches)


def add_if(b: Core, condition: Value, if_true: Graph, if_false: Graph) -> list[Value]:
    """An If of two branches that are already built."""
    if not if_true.outputs:
        discard(if_true)
        discard(if_false)
        return []
    branches = {"then_branch": if_true, "else_branch": if_false}
    return b.add(Node("If", [condition], branches), len(if_true.outputs))


@contextmanager
def discarded_on_error(*graphs: Graph) -> Iterator[None]:
    """A subgraph that is never finished must not count as a consumer of the values around it."""
    try:
        yield
    except Exception:
        for graph in graphs:
            discard(graph)
        raise


def loop(
    b: Core, body: LoopBody, state: Sequence[Value], count: Value | None, condition: Value | None
) -> list[Value]:
    shapes: list[PartialShape] = [value.known_shape for value in state]
    while True:
        with b.inside(Graph(b.graph)) as graph, discarded_on_error(graph):
            iteration, is_running = b.input(INT64, ()), b.input(BOOL, ())
            parameters = [b.input(value.dtype, shape) for value, shape in zip(state, shapes)]
            for parameter, value in zip(parameters, state):
                parameter.type_proto = value.type_proto
            for result in body(iteration, *parameters):
                graph.add_output(result or is_running)
        relaxed = [lasting_shape(shape, result) for shape, result in zip(shapes, graph.outputs[1:])]
        if all(
            old is None or (new is not None and list(old) == list(new)) for old, new in zip(shapes, relaxed)
        ):
            break
        shapes = relaxed
        discard(graph)
    return add_loop(b, graph, state, count, condition)


def add_loop(
    b: Core, graph: Graph, state: Sequence[Value], count: Value | None, condition: Value | None
) -> list[Value]:
    """A Loop of a body that is already built."""
    if len(graph.outputs) == 1:
        discard(graph)
        return []
    rounds = count and b.op("Cast", count, to=INT64)
    outputs = len(graph.outputs) - 1
    return b.add(Node("Loop", [rounds, condition or b.const(True), *state], {"body": graph}), outputs)


def lasting_shape(shape: PartialShape, result: Value) -> PartialShape:
    """The part of `shape` that still holds after a round."""
    if shape is None or result.known_shape is None or len(shape) != result.rank:
        return None
    return [dim if dim == after else None for dim, after in zip(shape, result.shape)]


def inline(b: Core, graph: Graph, values: dict[Value, Value]) -> list[Value]:
    """`values` maps old values to new ones, and grows. One that it lacks stands for itself."""
    for node in list(graph.nodes):
        if node.graph is graph:
            values.update(zip(node.outputs, copy_node(b, node, values)))
    return [values.get(value, value) for value in graph.outputs]


def copy_node(b: Core, node: Node, values: dict[Value, Value]) -> list[Value]:
    attrs = {k: _copy_graph(b, v, values) if type(v) is Graph else v for k, v in node.attrs.items()}
    copy = Node(node.op, [value and values.get(value, value) for value in node.inputs], attrs, node.domain)
    copy.origin, copy.extra = node.origin, node.extra
    copy.outputs = [_like(b, output, None) for output in node.outputs]
    return b.add(copy)


def _copy_graph(b: Core, graph: Graph, values: dict[Value, Value]) -> Graph:
    with b.inside(Graph(b.graph)) as copy:
        for old in graph.inputs:
            # Only plain ints are sure to hold for other arguments too.
            shape = old.known_shape and [dim if isinstance(dim, int) else None for dim in old.shape]
            values[old] = new = _like(b, old, shape)
            new.graph = copy
            copy.inputs.append(new)
        for output in inline(b, graph, values):
            copy.add_output(output)
    return copy


def _like(b: Core, old: Value, shape: PartialShape) -> Value:
    new = b.value(old.dtype, shape, old.name)
    new.type_proto = old.type_proto
    return new
