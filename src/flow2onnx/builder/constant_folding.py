"""Constant folding: computing at conversion time what does not depend on the model's inputs.

A folded weight keeps its recipe, the node that it came from. A large one is computed only as it is written.
"""

import math
from collections.abc import Callable

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.numpy_kernels import KERNELS
from flow2onnx.builder.value_pool import ValuePool
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import UNKNOWN, Array

_Evaluate = Callable[[Node], list[Array] | None]

MOST_FOLDED_BYTES = 2**31  # a larger result is left to the runtime
_FREE_GROWTH_BYTES = 1024  # beyond this, a result may be half as large again as its inputs
_FREE_COMPUTED_BYTES = 2**16  # the same, where the runtime would have real work to do
_LAZY_ELEMENTS = 2**14
_MOST_COMPUTED_ELEMENTS = 2**22
_DEEPEST_RECIPE = 16
_CHEAP_TO_GROW = frozenset({"Cast", "ConstantOfShape", "Expand", "Tile"})
# These cannot fail, so a large result need not be computed until it is written.
_LAZY = frozenset({"Add", "Cast", "Mul", "Neg", "Reshape", "Squeeze", "Sub", "Transpose", "Unsqueeze"})


def byte_size(value: Value) -> int:
    return math.prod(value.static_shape or ()) * value.dtype.itemsize


def fold(b: ValuePool, node: Node, in_runtime: _Evaluate) -> list[Value] | None:
    """The outputs of `node` as constants, where they are known and worth storing."""
    if not node.is_known or node.op in op_kinds.RANDOM or node.subgraphs:
        return None
    known = [_known_array(output) for output in node.outputs]
    if all(array is not None for array in known):
        return [b.const(array) for array in known if array is not None]
    operands = node.operands
    if not all(value.is_const for value in operands) or node.op == "DequantizeLinear":
        return None
    has_weight = any(b.is_weight(value) for value in operands)
    if (has_weight and not b.folds_weights) or any(output.dtype is UNKNOWN for output in node.outputs):
        return None
    free = _FREE_GROWTH_BYTES if node.op in _CHEAP_TO_GROW else _FREE_COMPUTED_BYTES
    budget = min(free + 1.5 * sum(map(byte_size, operands)), MOST_FOLDED_BYTES)
    if sum(map(byte_size, node.outputs)) > budget:
        return None

    shape = node.output.static_shape
    keeps_recipe = has_weight and len(node.outputs) == 1 and _recipe_depth(node) < _DEEPEST_RECIPE
    if keeps_recipe and _can_be_lazy(node) and shape is not None and math.prod(shape) >= _LAZY_ELEMENTS:
        results = [Value(node.output.builder, node.output.dtype, shape)]
        results[0].load = lambda: _with_numpy(node)[0]
    else:
        arrays = _evaluate(node, in_runtime)
        if arrays is None or sum(array.nbytes for array in arrays) > budget:
            return None
        results = [b.const(array) for array in arrays]
    if keeps_recipe and b.is_weight(results[0]) and not results[0].consumers and not results[0].name:
        if results[0].recipe is None and not _is_in_recipe(results[0], node):
            results[0].recipe = node
            results[0].name = max(operands, key=byte_size).name
    return results


def _known_array(value: Value) -> Array | None:
    shape = value.static_shape
    if shape is not None and 0 in shape and value.dtype is not UNKNOWN:
        return np.empty(shape, value.dtype)
    if value.content is not None and all(isinstance(element, int) for element in value.content.flat):
        try:
            return value.content.astype(value.dtype)
        except OverflowError:
            return None
    return None


def _can_be_lazy(node: Node) -> bool:
    return node.op in _LAZY and (node.op != "Cast" or _is_numeric_cast(node))


def _is_numeric_cast(node: Node) -> bool:
    return len(node.attrs) == 1 and {node[0].dtype.kind, node.output.dtype.kind} <= set("biuf")


def _recipe_depth(node: Node) -> int:
    return 1 + max((_recipe_depth(value.recipe) for value in node.operands if value.recipe), default=0)


def _is_in_recipe(value: Value, node: Node) -> bool:
    """Equal constants are one value, so steps that undo each other lead back to where they began."""
    return any(item is value or (item.recipe and _is_in_recipe(value, item.recipe)) for item in node.operands)


def _evaluate(node: Node, in_runtime: _Evaluate) -> list[Array] | None:
    """None if the op fails. It may stand in a branch that never runs, so that is no error."""
    if node.op in KERNELS:
        try:
            return _with_numpy(node)
        except (NotImplementedError, TypeError):
            pass
        except (ArithmeticError, IndexError, ValueError):
            return None
    if node.domain or node.op in ("Div", "Mod"):
        return None
    if sum(math.prod(value.static_shape or ()) for value in node.operands) > _MOST_COMPUTED_ELEMENTS:
        return None
    return in_runtime(node)


def _with_numpy(node: Node) -> list[Array]:
    with np.errstate(all="ignore"):
        result = KERNELS[node.op](*(value and value.array() for value in node.inputs), **node.attrs)
        parts = result if node.op == "Split" else [result]
        return [np.asarray(part, output.dtype) for part, output in zip(parts, node.outputs)]
