"""The names that values, nodes and dynamic dims get in the written file.

In memory a value is identified by its object, so its name is only a wish: it may be empty or repeated.
ONNX needs unique names, and they are chosen here when a model is encoded.
"""

import re
from collections.abc import Collection, Mapping
from typing import Self

from flow2onnx.ir.dims import Dim, Expr, is_anonymous, substituted, symbol
from flow2onnx.ir.graph import Graph, Model, Node, RawAttribute, Value

# The name of an optional output that a node of an imported file leaves out. It is written as "".
OMITTED = "(omitted)"
_LONGEST_DIM_NAME = 64
_CRYPTIC = re.compile(r"<|broadcast\(")  # a hash in place of a long text, or a function that few would know
_LABELLED_SYMBOL = re.compile(r"<([^<]*)>\d+")  # as `labelled_dim` spells it


class CarriedGraphs(RawAttribute):
    """An encoded attribute of an imported node that holds graphs, and the names of the values in them.

    The graphs are written back unchanged, so no value around them may be given one of those names.
    """

    names: Collection[str]

    def __new__(cls, encoded: bytes, names: Collection[str]) -> Self:
        attribute = super().__new__(cls, encoded)
        attribute.names = names
        return attribute


class UniqueNames:
    """A unique name for each value (`values`) and each node (`nodes`) of a model.

    The model's inputs and outputs keep their names. A node is named after the source node that it stands
    for, and a nameless value after its node, so that a user can find the way back to the source model.
    """

    def __init__(self, model: Model) -> None:
        self.values: dict[Value, str] = {value: value.name for value in model.graph.inputs}
        self.values |= zip(model.graph.outputs, model.output_names)
        self.nodes: dict[Node, str] = {}
        # ONNX lets a node and a value have the same name.
        self._value_names = _Namespace([*self.values.values(), *_names_in_carried_graphs(model)])
        self._node_names = _Namespace([])
        self._name_graph(model.graph)

    def _name_graph(self, graph: Graph) -> None:
        """Name all nodes and values of `graph` and of its subgraphs, in the order of the nodes."""
        for value in graph.inputs:
            self._name_value(value, "state")
        for node in graph.nodes:
            self.nodes[node] = self._node_names.take(node.origin.name or node.op)
            for value in node.operands:
                self._name_value(value, "const")  # any other input has its name by now
            for value in node.outputs:
                self._name_value(value, self.nodes[node])
            for subgraph in node.subgraphs:
                self._name_graph(subgraph)

    def _name_value(self, value: Value, fallback: str) -> None:
        """Choose a name for `value` if none is chosen yet, from its own name or else from `fallback`."""
        if value not in self.values:
            self.values[value] = self._value_names.take(value.name or fallback)


class _Namespace:
    """Hands out names, each of them once."""

    def __init__(self, taken: list[str]) -> None:
        # For each name that is taken, the last suffix that was tried after it.
        self._last_suffix = dict.fromkeys(taken, 0)

    def take(self, wanted: str) -> str:
        """Return `wanted` if it is free, and else the first free name of `wanted_1`, `wanted_2` and so on."""
        wanted = wanted.encode(errors="replace").decode()  # a name in the file must be valid UTF-8
        name = wanted
        while name in self._last_suffix:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._last_suffix[name] = 0
        return name


def _names_in_carried_graphs(model: Model) -> list[str]:
    """Return the names that are used inside the `CarriedGraphs` attributes of an imported model."""
    if not model.is_imported:
        return []
    names: list[str] = []
    for node in model.graph.walk():
        for attribute in node.attrs.values():
            if isinstance(attribute, CarriedGraphs):
                names += attribute.names
    return names


def dim_name(dim: Dim, tensor: str, axis: int, labels: Mapping[str, Dim] | None = None) -> str:
    """Return what the file and the summary call a dim of the input or output `tensor`.

    `labels` are the model's `dim_labels`. A dim of an imported file gets its own label back. A short formula
    of the inputs' sizes, such as `2*batch`, is its own name. Any other dim is named after its place, as in
    `boxes_dim0`.
    """
    if labels and isinstance(shown := substituted(dim, labels), Expr):
        dim = shown
    text = str(dim)
    if labelled := _LABELLED_SYMBOL.fullmatch(text):
        return labelled[1]
    is_readable = not is_anonymous(dim) and len(text) <= _LONGEST_DIM_NAME and not _CRYPTIC.search(text)
    return text if is_readable else f"{tensor}_dim{axis}"


def is_labelled(dim: Dim) -> bool:
    """Tell whether `dim` is a symbol of `labelled_dim` whose label an unequal dim may have too."""
    return _LABELLED_SYMBOL.fullmatch(str(dim)) is not None


def labelled_dim(label: str, serial: int, *, is_name: bool) -> Dim:
    """Return a symbol for a dynamic dim that an imported file calls `label`.

    With `is_name`, a label that is a plain identifier becomes the symbol itself. Any other label, be it
    empty, repeated or a formula, becomes `<label>serial`. The serial number keeps that symbol unequal to all
    others, and `dim_name` gives the label back when the file is written.
    """
    is_plain = is_name and label.isidentifier() and len(label) <= _LONGEST_DIM_NAME
    return symbol(label if is_plain else f"<{label}>{serial}")
