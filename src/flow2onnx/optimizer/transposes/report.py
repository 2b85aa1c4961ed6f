"""Why the transposes that are left are there, and which flag would remove some."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.optimizer.transposes.axes import axis_map
from flow2onnx.optimizer.transposes.layout_cost import Problem, Tensor
from flow2onnx.optimizer.transposes.layout_plan import plan
from flow2onnx.rewrite.patterns import Perm

_MOST_REPLANS = 16


def explain_transposes(b: Builder) -> list[str]:
    """For each Transpose, the nearest op on either side that cannot take another layout."""
    return [
        f"Transpose {list(node.attrs.get('perm', ()))} stays between {_upstream(b, node[0])}"
        f" and {_downstream(b, node.output)}"
        for node in _transposes(b)
    ]


def nchw_advice(b: Builder) -> list[str]:
    """A sentence for each of the two flags that would remove transposes, found by planning with it."""
    if not _transposes(b):
        return []
    problem, graph = Problem(b), b.model.graph
    inputs, outputs = [(x.name, x) for x in graph.inputs], list(zip(b.model.output_names, graph.outputs))
    count: Callable[[], int] = lambda: sum(tensor.transposes() for tensor in problem.tensors.values())
    before, advice = count(), []
    for role, named in (("inputs", inputs), ("outputs", outputs)):
        seen = {name: problem.tensor_behind(v) for name, v in named if len(v.known_shape or ()) > 2}
        ends = {name: end for name, end in seen.items() if end}
        # All of them together, and then without each that adds nothing.
        with _channels_first(list(ends.values()), role):
            best = count()
        for name in list(ends)[:_MOST_REPLANS] if len(ends) > 1 else ():
            with _channels_first([end for other, end in ends.items() if other != name], role):
                if (left := count()) <= best:
                    best = left
                    del ends[name]
        if best < before:
            noun = "transpose" if before - best == 1 else "transposes"
            advice.append(f"--{role}-as-nchw {','.join(ends)} would remove {before - best} {noun}")
    return advice


@contextmanager
def _channels_first(ends: list[tuple[Tensor, Perm]], role: str) -> Iterator[None]:
    saved = [(tensor, tensor.given, list(tensor.wanted)) for tensor, _ in ends]
    for tensor, (batch, *spatial, channels) in ends:
        if role == "inputs":
            tensor.given = (batch, channels, *spatial)
        else:
            tensor.wanted.remove((batch, *spatial, channels))
            tensor.wanted.append((batch, channels, *spatial))
    former = plan(tensor for tensor, _ in ends)
    yield
    for site, order in former.items():
        site.order = order
    for tensor, given, wanted in saved:
        tensor.given, tensor.wanted = given, wanted


def _transposes(b: Builder) -> list[Node]:
    return [node for node in b.model.graph.walk() if node.output.made_by("Transpose")]


def _is_flexible(b: Builder, node: Node) -> bool:
    """Reshapes and products take only some layouts, so they count as what holds a transpose."""
    return node.op not in ("Reshape", "Flatten", "MatMul", "LayerNormalization") and bool(axis_map(b, node))


def _describe(node: Node) -> str:
    return f"{node.op} {node.origin.name}".strip()


def _upstream(b: Builder, value: Value) -> str:
    while value.node is not None:
        computed = [operand for operand in value.node.operands if not operand.is_const]
        if not computed or not _is_flexible(b, value.node):
            return _describe(value.node)
        value = max(computed, key=lambda operand: operand.rank)
    return f"the input {value.name}" if value.graph is b.model.graph else "a weight or a loop's state"


def _downstream(b: Builder, value: Value) -> str:
    while True:
        readers = [node for node in value.consumers if node.op != "Shape"] or value.consumers
        node = next((node for node in readers if not node.outputs or not _is_flexible(b, node)), None)
        if node is b.model.graph.sink:
            return f"the output {b.model.output_names[node.inputs.index(value)]}"
        if node is not None:
            return _describe(node) if node.outputs else "the end of a loop or branch"
        value = next(output for output in readers[0].outputs if output.consumers)
