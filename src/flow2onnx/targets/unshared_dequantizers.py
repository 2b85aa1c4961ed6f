"""A DequantizeLinear for each reader, for a runtime that fuses it into one of them and then misses it."""

from copy import copy

from flow2onnx.builder import Builder


def unshare_dequantizers(b: Builder) -> None:
    """This comes after all rules, as the Builder would merge the copies again."""
    graph = b.model.graph
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value and (shared := value.made_by("DequantizeLinear")) and len(value.consumers) > 1:
                own = copy(shared)
                own.outputs = [b.value(value.dtype, value.known_shape)]
                own.output.node, own.output.graph = own, graph
                graph.nodes.append(own)
                node.set_input(index, own.output)
        graph.nodes.append(node)
