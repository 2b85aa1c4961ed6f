"""Rules that free a mask from the layer that it is built for, so that all layers share one.

Models build each layer's mask anew, and expand it to the shape of that layer's input or scores. These rules
move the Expand to the end, so that the ops before it are the same in all layers, and the Builder keeps one
copy of them. They also compute the Shape of the scores from the model's inputs, since a mask that depends on
the scores cannot be an input of the node that replaces those.
"""

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import is_float
from flow2onnx.optimizer.ranks.views import UnknownSizeError, Views
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known

sink_expands = Rules()

_HIGHEST_MEASURED_RANK = 8  # of an input whose Shape may be read; this is no real limit


def measure_at_inputs(b: Builder, values: set[Value]) -> Rules:
    """Return a rule that computes the Shape of these values from the shapes of the model's inputs.

    A Shape stays if one of its dims does not follow from the inputs.
    """
    views = Views(b, limit=_HIGHEST_MEASURED_RANK)
    rules = Rules()

    @rules.rule("Shape")
    def shape_from_inputs(b: Builder, node: Node) -> Value | None:
        try:
            return views.shape_given_by(node) if node[0] in values else None
        except UnknownSizeError:
            return None

    return rules


@sink_expands.rule("Cast", "Not", *op_kinds.BROADCASTING - {"PRelu"})
def op_before_expand(b: Builder, node: Node) -> Value | None:
    """Compute with flags or integers before they are expanded, since the mask is broadcast anyway.

    op(Expand(x, shape), y)  ->  Expand(op(x, y), shape)
    """
    if is_float(node.output.dtype) or not ranks_known(node) or node.output.rank < 3:
        return None
    for index, value in enumerate(node.operands):
        expand = value.made_by("Expand")
        if expand and ranks_known(expand):
            inputs = node.operands
            inputs[index] = expand[0]
            return b.expand(b.op(node.op, *inputs, **node.attrs), expand[1])
    return None


@sink_expands.rule("Transpose", "Unsqueeze")
def move_before_expand(b: Builder, node: Node) -> Value | None:
    """Add or move the axes of flags or integers before they are expanded.

    Unsqueeze(Expand(x, shape))  ->  Expand(Unsqueeze(x), shape with ones), and likewise for Transpose
    """
    expand = node[0].made_by("Expand")
    if expand is None or is_float(node.output.dtype) or len(node.inputs) > 1 or not ranks_known(expand):
        return None
    rank = expand.output.rank
    if rank < 3 or len(elements(expand[1]) or ()) != rank:
        return None
    places = list(node.attrs.get("perm", range(rank)))
    for axis in sorted(node.attrs.get("axes", ())):
        places.insert(axis, rank)  # where a 1 is appended to the shape
    x = b.op(node.op, b.unsqueeze(expand[0], range(rank - expand[0].rank)), **node.attrs)
    return b.expand(x, b.gather(b.vector([expand[1], 1]), places))
