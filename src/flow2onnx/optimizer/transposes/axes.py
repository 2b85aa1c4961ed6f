"""How the axes of an op's tensors correspond: the terms in which `op_table.py` describes each op.

Each axis of each input and output gets a number, its **label**. Axes with the same label are the same axis
as far as the op is concerned, so they must move together. As the op stands in the graph, the labels of
every tensor are in rising order:

    Relu       [n, h, w, c] -> [n, h, w, c]    (0, 1, 2, 3) -> (0, 1, 2, 3)
    ReduceSum  [n, h, w, c] -> [n, c]          (0, 1, 2, 3) -> (0, 3)
    Reshape    [n, h, w, c] -> [n, h*w, c]     (0, 1, 1, 2) -> (0, 1, 2)

An **order** lists all the labels of an op, outermost first. To run the op in an order, the axes of each of
its tensors are sorted into that order. In the order (0, 3, 1, 2), the ReduceSum above reads [n, c, h, w],
reduces the axes 2 and 3, and still gives [n, c].

A label that one tensor repeats marks a **block**: axes that stay neighbours, and keep their sequence, in
every order. In the order (0, 2, 1), the Reshape above is [n, c, h, w] -> [n, c, h*w]. No order separates
h from w, because a Reshape can only merge neighbouring axes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite.patterns import Perm, inverse

Labels: TypeAlias = tuple[int, ...]  # the label of each axis of one tensor
Order: TypeAlias = tuple[int, ...]  # all the labels of one op, outermost first
OrderTest: TypeAlias = Callable[[Order], bool]


@lru_cache(4096)  # a plan asks for the same few again and again
def permutation(labels: Labels, order: Order) -> Perm:
    """Return the `perm` of the Transpose that brings a tensor with these labels into `order`.

    The labels (0, 1, 1, 2) in the order (0, 2, 1) give (0, 3, 1, 2). The sort is stable, which keeps the
    axes of a block in sequence.
    """
    return tuple(sorted(range(len(labels)), key=lambda axis: order.index(labels[axis])))


def any_order(order: Order) -> bool:
    """Accept every order. This is the test for an op that has no restriction."""
    return True


@dataclass
class PermutedOp:
    """An op that is being rebuilt in another order.

    Those of its `inputs` that have labels are already transposed. The other inputs and the attributes
    still speak of the old axes, and `AxisMap.adjust` corrects them here before the new node is made.
    """

    b: Builder
    node: Node  # the old node, which is not changed
    inputs: list[Value | None]
    attrs: dict[str, Any]
    order: Order
    input_perm: Perm  # how input 0 was transposed; empty if that input has no labels
    output_perm: Perm  # how output 0 will be transposed, compared with the old node's

    def input(self, index: int) -> Value:
        """Return an input of the new node that is not optional."""
        value = self.inputs[index]
        assert value is not None
        return value

    def new_axis(self, axis: int) -> int:
        """Return where `axis` of the old input 0 is now that the input is transposed."""
        return inverse(self.input_perm)[axis]

    def permute_vector(self, index: int, perm: Sequence[int]) -> None:
        """Reorder an input that holds one entry per axis, such as the repeats of a Tile.

        An input that is absent or empty stays so. Resize, for one, takes either scales or sizes.
        """
        vector = self.node.optional(index)
        if vector is not None and vector.known_shape != (0,):
            self.inputs[index] = self.b.gather(vector, list(perm))


# Corrects the inputs and attributes of a `PermutedOp` in place, and returns None. Where another kind of op
# must be built instead, it builds that itself and returns the result.
Adjust: TypeAlias = Callable[[PermutedOp], Value | None]


@dataclass
class AxisMap:
    """How the axes of one node's tensors correspond, and in which orders the node can run."""

    inputs: dict[int, Labels]  # by input index; an input that is not listed is never transposed
    outputs: list[Labels]
    adjust: Adjust
    # The planner never chooses an order that this refuses.
    accepts: OrderTest = any_order
    # The planner chooses an order that either of these refuses only if that saves enough transposes.
    is_fast: OrderTest = any_order
    is_portable: OrderTest | None = None  # set for an op that some runtimes take only channels-first
