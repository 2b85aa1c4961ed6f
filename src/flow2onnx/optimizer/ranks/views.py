"""A tensor's elements in another shape, with no tensor of too many dims on the way, not even for its size."""

import functools
import operator
from collections.abc import Callable, Sequence

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Graph, Value
from flow2onnx.ir.dims import Atom, Dim, Shape, product
from flow2onnx.rewrite.patterns import ranks_known


class UnknownSizeError(Exception):
    """Only a tensor of too many dims could tell this size at run time."""


class Views:
    def __init__(self, b: Builder, limit: int) -> None:
        self.b, self.limit = b, limit
        self._holders: dict[Dim, list[tuple[Value, int]]] = {}  # tensors that have a dim, and on which axis
        self.remember(*b.model.graph.inputs)

    def remember(self, *values: Value) -> None:
        for value in values:
            if len(value.known_shape or ()) <= self.limit:
                for axis, dim in enumerate(value.known_shape or ()):
                    if not isinstance(dim, int) and self._holder(dim) is None:
                        self._holders.setdefault(dim, []).append((value, axis))

    def _holder(self, dim: Dim) -> tuple[Value, int] | None:
        visible: list[Graph | None] = [self.b.graph]
        while visible[-1]:
            visible.append(visible[-1].parent)
        for value, axis in self._holders.get(dim, ()):
            if value.graph in visible and (value.node is None or value.node.graph is not None):
                return value, axis
        return None

    def size(self, dim: Dim) -> Value:
        """The run-time value of `dim`."""
        if isinstance(dim, int):
            return self.b.const(dim)
        if holder := self._holder(dim):
            return self.b.dim(*holder)
        terms = []
        for atoms, factor in dim.terms.items():
            constant = [self.b.const(factor)] if factor != 1 or not atoms else []
            terms.append(functools.reduce(operator.mul, [*map(self._atom, atoms), *constant]))
        return functools.reduce(operator.add, terms)

    def _atom(self, atom: Atom) -> Value:
        b = self.b
        if holder := self._holder(atom.as_dim()):
            return b.dim(*holder)
        combine: dict[str, Callable[[Value, Value], Value]] = {
            "floor": operator.floordiv,
            "trunc": operator.truediv,
            "product": operator.mul,
            "max": lambda x, y: b.op("Max", x, y),
            "min": lambda x, y: b.op("Min", x, y),
            "broadcast": lambda x, y: b.where(b.op("Equal", x, 1), y, x),
        }
        if atom.kind not in combine:
            raise UnknownSizeError
        return functools.reduce(combine[atom.kind], map(self.size, atom.operands))

    def is_virtual(self, x: Value) -> bool:
        """Whether `x` has too many dims only because it was reshaped to them."""
        inner = x.made_by(*op_kinds.RESHAPES)
        return x.rank > self.limit and inner is not None and ranks_known(inner)

    def view(self, x: Value, shape: Sequence[Dim]) -> Value:
        while self.is_virtual(x) and x.node:
            x = x.node[0]
        if x.shape == tuple(shape):
            return x
        result = self.b.reshape_to(x, shape) or self.b.reshape(x, [self.size(dim) for dim in shape])
        return self.b.assume(result, shape)

    def restore(self, x: Value, shape: Shape) -> Value:
        """The result of a lowered op in the shape that the op had."""
        self.remember(x)
        return self.view(x, shape)

    def with_fewer_dims(self, x: Value) -> Value:
        """Merges the outermost axes, which keeps a dynamic batch inside one dim."""
        extra = max(x.rank - self.limit, 0)
        return self.view(x, [product(x.shape[: extra + 1]), *x.shape[extra + 1 :]])

    def around(self, x: Value, shape: Shape, axis: int) -> tuple[Value, int]:
        """`x`, which stands for a tensor of `shape`, as [before, axis, after]; and where the axis is then."""
        parts = [shape[:axis], shape[axis : axis + 1], shape[axis + 1 :]]
        return self.view(x, [product(part) for part in parts if part]), min(axis, 1)

    def expanded(self, x: Value, own: Shape, shape: Shape) -> Value:
        """`x`, which stands for a tensor of the shape `own`, broadcast one axis at a time."""
        for axis, size in enumerate(shape):
            if own[axis] != size:
                x = self.view(x, [product(own[:axis]), own[axis], product(own[axis + 1 :])])
                x = self.b.assume(self.b.expand(x, [1, self.size(size), 1]), [x.shape[0], size, x.shape[2]])
                own = (*own[:axis], size, *own[axis + 1 :])
        return x
