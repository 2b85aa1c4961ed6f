"""The equations that a graph's ops set between the dynamic dims of its inputs, and their solution.

A decoder's mask must be as long as its cache and its new tokens together. That shows in the symbolic shapes:
adding the mask to the scores gives the equation `mask_length = past + new`.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import TypeAlias

from flow2onnx.builder import op_kinds
from flow2onnx.ir import Node
from flow2onnx.ir.dims import Dim, substituted, symbols_in

DimPair: TypeAlias = tuple[Dim, Dim]


def forced_pairs(node: Node) -> Iterator[DimPair]:
    """Yield the pairs of dims that must be equal for this node to run."""
    if node.op not in ("Concat", "MatMul", "Gemm"):
        return
    first, *others = (value.known_shape or () for value in node.operands)
    if node.op == "Concat" and first:
        joined_axis = node.attrs["axis"] % len(first)
        for shape in others:
            yield from (pair for axis, pair in enumerate(zip(first, shape)) if axis != joined_axis)
    elif len(first) > 1 and len(others[0]) > 1:
        yield first[-2 if node.attrs.get("transA") else -1], others[0][-1 if node.attrs.get("transB") else -2]


def broadcast_pairs(node: Node) -> Iterator[DimPair]:
    """Yield the pairs of dims that this node broadcasts. They must be equal, unless one of them is 1."""
    if node.op not in op_kinds.BROADCASTING and node.op != "MatMul":
        return
    shapes = [value.known_shape or () for value in node.operands]
    if node.op == "MatMul":
        shapes = [shape[:-2] for shape in shapes]
    for axis in range(-max(map(len, shapes)), 0):
        yield from pairwise(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1)


class DimEquations:
    """Solves equations, one at a time, for the symbols in the shapes of a graph's inputs."""

    def __init__(self, axis_of: Mapping[str, int], free: Collection[str] = ()) -> None:
        """`axis_of` gives each symbol's axis in its input. The symbols in `free` are never solved for."""
        self._axis_of = axis_of
        self._free = free
        self.solved: dict[str, Dim] = {}  # in terms of the symbols that are not solved

    def equate(self, left: Dim, right: Dim) -> None:
        """Solve `left = right` for one symbol, if that tells something new and can be done.

        The solution may only add and multiply, so that it is a valid size whatever the other symbols are:
        `mask = past + new` is one, and `past = mask - new` is not. If several symbols would do, the one on
        the highest axis is taken, so that the batch size stays free.
        """
        if left == right:
            return
        zero = substituted(left, self.solved) - substituted(right, self.solved)
        if isinstance(zero, int) or any(atom not in self._axis_of for atoms in zero.terms for atom in atoms):
            return
        lone_symbols = [
            atoms[0]
            for atoms, coefficient in zero.terms.items()
            if len(atoms) == 1 and abs(coefficient) == 1 and atoms[0] not in self._free
        ]
        for symbol in sorted(lone_symbols, key=lambda name: -self._axis_of[name]):
            solution = symbol.as_dim() - zero * zero.terms[(symbol,)]
            coefficients = [solution] if isinstance(solution, int) else solution.terms.values()
            if min(coefficients) > 0 and symbol not in symbols_in(solution):
                self.solved = {
                    name: substituted(dim, {symbol: solution}) for name, dim in self.solved.items()
                }
                self.solved[symbol] = solution
                return
