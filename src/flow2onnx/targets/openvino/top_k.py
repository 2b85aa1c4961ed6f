"""Makes OpenVINO's TopK put equal elements in the order of their indices, as ONNX demands.

OpenVINO orders ties in its own way, so the values of a TopK are right and its indices may not be. The cure is
to let it sort integer keys that have no ties. For the 3 largest of x = [5, 9, 5, 5]:

1. A plain TopK shows that the last value to be taken is 5.
2. An element ranks 0 if it beats that value, 1 if it equals it, and 2 otherwise. The keys `rank * 4 + index`
   are [4, 1, 6, 7], and the 3 smallest of them choose the indices [1, 0, 2].
3. The chosen elements are sorted by value. Each run of equal values is then put back into the order in which
   they were chosen, by the keys `run * 3 + place among the chosen`.
"""

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import FAR
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import INT64
from flow2onnx.rewrite import Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known
from flow2onnx.targets.decompositions.sizes import positions
from flow2onnx.targets.obstacles import source_name

_MOST_SORTED = 46_340  # the keys of step 3 reach the square of this, which still fits OpenVINO's 32 bits


def order_ties(b: Builder) -> None:
    """Replace each TopK whose indices are used. The TopK nodes of the replacement stay as they are."""
    unstable = {node for node in b.model.graph.walk() if node.op == "TopK" and node.outputs[1].consumers}
    rules = Rules()

    @rules.rule("TopK")
    def stable_top_k(b: Builder, node: Node) -> Rewritten:
        return _top_k_without_ties(b, node) if node in unstable and ranks_known(node) else None

    if unstable:
        rules(b)


def _top_k_without_ties(b: Builder, node: Node) -> list[Value]:
    """Return the values and the indices of a TopK, by the three steps that the module describes."""
    x, k, axis = node[0], node[1], node.attrs["axis"]
    if k.is_const and k.item() > _MOST_SORTED:
        raise UnsupportedError(
            f"OpenVINO cannot sort more than {_MOST_SORTED:,} elements and keep equal ones in order (for"
            f" {source_name(node)}); end the model before this op with --outputs"
        )
    attrs = node.attrs_with(sorted=1)
    size = b.dim(x, axis)
    count = b.reshape(k, [])

    def smallest(keys: Value) -> Value:
        return b.ops("TopK", 2, keys, k, axis=axis, largest=0)[0]

    with b.inside(b.graph):  # a new node, since the replacement must not read the one that it replaces
        last = b.slice(b.ops("TopK", 2, x, k, **attrs)[0], [-1], [FAR], [axis])

    if attrs.get("largest", 1):
        is_beaten, beats = x < last, x > last
    else:
        is_beaten, beats = x > last, x < last
    rank = b.cast(is_beaten, INT64) + b.cast(~beats, INT64)
    chosen = smallest(rank * size + positions(b, size, axis, x.rank)) % size

    values, order = b.ops("TopK", 2, b.op("GatherElements", x, chosen, axis=axis), k, **attrs)
    previous = b.gather(values, b.op("Max", b.range(count) - 1, 0), axis)
    run = b.op("CumSum", b.cast(~b.op("Equal", values, previous), INT64), axis)
    return [values, b.op("GatherElements", chosen, smallest(run * count + order) % count, axis=axis)]
