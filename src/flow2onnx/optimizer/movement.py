"""A run of reshapes and transposes as one permutation of factors of the axes."""

from dataclasses import dataclass

from flow2onnx.builder import op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, Shape, divide_exactly
from flow2onnx.rewrite.patterns import ranks_known

_LONGEST_RUN = 6


@dataclass(eq=False)
class Factor:
    size: Dim  # never 1


@dataclass
class Movement:
    """Each axis of `source`, and of the result, is a list of factors, outermost first."""

    source: Value
    before: list[list[Factor]]
    after: list[list[Factor]]

    def _reshape(self, shape: Shape) -> bool:
        remaining = [factor for axis in self.after for factor in axis]
        self.after = [[] for _ in shape]
        for axis, size in zip(self.after, shape):
            while size != 1:
                if not remaining or size == 0:
                    return False
                factor = remaining.pop(0)
                if (rest := divide_exactly(size, factor.size)) is None:
                    if (inner := divide_exactly(factor.size, size)) is None:
                        return False
                    remaining.insert(0, self._split(factor, size, inner))
                axis.append(factor)
                size = 1 if rest is None else rest
        return not remaining

    def _split(self, factor: Factor, outer: Dim, inner: Dim) -> Factor:
        factor.size, new = outer, Factor(inner)
        axis = next(axis for axis in self.before if factor in axis)
        axis.insert(axis.index(factor) + 1, new)
        return new


def movements_into(node: Node) -> list[Movement]:
    """The runs that end in `node` and hold a Transpose, longest first. Only `node` uses their results."""
    run = [node] if ranks_known(node) else []
    while 0 < len(run) < _LONGEST_RUN and (inner := run[0][0].made_by("Transpose", *op_kinds.RESHAPES)):
        if not ranks_known(inner) or len(inner.output.consumers) > 1:
            break
        run.insert(0, inner)
    starts = [start for start in range(len(run) - 1) if any(step.op == "Transpose" for step in run[start:])]
    return [movement for start in starts if (movement := _trace(run[start:]))]


def _trace(run: list[Node]) -> Movement | None:
    before = [[Factor(dim)] if dim != 1 else [] for dim in run[0][0].shape]
    movement = Movement(run[0][0], before, [list(axis) for axis in before])
    for step in run:
        if step.op == "Transpose":
            movement.after = [movement.after[axis] for axis in step.attrs["perm"]]
        elif not movement._reshape(step.output.shape):
            return None
    return movement
