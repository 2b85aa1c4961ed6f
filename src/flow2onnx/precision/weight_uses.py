"""The base of the schemes that lower a weight for all its readers at once.

A tied embedding is read by a Gather and by the product that gives the logits. If only one of the two were
lowered, the file would hold the weight twice. So here a *layer* is a group of nodes that share weights, and
its first node stands for it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.growth import Growth
from flow2onnx.precision.scheme import Scheme, stored
from flow2onnx.precision.weights import channel_axis, is_plain_product, is_quantizable, weight_inputs

_MOVES = ("Transpose", *op_kinds.RESHAPES)


class Weight(NamedTuple):
    """A matrix or a kernel, seen as one *row* of numbers for each index along `axis`.

    A row holds the weights of one output channel of a product, or one entry of an embedding.
    """

    constant: Value
    axis: int

    def rows(self) -> Array:
        """Return the weight as a matrix [rows, numbers in a row]. It may be a view, and may be float16."""
        moved = np.moveaxis(self.constant.array(), self.axis, 0)
        return moved.reshape(len(moved), -1)


def matrix_of(node: Node) -> Weight | None:
    """Return the weight of a product `x @ matrix + bias`, or None if the node is no such product.

    The matrix may be transposed first, as a tied one is, and may get leading axes of size 1.
    """
    weight = matrix_behind(node)
    return weight if weight and is_quantizable(weight.constant) else None


def matrix_behind(node: Node) -> Weight | None:
    """Do what `matrix_of` does, but without reading the weight to see that it is finite."""
    if node.op not in ("Gemm", "MatMul") or not is_plain_product(node) or node[0].dtype != FLOAT32:
        return None
    if not node[0].known_shape or len(node[1].known_shape or ()) > max(node[0].rank, 2):
        return None
    reader, index, is_transposed = node, 1, bool(node.attrs.get("transB"))
    while (move := reader[index].made_by(*_MOVES)) and (swaps := _swaps_a_matrix(move)) is not None:
        reader, index, is_transposed = move, 0, is_transposed != swaps
    constant = stored(reader[index])
    if constant is None or constant.rank != 2 or 1 in constant.shape or not Builder.is_weight(constant):
        return None
    return Weight(constant, 0 if is_transposed else 1)


def _swaps_a_matrix(move: Node) -> bool | None:
    """Tell whether a Transpose or a reshape swaps the two axes of a matrix.

    Return None if it does anything besides that, or besides adding or removing leading axes of size 1.
    """
    before, after = move[0].known_shape or (), move.output.known_shape or ()
    if min(len(before), len(after)) < 2 or any(dim != 1 for dim in (*before[:-2], *after[:-2])):
        return None
    if move.op == "Transpose":
        return bool(move.attrs["perm"][-2] > move.attrs["perm"][-1])
    return False if before[-2:] == after[-2:] else None


def _only_serves_products(node: Node) -> bool:
    """Tell whether a node is a Transpose or a reshape of a weight whose result goes only to products.

    Such a node is no reader of the weight, since `matrix_of` looks through it and the products replace it.
    """
    readers = node.output.consumers if node.op in _MOVES else []
    return bool(readers) and all(matrix_of(reader) or _only_serves_products(reader) for reader in readers)


def weights_of(node: Node) -> dict[int, Weight]:
    """Return the weights that a node reads, by the position of the input."""
    if matrix := matrix_of(node):
        return {1: matrix}
    constants = {index: stored(node[index]) for index in weight_inputs(node)}
    if _only_serves_products(node):
        return {}
    return {index: Weight(each, channel_axis(node, index)) for index, each in constants.items() if each}


def picks_rows(node: Node) -> bool:
    """Tell whether a node that reads a weight is the lookup of an embedding."""
    return node.op == "Gather" and node.attrs["axis"] == 0 and node[0].rank == 2


def with_bias(product: Value, node: Node) -> Value:
    """Add the bias of `node`, which is a MatMul or a Gemm, to the product that takes its place."""
    return product if node.optional(2) is None else product + node[2]


class SchemeByWeight(Scheme):
    """Groups the nodes that read weights into layers. `weights` has what each of those nodes reads."""

    def __init__(self, b: Builder, growth: Growth) -> None:
        super().__init__(b)
        self.weights = {node: found for node in b.model.graph.walk() if (found := weights_of(node))}
        # The nodes that are matrix products. `matrix_of` reads the whole weight, so it is not asked again for
        # each variant.
        self.products = {node: weight for node in self.weights if (weight := matrix_of(node))}
        self._groups = _groups_that_share_weights(self.weights)
        for layer, nodes in self._groups.items():
            # An exact node's weights must not be rounded, as with `rates` in Sin(position * rates).
            if exact := [node for node in nodes if node in growth.exact]:
                self.out_of_range[layer] = growth.nodes[exact[0]]
            else:
                self.layers.append(layer)

    def nodes_of(self, layers: Collection[Node]) -> Collection[Node]:
        return [node for layer in layers for node in self._groups[layer]]

    def kinds(self) -> list[list[Node]]:
        """Group the layers that have the same role in repeated blocks, as all the query products do.

        A role shows in the shapes of the weights, in the op that gives the input, and in the layer's place
        among those that read this input.
        """
        by_role: dict[Hashable, list[Node]] = defaultdict(list)
        readers: Counter[Value] = Counter()
        for layer in self.layers:
            shapes = tuple(weight.constant.shape for weight in self.weights[layer].values())
            source = layer[0]
            by_role[layer.op, shapes, source.node and source.node.op, readers[source]].append(layer)
            readers[source] += 1
        return list(by_role.values())


def _groups_that_share_weights(weights: dict[Node, dict[int, Weight]]) -> dict[Node, Sequence[Node]]:
    """Return the groups of nodes that are connected by the constants they read, by the first node of each."""
    readers: dict[Value, list[Node]] = {}
    for node, of_node in weights.items():
        for weight in of_node.values():
            readers.setdefault(weight.constant, []).append(node)
    groups: dict[Node, Sequence[Node]] = {}
    grouped: set[Node] = set()
    for first in (node for node in weights if node not in grouped):
        group = [first]
        grouped.add(first)
        for node in group:  # the list grows as we go
            for weight in weights[node].values():
                others = [each for each in readers.pop(weight.constant, ()) if each not in grouped]
                group += dict.fromkeys(others)
                grouped.update(others)
        groups[first] = group
    return groups
