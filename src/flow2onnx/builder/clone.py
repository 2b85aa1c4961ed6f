"""A second, independent copy of a model, to try a change on."""

from copy import copy
from dataclasses import replace

from flow2onnx.builder.builder import Builder
from flow2onnx.ir import Graph, Node, Value


class Clone:
    """`builder` holds the copy, and `values` and `nodes` lead from the original to it.

    Nothing is inferred or folded again, and the weights' arrays are shared.
    """

    def __init__(self, original: Builder) -> None:
        old = original.model
        model = replace(old, output_names=[*old.output_names], notes=[*old.notes])
        model.domains, model.declined = dict(old.domains), dict(old.declined)
        self.builder = Builder(model, original.runtime, folds=original.folds)
        self.builder.folds_weights = original.folds_weights
        self.builder._symbol_count = original._symbol_count  # so that a new dim is not taken for an old one
        self.values: dict[Value, Value] = {}
        self.nodes: dict[Node, Node] = {}
        self.builder.graph = model.graph = self._graph(old.graph, None)
        model.input_defaults = {self._value(x): self._value(y) for x, y in old.input_defaults.items()}

    def _value(self, old: Value, graph: Graph | None = None, node: Node | None = None) -> Value:
        if old not in self.values:
            new = self.values[old] = copy(old)
            new.builder, new.graph, new.node, new.consumers, new.recipe = self.builder, graph, node, [], None
        return self.values[old]

    def _graph(self, old: Graph, parent: Graph | None) -> Graph:
        graph = Graph(parent)
        graph.extra = old.extra
        graph.inputs = [self._value(value, graph) for value in old.inputs]
        graph.nodes = [self._node(node, graph) for node in old.nodes if node.graph is old]
        for value in old.outputs:
            graph.add_output(self._value(value))
        return graph

    def _node(self, old: Node, graph: Graph) -> Node:
        node = self.nodes[old] = copy(old)
        node.graph = graph
        node.inputs = [value and self._value(value) for value in old.inputs]
        node.attrs = {k: self._graph(v, graph) if type(v) is Graph else v for k, v in old.attrs.items()}
        node.outputs = [self._value(value, graph, node) for value in old.outputs]
        for value in node.operands:
            value.consumers.append(node)
        return node
