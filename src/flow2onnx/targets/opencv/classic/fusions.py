"""Keeps the engine from fusing a convolution with an op that follows it, where that fusion is wrong.

A Reshape that changes nothing goes between the two. It costs no copy, and the engine does not look through
it.
"""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node
from flow2onnx.ir.dtypes import INT64
from flow2onnx.ir.edits import sort_nodes


def prevent_faulty_fusions(b: Builder) -> None:
    """Insert a Reshape after each convolution that the engine would fuse wrongly."""
    graph = b.model.graph
    for layer in [node for node in graph.nodes if _has_faulty_fusion(node)]:
        y = layer.output
        consumers = list(y.consumers)
        shape = b.const([dim if isinstance(dim, int) else 0 for dim in y.shape], INT64)
        with b.inside(graph), b.as_written():
            b.origin = layer.origin
            barrier = b.op("Reshape", y, shape)
        for consumer in consumers:
            consumer.set_input(consumer.inputs.index(y), barrier)
    sort_nodes(graph)


def _has_faulty_fusion(layer: Node) -> bool:
    """Tell whether the engine would fuse this node with a later one, and then fail or be wrong.

    A 3-D convolution fails if an Add follows it, directly or after an activation. Any op in between counts
    here. A ConvTranspose absorbs the scale and the shift that follow it, and does so again whenever the
    input's shape changes.
    """
    if layer.op == "ConvTranspose":
        return any(
            each.op in ("Add", "BatchNormalization", "Div", "Mul", "Sub") for each in layer.output.consumers
        )
    if layer.op != "Conv" or layer.output.rank != 5:
        return False
    behind = [
        *layer.output.consumers,
        *(after for each in layer.output.consumers for y in each.outputs for after in y.consumers),
    ]
    return any(each.op == "Add" for each in behind)
