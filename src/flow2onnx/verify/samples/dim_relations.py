"""Finding the dynamic dims that follow from others, which random sizes would almost never get right.

The equations come from the ONNX graph, whose shapes are symbolic (`builder/dim_equations.py`). What their
solution does not settle is left to `size_demands.py`. The result is a function that corrects any shapes that
the sampler has picked.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product

from flow2onnx.builder.dim_equations import DimEquations, DimPair, broadcast_pairs, forced_pairs
from flow2onnx.ir import Graph, Node
from flow2onnx.ir.dims import Dim, Expr, broadcast_operands, is_anonymous, substituted, symbols_in
from flow2onnx.verify.samples.plans import Relation
from flow2onnx.verify.samples.size_demands import Demand, demands_of, meeting
from flow2onnx.verify.samples.spec import InputSpec, Shapes


def find_relation(graph: Graph, specs: Sequence[InputSpec]) -> Relation | None:
    """Return the function that recomputes the dependent dims of the inputs from the free ones.

    Return None if only dims on axis 0 depend on others and no demand is left open. Those dims are taken to be
    the batch size, which the sampler makes the same for all inputs anyway.
    """
    declared = {value.name: value.known_shape or () for value in graph.inputs}
    symbolic_shapes = [declared.get(spec.name, ()) for spec in specs]
    axis_of: dict[str, int] = {}  # for each symbol in the inputs' shapes
    for dims in symbolic_shapes:
        axis_of |= {str(dim): axis for axis, dim in enumerate(dims) if isinstance(dim, Expr)}
    equations = DimEquations(axis_of)
    demands: dict[Demand, None] = {}
    in_branches = _dims_in_branches(graph)
    for node in graph.walk():
        # Under broadcasting a dynamic dim could also be 1. We ignore that, since equal sizes always work.
        for left, right in (*forced_pairs(node), *broadcast_pairs(node), *_scattered_pairs(node)):
            equations.equate(left, right)
            for one, other in product(in_branches.get(left, [left]), in_branches.get(right, [right])):
                demands[Demand(one - other)] = None
        demands |= dict.fromkeys(demands_of(node))
    solved = equations.solved
    free_symbols = sorted(axis_of.keys() - solved.keys(), key=lambda symbol: (-axis_of[symbol], symbol))
    unsolved = _open_demands(demands, solved, free_symbols)
    if all(axis_of[symbol] == 0 for symbol in solved) and not unsolved:
        return None

    def relation(shapes: Shapes) -> Shapes:
        drawn: dict[str, int] = {}
        for dims, shape in zip(symbolic_shapes, shapes):
            drawn |= {str(dim): size for dim, size in zip(dims, shape) if str(dim) in free_symbols}
        known: dict[str, Dim] = {**meeting(unsolved, drawn, free_symbols)}
        known |= {symbol: substituted(dim, known) for symbol, dim in solved.items()}
        return tuple(_evaluated(dims, known, shape) for dims, shape in zip(symbolic_shapes, shapes))

    return relation


def _dims_in_branches(graph: Graph) -> dict[Dim, list[Dim]]:
    """Map each output dim of an If on which the branches disagree to the dims that the branches give."""
    found: dict[Dim, list[Dim]] = {}
    for node in graph.walk():
        if node.op == "If":
            for results in zip(node.outputs, *(branch.outputs for branch in node.subgraphs)):
                for dim, *in_branches in zip(*(result.known_shape or () for result in results)):
                    if is_anonymous(dim) and dim not in in_branches:
                        found[dim] = in_branches
    return found


def _scattered_pairs(node: Node) -> Iterator[DimPair]:
    """Yield the pairs of dims that must be equal because a scatter's indices and updates have one shape.

    For example, a model that replaces tokens with the patches of an image needs one index for each patch.
    """
    if node.op == "ScatterElements":
        yield from zip(node[1].known_shape or (), node[2].known_shape or ())
    if node.op == "Expand":  # An Expand may give the indices that shape. Every Expand is treated as one.
        for dim in node.output.known_shape or ():
            yield from pairwise(broadcast_operands(dim))


def _open_demands(demands: Iterable[Demand], solved: Mapping[str, Dim], free: Sequence[str]) -> list[Demand]:
    """Return the demands that the solution does not settle, and that depend on free input dims alone."""
    rewritten = (demand._replace(dim=substituted(demand.dim, solved)) for demand in demands)
    return [
        demand
        for demand in dict.fromkeys(rewritten)
        if isinstance(demand.dim, Expr) and symbols_in(demand.dim) <= set(free)
    ]


def _evaluated(dims: Sequence[Dim], known: dict[str, Dim], drawn: tuple[int, ...]) -> tuple[int, ...]:
    """Compute a shape from its symbolic dims. Where that gives no number, the drawn size stays."""
    if not dims:
        return drawn
    values = [substituted(dim, known) for dim in dims]
    return tuple(value if isinstance(value, int) else size for value, size in zip(values, drawn))
