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


Axes = list[list[Factor]]


def factors_of(shape: Shape) -> Axes:
    return [[Factor(dim)] if dim != 1 else [] for dim in shape]


@dataclass
class Movement:
    """Each axis of `source`, and of the result, is a list of factors, outermost first."""

    source: Value
    before: Axes
    after: Axes

    @classmethod
    def of(cls, source: Value, axes: Axes) -> "Movement":
        return cls(source, axes, [list(axis) for axis in axes])

    def follow(self, step: Node) -> bool:
        """Add one op to the run. Tells whether it only regroups and reorders whole factors."""
        perm, size = step.attrs.get("perm"), step.attrs.get("blocksize", 0)
        if step.op == "SpaceToDepth":
            (n, c, _, _), (_, _, h, w) = step[0].shape, step.output.shape
            split, perm = (n, c, h, size, w, size), (0, 3, 5, 1, 2, 4)
        elif step.op == "DepthToSpace":
            (n, _, h, w), c = step[0].shape, step.output.shape[1]
            if step.attrs.get("mode", "DCR") == "DCR":
                split, perm = (n, size, size, c, h, w), (0, 3, 4, 1, 5, 2)
            else:
                split, perm = (n, c, size, size, h, w), (0, 1, 4, 2, 5, 3)
        if size and not self._reshape(split):
            return False
        if perm is not None:
            self.after = [self.after[axis] for axis in perm]
        return step.op == "Transpose" or self._reshape(step.output.shape)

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
    movements = {start: Movement.of(run[start][0], factors_of(run[start][0].shape)) for start in starts}
    return [movement for start, movement in movements.items() if all(map(movement.follow, run[start:]))]
