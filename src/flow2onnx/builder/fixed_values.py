"""The array of a value that no input affects, also where folding left it alone to keep the file small."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from flow2onnx.builder.numpy_kernels import KERNELS
from flow2onnx.builder.value_facts import ancestors
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import Array

_KERNELS: dict[str, Callable[..., Any]] = {**KERNELS, "Relu": lambda x: np.maximum(x, 0)}
_MOST_NODES = 64
_MOST_ELEMENTS = 2**22


def fixed_array(value: Value) -> Array | None:
    """None if it depends on an input, or takes too much work."""
    for count, node in enumerate(ancestors(value)):
        shape = node.output.static_shape
        is_small = count < _MOST_NODES and shape is not None and math.prod(shape) <= _MOST_ELEMENTS
        is_fixed = all(operand.is_const or operand.node for operand in node.operands)
        if not (is_small and is_fixed and node.is_known and node.op in _KERNELS and len(node.outputs) == 1):
            return None

    @cache
    def array(value: Value) -> Array:
        if (node := value.node) is None:
            return value.array()
        return np.asarray(
            _KERNELS[node.op](*(each and array(each) for each in node.inputs), **node.attrs), value.dtype
        )

    try:
        with np.errstate(all="ignore"):
            return array(value) if value.is_const or value.node else None
    except (ArithmeticError, IndexError, NotImplementedError, TypeError, ValueError):
        return None
