"""The layout problem of a model: sites that can run in any order of their axes, and tensors between them.

Transposes are not part of it. A tensor is seen through them, and costs its bytes once for each layout
that a reader wants and its maker does not give. In Conv -> Relu -> Conv, both convolutions are fixed at NCHW
and Relu is a site. In NHWC it costs the tensors on both sides; in NCHW it costs nothing.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from flow2onnx.builder import Builder
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.optimizer.transposes.absorption import absorbing_ends
from flow2onnx.optimizer.transposes.axes import AxisMap, Labels, Order, axis_map, permutation
from flow2onnx.rewrite.patterns import Perm, behind_transposes, is_stored

Read = tuple[Node, int, Labels]  # a node, one of its inputs, and the labels of that
_NODE_BYTES = 1024  # what a Transpose costs beyond its data: of two equal plans, the one with fewer wins
_LOOP_ROUNDS = 16
_PORTABILITY_SHARE = 0.03  # of the model's work, which may go into transposes that make it portable
_PRODUCTS_PER_BYTE = 8  # multiply-adds that take about as long as transposing one byte
RESHAPE_COST = 1  # moving only axes of size 1


@dataclass(eq=False)
class Site:
    """An op of the table, one state or result of an If or Loop, or an end that absorbs a transpose."""

    node: Node
    order: Order
    accepts: Callable[[Order], bool]
    axes: AxisMap | None = None
    slot: int | None = None  # which output of the If or Loop
    ports: list["Port"] = field(default_factory=list)
    penalty: int = 0  # for an order that not every runtime takes

    def cost(self, order: Order) -> int:
        """Beyond the transposes. A slow order counts as transposing half of the result."""
        if self.axes is None:
            return 0
        if self.axes.is_portable:
            return 0 if self.axes.is_portable(order) else self.penalty
        return 0 if self.axes.is_fast(order) else _bytes(self.node.output) // 2


@dataclass(eq=False)
class Port:
    site: Site
    tensor: "Tensor"
    labels: Labels
    through: Perm  # the transposes between the tensor and the site

    def layout(self, order: Order) -> Perm:
        """The tensor's axes, outermost first, as the site has them when it runs in `order`."""
        return tuple(self.through[axis] for axis in permutation(self.labels, order))


@dataclass(eq=False)
class Tensor:
    value: Value
    cost: int
    units: frozenset[int]  # axes of size 1
    given: Perm  # the layout, if the maker is fixed
    maker: Port | None = None
    readers: list[Port] = field(default_factory=list)
    wanted: list[Perm] = field(default_factory=list)  # by fixed readers

    def in_memory(self, layout: Perm) -> Perm:
        """Equal for layouts that hold the elements in the same order."""
        return tuple(axis for axis in layout if axis not in self.units) if self.units else layout

    def made_layout(self) -> Perm:
        return self.maker.layout(self.maker.site.order) if self.maker else self.given

    def missing_layouts(self) -> list[Perm]:
        wanted = dict.fromkeys([*self.wanted, *(port.layout(port.site.order) for port in self.readers)])
        wanted.pop(self.made_layout(), None)
        return list(wanted)

    def transposes(self) -> int:
        return len({*map(self.in_memory, self.missing_layouts())} - {self.in_memory(self.made_layout())})

    def total_cost(self) -> int:
        missing = len(self.missing_layouts())
        return missing and missing * RESHAPE_COST + self.cost * self.transposes()


class Problem:
    def __init__(self, b: Builder) -> None:
        self.sites: list[Site] = []
        self.tensors: dict[Value, Tensor] = {}
        self._flexible_reads: set[tuple[Node, int]] = set()
        graph = b.model.graph
        nodes = [node for node in graph.walk() if not node.output.made_by("Transpose", "Shape", "Size")]
        for node in nodes:
            if node.op in ("If", "Loop") and not node.domain:
                self._add_control_flow(node)
            elif ends := absorbing_ends(node):
                for index, value, accepts in ends:
                    reads, makes = ([], [value]) if index is None else ([(node, index)], [])
                    self._add_whole(Site(node, (), accepts), reads, makes)
            elif axes := axis_map(b, node):
                self._add_op(node, axes)
        sinks = [graph.sink, *(subgraph.sink for node in nodes for subgraph in node.subgraphs)]
        for reader in nodes + sinks:
            for index, read in enumerate(reader.inputs):
                is_fixed = (reader, index) not in self._flexible_reads
                if read and is_fixed and (seen := self.tensor_behind(read)):
                    seen[0].wanted.append(seen[1])
        if choosy := [site for site in self.sites if site.axes and site.axes.is_portable]:
            budget = _PORTABILITY_SHARE * sum(map(_work, nodes))
            for site in choosy:
                site.penalty = int(budget / len(choosy)) + _NODE_BYTES // 2

    def tensor_behind(self, value: Value) -> tuple[Tensor, Perm] | None:
        """None for what has no layout to speak of, or can be stored in any."""
        if value.known_shape is None or value.rank < 2:
            return None
        root, through = behind_transposes(value)
        if root not in self.tensors:
            if is_stored(root):
                return None
            cost = _bytes(root) + _NODE_BYTES * _rounds(root.graph)
            units = frozenset(axis for axis, dim in enumerate(root.shape) if dim == 1)
            self.tensors[root] = Tensor(root, cost, units, tuple(range(root.rank)))
        return self.tensors[root], through

    def _add_op(self, node: Node, axes: AxisMap) -> None:
        labels = {label for group in (*axes.inputs.values(), *axes.outputs) for label in group}
        if len(labels) > 1 and not is_stored(node.output):
            site = Site(node, tuple(sorted(labels)), axes.accepts, axes)
            reads = [(node, index, group) for index, group in axes.inputs.items()]
            self._add(site, reads, zip(node.outputs, axes.outputs))

    def _add_control_flow(self, node: Node) -> None:
        for slot, output in enumerate(node.outputs):
            if node.op == "If":
                reads, makes = [(branch.sink, slot) for branch in node.subgraphs], [output]
            elif slot < len(node.inputs) - 2:
                body = node.attrs["body"]
                reads, makes = [(node, slot + 2), (body.sink, slot + 1)], [output, body.inputs[slot + 2]]
            else:
                self._add_scan_output(node, slot)
                continue
            shapes = [value.known_shape for value in (*makes, *(reader[index] for reader, index in reads))]
            if len({None if shape is None else len(shape) for shape in shapes}) == 1 and shapes[0]:
                self._add_whole(Site(node, (), lambda order: True, slot=slot), reads, makes)

    def _add_scan_output(self, loop: Node, slot: int) -> None:
        """The rounds are stacked along a new axis, which must stay the first."""
        sink, stack = loop.attrs["body"].sink, loop.outputs[slot]
        if stack.known_shape and len(sink[slot + 1].known_shape or ()) == stack.rank - 1 > 1:
            labels = tuple(range(stack.rank))
            site = Site(loop, labels, lambda order: order[0] == 0, slot=slot)
            self._add(site, [(sink, slot + 1, labels[1:])], [(stack, labels)])

    def _add_whole(self, site: Site, reads: list[tuple[Node, int]], makes: list[Value]) -> None:
        """A site whose tensors all have the same axes."""
        rank = (makes[0] if makes else reads[0][0][reads[0][1]]).rank
        site.order = labels = tuple(range(rank))
        self._add(site, [(*read, labels) for read in reads], [(value, labels) for value in makes])

    def _add(self, site: Site, reads: list[Read], makes: Iterable[tuple[Value, Labels]]) -> None:
        self.sites.append(site)
        for node, index, labels in reads:
            self._flexible_reads.add((node, index))
            if seen := self.tensor_behind(node[index]):
                site.ports.append(port := Port(site, seen[0], labels, seen[1]))
                seen[0].readers.append(port)
        for value, labels in makes:
            if seen := self.tensor_behind(value):
                site.ports.append(port := Port(site, seen[0], labels, seen[1]))
                seen[0].maker = port

    def cost(self) -> int:
        penalties = sum(site.cost(site.order) for site in self.sites)
        return penalties + sum(tensor.total_cost() for tensor in self.tensors.values())


def _count(value: Value, first_axis: int = 0) -> int:
    return math.prod(max(typical(dim), 1) for dim in (value.known_shape or ())[first_axis:])


def _bytes(value: Value) -> int:
    """Over all the rounds of the loops around it."""
    return _count(value) * value.dtype.itemsize * _rounds(value.graph)


def _work(node: Node) -> int:
    """A rough time for the node, in bytes that could be transposed meanwhile."""
    products = 0
    if node.op == "Conv":
        products = _count(node.output) * _count(node[1], 1)
    elif node.op in ("Gemm", "MatMul"):
        products = _count(node.output) * _count(node[0], -1)
    return _bytes(node.output) + products * _rounds(node.graph) // _PRODUCTS_PER_BYTE


def _rounds(graph: Graph | None) -> int:
    if graph is None or graph.parent is None:
        return 1
    return _rounds(graph.parent) * (_LOOP_ROUNDS if graph.inputs else 1)
