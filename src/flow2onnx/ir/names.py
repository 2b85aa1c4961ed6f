"""Unique, readable names for values, nodes and dims."""

import re
from collections.abc import Collection
from typing import Self

from flow2onnx.ir.dims import Dim, is_anonymous, symbol
from flow2onnx.ir.graph import Graph, Model, Node, RawAttribute, Value

# The name of an optional output that a foreign node leaves out.
OMITTED = "(omitted)"
_LONGEST_DIM_NAME = 64
_LABELLED = re.compile(r"<([^<]*)>\d+")


class CarriedGraphs(RawAttribute):
    """An attribute with graphs whose names stay as they are, so that no value around them may take one."""

    names: Collection[str]

    def __new__(cls, encoded: bytes, names: Collection[str]) -> Self:
        attribute = super().__new__(cls, encoded)
        attribute.names = names
        return attribute


class Names:
    """Inputs and outputs keep their names; all else is named after the source node that it stands for."""

    def __init__(self, model: Model) -> None:
        self.values: dict[Value, str] = {value: value.name for value in model.graph.inputs}
        self.values |= zip(model.graph.outputs, model.output_names)
        self.nodes: dict[Node, str] = {}
        self._taken: dict[bool, dict[str, int]] = {True: dict.fromkeys(self.values.values(), 0), False: {}}
        if model.is_foreign:
            for attribute in (value for node in model.graph.walk() for value in node.attrs.values()):
                if isinstance(attribute, CarriedGraphs):
                    self._taken[True] |= dict.fromkeys(attribute.names, 0)
        self._name_graph(model.graph)

    def _name_graph(self, graph: Graph) -> None:
        for value in graph.inputs:
            self._name_value(value, "state")
        for node in graph.nodes:
            self.nodes[node] = self._unique(node.origin.name or node.op, is_value=False)
            for value in node.operands:
                self._name_value(value, "const")
            for value in node.outputs:
                self._name_value(value, self.nodes[node])
            for subgraph in node.subgraphs:
                self._name_graph(subgraph)

    def _name_value(self, value: Value, fallback: str) -> None:
        if value not in self.values:
            self.values[value] = self._unique(value.name or fallback, is_value=True)

    def _unique(self, wanted: str, *, is_value: bool) -> str:
        taken = self._taken[is_value]
        name = wanted = wanted.encode(errors="replace").decode()
        while name in taken:
            taken[wanted] += 1
            name = f"{wanted}_{taken[wanted]}"
        taken[name] = 0
        return name


def dim_name(dim: Dim, tensor: str, axis: int) -> str:
    """What the file and the summary call a dim of an input or an output."""
    text = str(dim)
    if labelled := _LABELLED.fullmatch(text):
        return labelled[1]
    is_readable = not is_anonymous(dim) and len(text) <= _LONGEST_DIM_NAME and "<" not in text
    return text if is_readable else f"{tensor}_dim{axis}"


def labelled_dim(label: str, serial: int, *, is_name: bool) -> Dim:
    """A size that a foreign file calls `label`, be that nothing or a formula. `serial` sets it apart."""
    is_plain = is_name and label.isidentifier() and len(label) <= _LONGEST_DIM_NAME
    return symbol(label if is_plain else f"<{label}>{serial}")
