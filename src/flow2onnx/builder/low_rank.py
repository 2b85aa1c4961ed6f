"""Merging a low-rank update into the weight that it is added to, as LoRA has it: `W + scale * (A @ B)`.

Constant folding leaves `A @ B` alone, since it is far larger than its factors. The sum, though, is no larger
than `W`. It becomes a lazy constant, so that a conversion never holds many merged weights at once.
"""

from collections.abc import Callable

import numpy as np

from flow2onnx.builder.numpy_kernels import KERNELS, Kernel
from flow2onnx.builder.value_pool import ValuePool
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import Array

_DEEPEST_UPDATE = 8  # the most nodes between the sum and a factor


def _gemm(a: Array, b: Array, transA: int = 0, transB: int = 0) -> Array:
    product: Array = (a.T if transA else a) @ (b.T if transB else b)
    return product


_KERNELS: dict[str, Kernel] = {
    **{op: KERNELS[op] for op in ("Cast", "Div", "Mul", "Reshape", "Squeeze", "Transpose", "Unsqueeze")},
    "MatMul": np.matmul,
    "Gemm": _gemm,
}
_KNOWN_ATTRIBUTES = frozenset({"allowzero", "axes", "perm", "to", "transA", "transB"})


def merged_weight(b: ValuePool, add: Node) -> Value | None:
    """Return the result of an Add as a constant, if it adds a product of constants to a weight.

    Layers that share a weight may each have an update of their own. Only the first is merged, since each
    would need a copy of the weight.
    """
    weight, update = add.operands if add[0].is_const else reversed(add.operands)
    if not b.is_weight(weight) or weight.dtype.kind != "f" or update.node is None:
        return None
    if weight.known_shape != add.output.known_shape or not b.folds_weights:
        return None
    if weight in b.merged_weights:
        first_update, merged = b.merged_weights[weight]
        return merged if first_update is update else None
    products: list[Node] = []
    compute_update = _deferred(update, products, _DEEPEST_UPDATE)
    if compute_update is None or not products:
        return None
    merged = b.value(weight.dtype, weight.shape, weight.name)
    merged.load = lambda: weight.array() + compute_update()
    b.merged_weights[weight] = update, merged
    return merged


def _deferred(value: Value, products: list[Node], depth: int) -> Callable[[], Array] | None:
    """Return a function that computes `value` from constants in NumPy, or None if there is no such function.

    Each MatMul or Gemm on the way is appended to `products`. No path may have more than `depth` nodes.
    """
    if value.is_const:
        return value.load
    node = value.made_by(*_KERNELS)
    if node is None or not depth or value.static_shape is None or value.dtype.kind != "f":
        return None
    if not node.attrs.keys() <= _KNOWN_ATTRIBUTES or len(node.inputs) > 2:
        return None
    operands = []
    for operand in node.operands:
        if (compute := _deferred(operand, products, depth - 1)) is None:
            return None
        operands.append(compute)
    if node.op in ("Gemm", "MatMul"):
        products.append(node)
    kernel, attrs, dtype = _KERNELS[node.op], dict(node.attrs), value.dtype
    return lambda: np.asarray(kernel(*(compute() for compute in operands), **attrs), dtype)
