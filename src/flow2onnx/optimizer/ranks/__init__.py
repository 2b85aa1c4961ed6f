"""--max-rank: each op on too many dims becomes the same op on merged axes.

A lowered op still ends in a Reshape to its old shape. The next op reads past that Reshape, so it dies;
one that lives on marks an op that cannot be lowered.
"""

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Node, Value
from flow2onnx.optimizer.ranks.ops import LOWERINGS
from flow2onnx.optimizer.ranks.views import UnknownSizeError, Views
from flow2onnx.rewrite import ANY_OP, Rules
from flow2onnx.rewrite.patterns import ranks_known


def limit_rank(b: Builder, limit: int) -> None:
    views = Views(b, limit)

    def lower(b: Builder, node: Node) -> list[Value] | None:
        views.remember(*node.operands)
        if node.op not in LOWERINGS or not node.is_known or not ranks_known(node):
            return None
        if all(value.rank <= limit for value in (*node.operands, *node.outputs)):
            return None
        try:
            results = LOWERINGS[node.op](views, node)
            results = [results] if isinstance(results, Value) else results
            return results and [views.restore(y, old.shape) for y, old in zip(results, node.outputs)]
        except UnknownSizeError:
            return None

    rules = Rules()
    rules.rule(ANY_OP)(lower)
    rules(b)
    _refuse_what_is_left(b, limit)


def _refuse_what_is_left(b: Builder, limit: int) -> None:
    graph = b.model.graph
    named = [(f"the input {x.name!r}", x) for x in graph.inputs]
    named += [(f"the output {name!r}", y) for name, y in zip(b.model.output_names, graph.outputs)]
    nodes = sorted(graph.walk(), key=lambda node: node.op in op_kinds.RESHAPES)
    named += [(f"a tensor of {n.op} {n.origin.name!r}", v) for n in nodes for v in (*n.outputs, *n.operands)]
    for name, value in named:
        if value.known_shape is None and not value.type_proto:
            raise UnsupportedError(
                f"{name} has an unknown rank, so the limit of {limit} cannot be promised; drop the limit"
            )
        if len(value.known_shape or ()) > limit:
            raise UnsupportedError(
                f"{name} has rank {value.rank}, and cannot be brought within the limit of {limit};"
                " reshape it in the model, or raise --max-rank unless a --target sets the limit"
            )
