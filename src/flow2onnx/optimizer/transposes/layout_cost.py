"""What a choice of layouts costs: the model of a graph on which the layout planner works.

The model has no Transpose nodes. A value and all its transposes count as one tensor, and a **layout** of
that tensor is a permutation of the axes of the value that is not a transpose. A **site** is a place where
there is a choice, usually an op that can run in several orders of its axes (see `axes.py`). A **port**
connects a site to one tensor that it consumes or produces. Every other op is **fixed** to one layout.

A tensor costs its bytes once for each layout that a consumer needs and the producer does not give, since
that takes one Transpose, which all such consumers share. The planner lowers the sum of those costs and of
`Site.cost`. For example, in

    Conv -> a -> Transpose to NHWC -> Relu -> b -> Transpose to NCHW -> Conv

there are two tensors, a and b, and one site, the Relu. As the Relu stands, it needs a in NHWC and gives b
in NHWC, so both tensors cost their bytes. In the order that makes it NCHW, neither costs anything.

`layout_problem.py` builds this model from a graph, and `layout_plan.py` chooses the orders.
"""

import math
from dataclasses import dataclass, field

from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.dims import Shape, typical
from flow2onnx.optimizer.transposes.axes import AxisMap, Labels, Order, OrderTest, permutation
from flow2onnx.rewrite.patterns import Perm

# All costs are in bytes transposed.
NODE_COST = 1024  # of a Transpose beyond its data: if two plans move as many bytes, fewer nodes win
RESHAPE_COST = 1  # of any change of layout; it is the whole cost if only axes of size 1 move
_ITERATIONS_PER_LOOP = 16  # what we assume of every loop
_PRODUCTS_PER_BYTE = 8  # multiply-adds that take about as long as transposing one byte


@dataclass(eq=False)
class Site:
    """A place in the graph at which the planner chooses an order of axes. There are three kinds.

    - An op of `op_table.py`. It has `axes`, by which it is rebuilt in the chosen order.
    - One output of an If or Loop, with the values that feed it in the subgraphs. It has a `slot`.
    - An input or output of an op that can absorb a transpose (see `absorption.py`). It has neither, since
      the plan leaves a Transpose there for a later pass to remove.
    """

    node: Node
    order: Order  # the present choice; the labels in rising order mean "as in the graph"
    accepts: OrderTest
    axes: AxisMap | None = None
    slot: int | None = None  # the index of the If's or Loop's output
    ports: list["Port"] = field(default_factory=list)
    portability_cost: int = 0  # of an order that not every runtime takes

    def cost(self, order: Order) -> int:
        """Return what running in `order` costs apart from transposes: for not being portable, or fast.

        A slow order counts as transposing half of the op's result.
        """
        if self.axes is None:
            return 0
        if self.axes.is_portable:
            return 0 if self.axes.is_portable(order) else self.portability_cost
        return 0 if self.axes.is_fast(order) else total_bytes(self.node.output) // 2


@dataclass(eq=False)
class Port:
    """One input or output of a site, and the tensor behind it."""

    site: Site
    tensor: "LayoutTensor"
    labels: Labels  # of the site's input or output, as it is in the graph
    through: Perm  # the transposes that lead from the tensor to that input, as one permutation

    def layout(self, order: Order) -> Perm:
        """Return the layout in which the site consumes or produces the tensor when it runs in `order`.

        A Relu that reads an NCHW tensor through the Transpose (0, 2, 3, 1) needs just that layout in the
        order (0, 1, 2, 3). In the order (0, 3, 1, 2) it needs (0, 1, 2, 3): the tensor as it is.
        """
        return tuple(map(self.through.__getitem__, permutation(self.labels, order)))


@dataclass(eq=False)
class LayoutTensor:
    """A value together with all its transposes, and the layouts in which it is produced and consumed."""

    transpose_cost: int
    unit_axes: frozenset[int]  # the axes of size 1
    fixed_layout: Perm  # the layout in which it is produced, unless the producer is a site
    producer: Port | None = None  # None if the producer is fixed
    consumers: list[Port] = field(default_factory=list)  # only those that are sites
    fixed_needs: list[Perm] = field(default_factory=list)  # the layout that each fixed consumer needs

    def memory_order(self, layout: Perm) -> Perm:
        """Return `layout` without the axes of size 1, whose place makes no difference in memory.

        If two layouts give the same result here, a Reshape turns one into the other, and no data moves.
        """
        if not self.unit_axes:
            return layout
        return tuple(axis for axis in layout if axis not in self.unit_axes)

    def produced_layout(self) -> Perm:
        """Return the layout in which the tensor is produced, given the present orders of the sites."""
        if self.producer is None:
            return self.fixed_layout
        return self.producer.layout(self.producer.site.order)

    def missing_layouts(self) -> list[Perm]:
        """Return the layouts that some consumer needs and the producer does not give, each once."""
        site_needs = [port.layout(port.site.order) for port in self.consumers]
        needed = dict.fromkeys([*self.fixed_needs, *site_needs])
        needed.pop(self.produced_layout(), None)
        return list(needed)

    def transpose_count(self) -> int:
        """Return how many Transposes of this tensor the present orders take, not counting mere reshapes."""
        missing = {self.memory_order(layout) for layout in self.missing_layouts()}
        return len(missing - {self.memory_order(self.produced_layout())})


def total_bytes(value: Value) -> int:
    """Estimate the bytes of `value`, summed over all iterations of the loops around it."""
    return _element_count(value.known_shape) * value.dtype.itemsize * runs_of(value.graph)


def work_of(node: Node) -> int:
    """Estimate the time that `node` takes, as the bytes that could be transposed in that time.

    We count the bytes that it writes and, for a convolution or a matrix product, its multiply-adds.
    """
    products_per_element = 0
    if node.op == "Conv":
        products_per_element = _element_count(node[1].known_shape, first_axis=1)
    elif node.op in ("Gemm", "MatMul"):
        products_per_element = _element_count(node[0].known_shape, first_axis=-1)
    products = _element_count(node.output.known_shape) * products_per_element * runs_of(node.graph)
    return total_bytes(node.output) + products // _PRODUCTS_PER_BYTE


def runs_of(graph: Graph | None) -> int:
    """Estimate how often the nodes of `graph` run in one run of the model."""
    if graph is None or graph.parent is None:
        return 1
    is_loop_body = bool(graph.inputs)  # the branch of an If has no inputs
    return runs_of(graph.parent) * (_ITERATIONS_PER_LOOP if is_loop_body else 1)


def _element_count(shape: Shape | None, first_axis: int = 0) -> int:
    """Estimate the product of the dims from `first_axis` on, with a typical size for each dynamic dim."""
    return math.prod(max(typical(dim), 1) for dim in (shape or ())[first_axis:])
