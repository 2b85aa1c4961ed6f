"""Constant folding: computing at conversion time what does not depend on the model's inputs.

Folding must not make the file much larger. An Expand of one number to a million stays a node.

A large result of a simple op, such as a transposed kernel, becomes a lazy constant. That is a constant whose
array is not kept, but computed from the op's inputs whenever it is asked for. Mostly that happens just once,
as the file is written, so a conversion holds few weights in memory at a time.

A folded weight, lazy or not, remembers in `Value.folded_from` the node that it came from. If one weight ends
up in the model in several forms, as a tied embedding does, that node can be put back into the graph.
"""

from collections.abc import Callable

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.constants import byte_size, element_count
from flow2onnx.builder.low_rank import merged_weight
from flow2onnx.builder.numpy_kernels import KERNELS, is_numeric_cast, run_kernel
from flow2onnx.builder.value_pool import FEWEST_LAZY_ELEMENTS, ValuePool
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import INT64, UNKNOWN, Array

# Has the target's runtime compute a node whose inputs are constants. Gives None if it cannot.
_EvaluateInRuntime = Callable[[Node], list[Array] | None]

_MOST_FOLDED_BYTES = 2**31  # a larger result is left to the runtime
# A result may be as large as its inputs times `_MOST_GROWTH`, plus an allowance.
_MOST_GROWTH = 1.5
_ALLOWANCE_BYTES = 2**16
_CHEAP_OP_ALLOWANCE_BYTES = 1024  # for `_CHEAP_OPS`, whose folding spares the runtime little work
_CHEAP_OPS = frozenset({"Cast", "ConstantOfShape", "Expand", "Tile"})
# These cannot fail, so a large result need not be computed until it is written.
_LAZY_OPS = frozenset("Add Cast Concat Max Min Mul Neg Reshape Slice Squeeze Sub Transpose Unsqueeze".split())
_LONGEST_FOLD_CHAIN = 16  # each use of a lazy constant computes the whole chain of folds behind it
_MOST_ELEMENTS_FOR_RUNTIME = 2**22  # larger inputs are not handed to the target's runtime


def fold(b: ValuePool, node: Node, in_runtime: _EvaluateInRuntime) -> list[Value] | None:
    """Return the outputs of an inferred node as constants, or None if they are unknown or not worth storing.

    The inputs need not be constants if inference found the outputs, as for the Shape of a static tensor.
    """
    if not node.is_known or node.op in op_kinds.RANDOM or node.subgraphs:
        return None
    inferred = [array for array in map(_inferred_array, node.outputs) if array is not None]
    if len(inferred) == len(node.outputs):
        return [b.const(array) for array in inferred]

    operands = node.operands
    if not all(value.is_const for value in operands):
        merged = merged_weight(b, node) if node.op == "Add" else None
        return [merged] if merged else None
    if node.op == "DequantizeLinear":  # folding it would undo the quantization of a weight
        return None
    has_weight = any(b.is_weight(value) for value in operands)
    if has_weight and not b.folds_weights:
        return None
    if any(output.dtype is UNKNOWN for output in node.outputs):
        return None
    budget = _byte_budget(node)
    if sum(map(byte_size, node.outputs)) > budget:
        return None

    remembers_node = has_weight and len(node.outputs) == 1 and _chain_length(node) < _LONGEST_FOLD_CHAIN
    if remembers_node and _can_be_lazy(node):
        results = [_lazy_constant(node)]
    else:
        arrays = _evaluate(node, in_runtime)
        # The size is checked again, since inference may not have found the shapes of the outputs.
        if arrays is None or sum(array.nbytes for array in arrays) > budget:
            return None
        results = [b.const(array) for array in arrays]
    if remembers_node and b.is_weight(results[0]):
        _remember_node(results[0], node)
    return results


def _inferred_array(value: Value) -> Array | None:
    """Return the array of a value that inference alone found: an empty tensor, or dims that are numbers."""
    shape = value.static_shape
    if shape is not None and 0 in shape and value.dtype is not UNKNOWN:
        return np.empty(shape, value.dtype)
    if value.content is not None and all(isinstance(element, int) for element in value.content.flat):
        try:
            return value.content.astype(value.dtype)
        except OverflowError:
            return None
    return None


def _byte_budget(node: Node) -> float:
    """Return how many bytes the folded outputs of `node` may take up together."""
    allowance = (
        _CHEAP_OP_ALLOWANCE_BYTES if node.op in _CHEAP_OPS or _repeats_rows(node) else _ALLOWANCE_BYTES
    )
    return min(allowance + _MOST_GROWTH * sum(map(byte_size, node.operands)), _MOST_FOLDED_BYTES)


def _repeats_rows(node: Node) -> bool:
    """Tell whether a node spreads a matrix out by a vector of indices, as for the scales of groups."""
    return node.op == "Gather" and node[0].rank == 2 and node[1].rank == 1 and node[0].dtype != INT64


def _can_be_lazy(node: Node) -> bool:
    """Tell whether the node's result is large, and NumPy is certain to compute it when it is asked for."""
    is_safe = node.op in _LAZY_OPS or (node.op == "Div" and node.output.dtype.kind == "f")
    if not is_safe or element_count(node.output) < FEWEST_LAZY_ELEMENTS:
        return False
    if node.op == "Cast":
        return len(node.attrs) == 1 and is_numeric_cast(node[0].dtype, node.output.dtype)
    return True


def _lazy_constant(node: Node) -> Value:
    """Return a constant that computes the output of `node` each time that its array is asked for."""
    constant = Value(node.output.builder, node.output.dtype, node.output.shape)
    constant.load = lambda: _with_numpy(node)[0]
    return constant


def _remember_node(weight: Value, node: Node) -> None:
    """Record that `weight` was folded from `node`, and name it after the node's largest input.

    Equal constants are one value, so `weight` may have been there before this fold. It then stays as it is.
    """
    if weight.consumers or weight.name or weight.folded_from is not None or _is_in_chain(weight, node):
        return
    weight.folded_from = node
    weight.name = max(node.operands, key=byte_size).name


def _chain_length(node: Node) -> int:
    """Return the number of nodes in the longest chain of folds that ends in `node`."""
    earlier = (_chain_length(value.folded_from) for value in node.operands if value.folded_from)
    return 1 + max(earlier, default=0)


def _is_in_chain(value: Value, node: Node) -> bool:
    """Tell whether `value` is an input of `node`, or of an earlier fold that leads to `node`.

    That happens when folds undo each other, as two transposes do. Recording `node` would then make a cycle.
    """
    for operand in node.operands:
        if operand is value or (operand.folded_from and _is_in_chain(value, operand.folded_from)):
            return True
    return False


def _evaluate(node: Node, in_runtime: _EvaluateInRuntime) -> list[Array] | None:
    """Compute the outputs of `node` with NumPy, or else in the target's runtime. Return None on failure.

    An op that fails is no error here, since it may stand in a branch that never runs.
    """
    if node.op in KERNELS:
        try:
            return _with_numpy(node)
        except (NotImplementedError, TypeError):
            pass  # the kernel lacks this form of the op
        except (ArithmeticError, IndexError, ValueError):
            return None
    # The runtime computes in this process, which an integer division could crash.
    if node.domain or node.op in ("Div", "Mod"):
        return None
    if sum(map(element_count, node.operands)) > _MOST_ELEMENTS_FOR_RUNTIME:
        return None
    return in_runtime(node)


def _with_numpy(node: Node) -> list[Array]:
    """Run the NumPy kernel of a node whose inputs are constants."""
    return run_kernel(KERNELS[node.op], node, Value.array)
