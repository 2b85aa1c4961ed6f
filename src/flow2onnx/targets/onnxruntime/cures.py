"""What the rules share that keep a node, and add others around it to cure a fault of its kernel."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value


def cured_copy(b: Builder, node: Node, runtime: str) -> Value:
    """Return a new node like `node`, whose origin says that it is cured for `runtime`.

    The nodes that the rule adds afterwards get that origin too. The rule must pass over such a node, or it
    would apply to its own result.
    """
    b.origin = node.origin.cured(runtime)
    with b.inside(b.graph):  # so that the Builder does not hand back `node` itself
        return b.op(node.op, *node.inputs, **node.attrs)
