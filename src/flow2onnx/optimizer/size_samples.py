"""Size arithmetic at many input sizes at once, for identities that the algebra of dims cannot prove.

Such arithmetic is piecewise linear with short periods, like `(n + 3) // 4 * 4 - n`. If it is constant at
thousands of sizes, small and large, we take it to be constant.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Atom, Dim, Expr
from flow2onnx.ir.dtypes import Array

_COUNT = 4096
_ATOMS: dict[str, Callable[[Array, Array], Array]] = {
    "floor": np.floor_divide,
    "trunc": lambda x, y: np.abs(x) // np.abs(y) * np.sign(x) * np.sign(y),
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_OPS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Cast": lambda x: x,
    "Concat": lambda *parts: np.concatenate(parts),
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Sub": np.subtract,
    "Where": np.where,
}


class SizeSamples:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._atoms: dict[Atom, Array] = {}

    def of_dim(self, dim: Dim) -> Array:
        """One number for each sample."""
        terms = dim.terms if isinstance(dim, Expr) else {(): dim}
        total = np.zeros(_COUNT, np.int64)
        for atoms, factor in terms.items():
            total += factor * math.prod(map(self._of_atom, atoms))
        return total

    def of_vector(self, value: Value) -> Array | None:
        """As [elements, samples]. None unless it is an integer scalar or vector that follows from sizes."""
        if value.dtype.kind not in "ib" or value.static_shape is None or value.rank > 1:
            return None
        known = value.ints() if value.is_const else elements(value) or [None]
        if None not in known:
            return np.array([self.of_dim(dim) for dim in known if dim is not None])
        node = value.made_by(*_OPS)
        operands = [self.of_vector(operand) for operand in node.operands] if node else []
        if node is None or any(operand is None for operand in operands):
            return None
        return _OPS[node.op](*operands).astype(value.dtype).astype(np.int64)

    def _of_atom(self, atom: Atom) -> Array:
        if atom not in self._atoms and atom.kind in _ATOMS:
            with np.errstate(divide="ignore"):
                self._atoms[atom] = functools.reduce(_ATOMS[atom.kind], map(self.of_dim, atom.operands))
        elif atom not in self._atoms:  # a symbol: as many sizes near 10 as near 100,000
            self._atoms[atom] = (2 ** self._random.uniform(0, 22, _COUNT)).astype(np.int64)
        return self._atoms[atom]
