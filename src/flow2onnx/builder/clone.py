"""Copying a model, so that a change such as a lower precision can be tried while the original stays."""

from copy import copy
from dataclasses import replace

from flow2onnx.builder.builder import Builder
from flow2onnx.ir import Graph, Node, Value


class Clone:
    """An independent copy of a model, which `builder` holds.

    `values` and `nodes` map each value and node of the original to its copy. Nothing is inferred or folded
    again, so the two graphs match node for node. The arrays of the weights are shared.
    """

    def __init__(self, original: Builder) -> None:
        old = original.model
        model = replace(
            old,
            output_names=list(old.output_names),
            notes=list(old.notes),
            domains=dict(old.domains),
            declined=dict(old.declined),
            states=dict(old.states),
            metadata=dict(old.metadata),
            equal_dims=list(old.equal_dims),
        )
        self.builder = Builder(model, original.target, folds=original.folds)
        self.builder.folds_weights = original.folds_weights
        self.builder._symbol_count = original._symbol_count  # so that a new dim is not taken for an old one
        self.values: dict[Value, Value] = {}
        self.nodes: dict[Node, Node] = {}
        self.builder.graph = model.graph = self._copy_graph(old.graph, None)
        model.input_defaults = {
            self._copy_of(value): self._copy_of(default) for value, default in old.input_defaults.items()
        }

    def _copy_of(self, old: Value, graph: Graph | None = None, node: Node | None = None) -> Value:
        """Return the copy of a value. The first call makes it, as a value of `graph` that `node` computes."""
        if old not in self.values:
            new = copy(old)
            new.builder = self.builder
            new.graph = graph
            new.node = node
            new.consumers = []
            new.folded_from = None  # that node reads the original's values
            self.values[old] = new
        return self.values[old]

    def _copy_graph(self, old: Graph, parent: Graph | None) -> Graph:
        """Copy a graph, without the nodes that were removed from it, as a subgraph of `parent`."""
        graph = Graph(parent)
        graph.extra = old.extra
        graph.inputs = [self._copy_of(value, graph) for value in old.inputs]
        graph.nodes = [self._copy_node(node, graph) for node in old.nodes if node.graph is old]
        for value in old.outputs:
            graph.add_output(self._copy_of(value))
        return graph

    def _copy_node(self, old: Node, graph: Graph) -> Node:
        """Copy a node of `graph` with its subgraphs, and make it a consumer of the copies of its inputs."""
        node = self.nodes[old] = copy(old)
        node.graph = graph
        node.inputs = [None if value is None else self._copy_of(value) for value in old.inputs]
        node.attrs = {
            name: self._copy_graph(attribute, graph) if type(attribute) is Graph else attribute
            for name, attribute in old.attrs.items()
        }
        node.outputs = [self._copy_of(value, graph, node) for value in old.outputs]
        for value in node.operands:
            value.consumers.append(node)
        return node
