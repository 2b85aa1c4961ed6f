"""Finding the dynamic dims that follow from others, which random sizes would almost never get right.

The equations come from the ONNX graph, whose shapes are symbolic (`builder/dim_equations.py`). The result is
a function that corrects any shapes that the sampler has picked.
"""

from collections.abc import Sequence

from flow2onnx.builder.dim_equations import DimEquations, broadcast_pairs, forced_pairs
from flow2onnx.ir import Graph
from flow2onnx.ir.dims import Dim, Expr, substituted
from flow2onnx.verify.samples.plans import Relation
from flow2onnx.verify.samples.spec import InputSpec, Shapes


def find_relation(graph: Graph, specs: Sequence[InputSpec]) -> Relation | None:
    """Return the function that recomputes the dependent dims of the inputs from the free ones.

    Return None if only first dims depend on others, since all inputs get the same batch size anyway.
    """
    declared = {value.name: value.known_shape or () for value in graph.inputs}
    symbolic_shapes = [declared.get(spec.name, ()) for spec in specs]
    axis_of: dict[str, int] = {}  # for each symbol in the inputs' shapes
    for dims in symbolic_shapes:
        axis_of |= {str(dim): axis for axis, dim in enumerate(dims) if isinstance(dim, Expr)}
    equations = DimEquations(axis_of)
    for node in graph.walk():
        # Under broadcasting a dynamic dim could also be 1. We ignore that, since equal sizes always work.
        for left, right in (*forced_pairs(node), *broadcast_pairs(node)):
            equations.equate(left, right)
    solved = equations.solved
    if all(axis_of[symbol] == 0 for symbol in solved):
        return None
    free_symbols = axis_of.keys() - solved.keys()

    def relation(shapes: Shapes) -> Shapes:
        known: dict[str, Dim] = {}
        for dims, shape in zip(symbolic_shapes, shapes):
            known |= {str(dim): size for dim, size in zip(dims, shape) if str(dim) in free_symbols}
        known |= {symbol: substituted(dim, known) for symbol, dim in solved.items()}
        return tuple(_evaluated(dims, known, shape) for dims, shape in zip(symbolic_shapes, shapes))

    return relation


def _evaluated(dims: Sequence[Dim], known: dict[str, Dim], drawn: tuple[int, ...]) -> tuple[int, ...]:
    """Compute a shape from its symbolic dims. Where that gives no number, the drawn size stays."""
    if not dims:
        return drawn
    values = [substituted(dim, known) for dim in dims]
    return tuple(value if isinstance(value, int) else size for value, size in zip(values, drawn))
