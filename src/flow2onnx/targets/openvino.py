"""Intel OpenVINO, on the CPU."""

from collections.abc import Iterator

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Model, Node, Value
from flow2onnx.ir.dtypes import FLOAT64, INT32, INT64
from flow2onnx.ir.edits import dependencies, sort_nodes
from flow2onnx.ir.graph import Origin
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known
from flow2onnx.targets.lowerings.sizes import positions
from flow2onnx.targets.obstacles import NOT_BY_SHAPES
from flow2onnx.targets.onnxruntime.integer_arithmetic import exact_integers
from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Gap, Target
from flow2onnx.targets.traits import OPEN_SHAPES, has_type, traits_of

_rules = Rules()

_IN_32_BITS = "OpenVINO holds every integer in 32 bits"
_WIDE = (INT64, np.dtype(np.uint64), np.dtype(np.uint32))
# In these a huge constant stands for "no limit", and the largest int32 does as well.
_BOUNDING = frozenset(
    "Clip Concat Expand Greater GreaterOrEqual Less LessOrEqual Loop Max Min NonMaxSuppression "
    "Slice Where".split()
)
_GIVING_SIZES = ("ArgMax", "ArgMin", "NonZero", "Shape", "Size")
_MOST_SORTED = 46_340  # the square of this fits in 32 bits


def _wide_constants(node: Node) -> Iterator[Gap]:
    for value in node.operands if node.op not in _BOUNDING else ():
        if value.is_const and value.dtype in _WIDE and (value.array() != value.array().astype(INT32)).any():
            yield Gap(f"{_IN_32_BITS}, and a constant of this op needs more")


def _reshaping_loops(node: Node) -> Iterator[Gap]:
    """Each of the two traits passes its probe. Together they are what the gradient of a loop has."""
    both = frozenset({"state that changes shape", "sizes that vary with the round"})
    if node.op == "Loop" and both <= traits_of(node):
        yield Gap(f"OpenVINO gives wrong results for a Loop with {' and '.join(sorted(both))}", traits=both)


def _images_from_branches(node: Node) -> Iterator[Gap]:
    """One channel is the same in every layout, so a Conv takes a view of it, and that view goes stale."""
    for y in node.outputs if node.op == "If" else ():
        if y.static_shape is None and len(y.known_shape or ()) > 2 and 1 in (y.shape[1], y.shape[-1]):
            reason = "OpenVINO gives wrong results after an If that gives an image of one channel"
            yield Gap(reason, traits=frozenset({OPEN_SHAPES}))


@_rules.rule("Div")
def constant_by_reduction(b: Builder, node: Node) -> Value | None:
    """constant / Reduce(integers)  ->  constant / Max(Reduce(integers), the lowest int32)

    OpenVINO fuses the Div into the reduction, and swaps its operands on the way. The Max keeps them apart.
    """
    if node[0].dtype.kind != "i" or not node[0].is_const or not node[1].made_by(*op_kinds.REDUCTIONS):
        return None
    return node[0] / b.op("Max", node[1], max(np.iinfo(INT32).min, np.iinfo(node[0].dtype).min))


def _wide_inputs(model: Model) -> Iterator[tuple[Origin, Gap]]:
    """A 64-bit input is safe as an index or an id, and not as data that comes out again."""
    wide = {value: value for value in model.graph.inputs if value.dtype in _WIDE}
    for node in model.graph.nodes:
        if node.op not in _GIVING_SIZES:
            is_indexed = node.op.startswith("Gather") or node.op in (
                "Expand",
                "Pad",
                "Reshape",
                "Slice",
                "Tile",
            )
            data = node.operands[:1] if is_indexed else dependencies(node)
            outputs = node.outputs[:1] if node.op == "TopK" else node.outputs
            for source in (wide[value] for value in data if value in wide):
                wide |= {output: source for output in outputs if output.dtype in _WIDE}
    for name, output in zip(model.output_names, model.graph.outputs):
        if output in wide:
            reason = (
                f"{_IN_32_BITS}, so it would cut the {wide[output].dtype} values on their way to {name!r}"
            )
            way_out = f"{NOT_BY_SHAPES}: make that input or output int32 in the model"
            yield Origin(wide[output].name, "input"), Gap(reason, way_out)


def _note_narrowing(b: Builder) -> None:
    if has_type(b.model, FLOAT64):
        b.note("OpenVINO computes float64 in float32")
    if names := [value.name for value in b.model.graph.inputs if value.dtype in _WIDE]:
        b.note(f"{_IN_32_BITS}: the values of {', '.join(names)} must fit")


def _order_ties(b: Builder) -> None:
    unstable = {node for node in b.model.graph.walk() if node.op == "TopK" and node.outputs[1].consumers}

    def stable_top_k(b: Builder, node: Node) -> Rewritten:
        """TopK(x)  ->  TopK of keys without ties, as OpenVINO does not put the lower index first"""
        if node not in unstable or not ranks_known(node):
            return None
        x, k, axis = node[0], node[1], node.attrs["axis"]
        if k.is_const and k.item() > _MOST_SORTED:
            b.note("OpenVINO's TopK gives equal elements in an order of its own")
            return NoMatch("its keys would not fit in 32 bits")
        attrs, size, count = node.attrs_with(sorted=1), b.dim(x, axis), b.reshape(k, [])

        def smallest(keys: Value) -> Value:
            return b.ops("TopK", 2, keys, k, axis=axis, largest=0)[0]

        with b.inside(b.graph):  # a new node, since the replacement must not read the one that it replaces
            last = b.slice(b.ops("TopK", 2, x, k, **attrs)[0], [-1], [2**31 - 1], [axis])
        # Choose the elements: first all that beat the last one, and then its equals, each by their index.
        beaten, beating = (x < last, x > last) if attrs.get("largest", 1) else (x > last, x < last)
        rank = b.cast(beaten, INT64) + b.cast(~beating, INT64)
        chosen = smallest(rank * size + positions(b, size, axis, x.rank)) % size
        # Sort them, and put each run of equals back into the order in which they were chosen.
        values, order = b.ops("TopK", 2, b.op("GatherElements", x, chosen, axis=axis), k, **attrs)
        previous = b.gather(values, b.op("Max", b.range(count) - 1, 0), axis)
        run = b.op("CumSum", b.cast(~b.op("Equal", values, previous), INT64), axis)
        return [values, b.op("GatherElements", chosen, smallest(run * count + order) % count, axis=axis)]

    if unstable:
        rules = Rules()
        rules.rule("TopK")(stable_top_k)
        rules(b)


def _compute_empty_constants(b: Builder) -> None:
    """OpenVINO reads an empty constant as a scalar. An empty Slice keeps its shape."""
    graph, folds = b.model.graph, b.folds
    b.folds = False
    for node in (graph.sink, *(node for node in graph.walk() if node.op in ("Concat", "Loop"))):
        for index, value in enumerate(node.inputs):
            if value and value.is_const and value.array().size == 0:
                shape = value.array().shape
                ones = b.const(np.zeros([max(size, 1) for size in shape], value.dtype))
                node.set_input(index, b.slice(ones, [0] * len(shape), shape))
    b.folds = folds
    sort_nodes(graph)


OPENVINO = Target(
    name="openvino",
    tables=(support_table("openvino"),),
    limits=(_wide_constants, _reshaping_loops, _images_from_branches),
    model_limits=(_wide_inputs,),
    preparations=(_note_narrowing, _order_ties, _compute_empty_constants),
    rules=_rules,
    runners=("flow2onnx.verify.runners.openvino",),
    unwanted_workarounds=exact_integers,  # they split numbers into words of 32 bits
)
