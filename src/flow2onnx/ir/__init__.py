"""The ONNX graph in memory: models, graphs, nodes and values, element types and symbolic dims.

It knows no op's meaning, and imports only `errors`.
"""

from flow2onnx.ir.graph import Graph, Model, Node, Value

__all__ = ["Graph", "Model", "Node", "Value"]
