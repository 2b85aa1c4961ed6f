"""Making values: constants, each stored once, and tensors with a fresh symbol for each unknown dim."""

import math
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from flow2onnx.builder import constants
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim, Expr, Shape, symbol
from flow2onnx.ir.dtypes import DType
from flow2onnx.ir.graph import NodeFactory, Operand

_WEIGHT_ELEMENTS = 256


class ValuePool:
    """The part of the Builder that shape inference and constant folding need."""

    def __init__(self) -> None:
        self.folds_weights = True
        self._symbol_count = 0
        self._constants: dict[Hashable, list[Value]] = {}

    def const(self, literal: Operand, dtype: DType | None = None, name: str = "") -> Value:
        """A constant. Equal ones are one value, so a weight that is used twice is stored once."""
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

    def value(self, dtype: DType, shape: Sequence[Dim | None] | None, name: str = "") -> Value:
        """A value that belongs to nothing yet."""
        return Value(cast(NodeFactory, self), dtype, self.completed(shape), name)

    def unknown_dim(self) -> Expr:
        self._symbol_count += 1
        return symbol(f"?{self._symbol_count}", anonymous=True)

    def completed(self, shape: Sequence[Dim | None] | None) -> Shape | None:
        """`shape` with a new symbol for each unknown dim."""
        return None if shape is None else tuple(self.unknown_dim() if dim is None else dim for dim in shape)

    @staticmethod
    def is_weight(value: Value) -> bool:
        """Whether `value` is a constant that is too large to be stored twice."""
        return value.is_const and math.prod(value.static_shape or ()) >= _WEIGHT_ELEMENTS
