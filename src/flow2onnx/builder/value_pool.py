"""Making values: constants, each stored once, and tensors with a fresh symbol for each unknown dim."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import numpy as np

from flow2onnx.builder import constants
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim, Expr, Shape, symbol
from flow2onnx.ir.dtypes import Array, DType
from flow2onnx.ir.graph import NodeFactory, Operand

_WEIGHT_ELEMENTS = 256  # a constant of at least this size counts as a weight
# A computed constant of at least this size is *lazy*: its array is not kept, but computed on each read.
FEWEST_LAZY_ELEMENTS = 2**14


class ValuePool:
    """The base of the Builder, which makes values but no nodes.

    Shape inference and constant folding need only this part, so they need not import the Builder, which
    imports them.
    """

    def __init__(self) -> None:
        self.folds_weights = True  # whether constant folding computes ops on weights too
        self._symbol_count = 0
        self._constants: dict[Hashable, list[Value]] = {}  # by the fingerprint of their arrays
        self._computed: dict[Hashable, Value] = {}
        # For each weight that a low-rank update was merged into: that update, and the sum.
        self.merged_weights: dict[Value, tuple[Value, Value]] = {}

    def const(self, literal: Operand, dtype: DType | None = None, name: str = "") -> Value:
        """Return a constant that holds `literal`. A `Value` is returned as it is, whatever its type.

        Equal constants are one value, so a weight that is used twice is stored once. It keeps its first name.
        """
        if isinstance(literal, Value):
            return literal
        array = constants.as_array(literal, None if dtype is None else np.dtype(dtype))
        candidates = self._constants.setdefault(constants.fingerprint(array), [])
        for candidate in candidates:
            if constants.same_elements(candidate.array(), array):
                return candidate
        value = self.value(array.dtype, array.shape, name)
        value.load = lambda: array
        candidates.append(value)
        return value

    def computed(
        self,
        function: Callable[..., Array],
        constants: Sequence[Value],
        dtype: DType,
        shape: Shape,
        *settings: Hashable,
    ) -> Value:
        """Return the constant `function(*arrays of the constants, *settings)`, of this type and shape.

        Use this for a computation that constant folding cannot do, because no ONNX op stands for it. A large
        result is lazy: it is computed whenever it is read.
        """

        def load() -> Array:
            with np.errstate(all="ignore"):
                return np.asarray(function(*(each.array() for each in constants), *settings), dtype)

        name = constants[0].name
        if math.prod(cast("tuple[int, ...]", shape)) < FEWEST_LAZY_ELEMENTS:
            return self.const(load(), name=name)
        key = function, *constants, *settings
        if key not in self._computed:
            self._computed[key] = self.value(dtype, shape, name)
            self._computed[key].load = load
        return self._computed[key]

    def value(self, dtype: DType, shape: Sequence[Dim | None] | None, name: str = "") -> Value:
        """Return a new value that belongs to no node or graph yet. A dim of None is unknown."""
        return Value(cast(NodeFactory, self), dtype, self.complete_shape(shape), name)

    def unknown_dim(self) -> Expr:
        """Return a new symbol for a size of which nothing is known. It equals no other dim."""
        self._symbol_count += 1
        return symbol(f"?{self._symbol_count}", anonymous=True)

    def complete_shape(self, shape: Sequence[Dim | None] | None) -> Shape | None:
        """Return `shape` with a new symbol in place of each None. An unknown rank stays None."""
        if shape is None:
            return None
        return tuple(self.unknown_dim() if dim is None else dim for dim in shape)

    @staticmethod
    def is_weight(value: Value) -> bool:
        """Tell whether `value` is a constant that is too large to be stored twice."""
        return value.is_const and constants.element_count(value) >= _WEIGHT_ELEMENTS
