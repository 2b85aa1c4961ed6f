"""A matrix as a sum of other matrices times constant weights, however that is written."""

from typing import NamedTuple

import numpy as np

from flow2onnx.builder.numpy_kernels import KERNELS
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import Array
from flow2onnx.rewrite.patterns import constant_parameters, varying_axes

_DEEPEST = 10
_WIDEST_IDENTITY = 4096


class Linear(NamedTuple):
    """The sum of `value @ weights` over the terms, plus the bias."""

    terms: dict[Value, Array]
    bias: Array

    def columns(self, chosen: Array | None) -> "Linear":
        if chosen is None:
            return self
        return Linear({value: weights[:, chosen] for value, weights in self.terms.items()}, self.bias[chosen])

    def scaled(self, factor: Array | float) -> "Linear":
        return Linear({value: weights * factor for value, weights in self.terms.items()}, self.bias * factor)

    def plus(self, other: "Linear") -> "Linear":
        both = {value: self.terms[value] + other.terms[value] for value in self.terms.keys() & other.terms}
        return Linear(self.terms | other.terms | both, self.bias + other.bias)

    def without(self, value: Value) -> "Linear":
        return self._replace(terms={other: self.terms[other] for other in self.terms if other is not value})


def width(value: Value) -> int | None:
    """The number of columns of a matrix, if it is static."""
    shape = value.known_shape
    return shape[1] if shape is not None and len(shape) == 2 and isinstance(shape[1], int) else None


def linear(value: Value, depth: int = _DEEPEST) -> Linear | None:
    if (columns := width(value)) is None:
        return None
    node = value.made_by("Add", "Sub", "Mul", "Gemm", "MatMul", "Split", "Slice")
    if node and depth and (form := _opened(node, value, columns, depth - 1)):
        return form
    if columns > _WIDEST_IDENTITY:
        return None
    return Linear({value: np.eye(columns, dtype=np.float32)}, np.zeros(columns, np.float32))


def _opened(node: Node, value: Value, columns: int, depth: int) -> Linear | None:
    if node.op in ("Split", "Slice"):
        source, chosen = as_columns(value)
        whole = None if chosen is None else linear(source, depth)
        return whole and whole.columns(chosen)
    if node.op in ("Gemm", "MatMul"):
        return _product(node, columns, depth)
    if node.op == "Mul" and not any(operand.is_const for operand in node.operands):
        return None
    left, right = (_operand(operand, columns, depth) for operand in node.operands)
    if left is None or right is None:
        return None
    if node.op == "Mul":
        return left.scaled(right.bias) if left.terms else right.scaled(left.bias)
    return left.plus(right if node.op == "Add" else right.scaled(-1))


def _operand(value: Value, columns: int, depth: int) -> Linear | None:
    if not value.is_const:
        return linear(value, depth) if width(value) == columns else None
    is_row = varying_axes(value, 2) in ([], [1])
    return Linear({}, np.broadcast_to(value.array().ravel(), columns).astype(np.float32)) if is_row else None


def _product(node: Node, columns: int, depth: int) -> Linear | None:
    if not node[1].is_const or node[1].rank != 2 or node.attrs.get("transA"):
        return None
    weights = node[1].array().astype(np.float32) * node.attrs.get("alpha", 1)
    weights = weights.T if node.attrs.get("transB") else weights
    joined = node[0].made_by("Concat")
    form, start = Linear({}, np.zeros(columns, np.float32)), 0
    for part in joined.operands if joined and joined.attrs["axis"] == 1 else [node[0]]:
        if (rows := width(part)) is None:
            return None
        form = form.plus(Linear({part: weights[start : start + rows]}, np.zeros_like(form.bias)))
        start += rows
    if (addend := node.optional(2)) is None:
        return form
    bias = _operand(addend, columns, depth)
    return bias and form.plus(bias.scaled(node.attrs.get("beta", 1)))


def as_columns(value: Value) -> tuple[Value, Array | None]:
    """The matrix that `value` is some columns of, and which. Else `value` itself."""
    node = value.made_by("Split", "Slice")
    if node is None or (total := width(node[0])) is None or not constant_parameters(node):
        return value, None
    axes = slice_axes(node) if node.op == "Slice" else [node.attrs["axis"]]
    if list(axes or ()) != [1]:
        return value, None
    parameters = [operand and operand.array() for operand in node.inputs[1:]]
    parts = KERNELS[node.op](np.arange(total)[None], *parameters, **node.attrs)
    return node[0], (parts[node.outputs.index(value)] if node.op == "Split" else parts)[0]
