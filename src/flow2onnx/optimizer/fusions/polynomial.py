"""Arithmetic multiplied out, so that one pattern matches every way of writing a formula."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import Array
from flow2onnx.rewrite.patterns import scalar

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal")
_DEEPEST = 7
_LARGEST_COEFFICIENT = 2**20

# Each variable's exponent, in the order in which the variables were given.
Powers: TypeAlias = tuple[int, ...]
Polynomial: TypeAlias = dict[Powers, Array]


def expand(value: Value, *variables: Value) -> Polynomial | None:
    """`value` as a sum of constants times powers of `variables`. None if it depends on anything else."""
    one = (0,) * len(variables)

    def walk(value: Value, depth: int) -> Polynomial | None:
        if value in variables:
            return {tuple(int(value is variable) for variable in variables): np.array(1.0)}
        if value.is_const and math.prod(value.static_shape or ()) <= _LARGEST_COEFFICIENT:
            return {one: value.array().astype(np.float64)}
        node = value.made_by(*ARITHMETIC)
        if node is None or depth == 0:
            return None if (number := scalar(value)) is None else {one: np.array(number)}
        operands = []
        for operand in node.operands[: 1 if node.op == "Pow" else 2]:
            if (expanded := walk(operand, depth - 1)) is None:
                return None
            operands.append(expanded)
        with np.errstate(all="ignore"):
            return _combine(node, *operands)

    result = walk(value, _DEEPEST)
    if result is None or not all(np.isfinite(factor).all() for factor in result.values()):
        return None
    return {powers: factor for powers, factor in result.items() if factor.any()}


def is_formula(polynomial: Polynomial | None, formula: dict[Powers, float], tolerance: float = 2e-6) -> bool:
    """Whether the coefficients are those of `formula`, as far as float32 can tell."""
    if polynomial is None or polynomial.keys() != formula.keys():
        return False
    return all(np.allclose(polynomial[powers], factor, tolerance, 0) for powers, factor in formula.items())


def ancestors(node: Node, depth: int) -> Iterator[Value]:
    """The computed values that `node` reads, directly or through arithmetic, nearest first."""
    level = [node]
    for _ in range(depth):
        values = list({value: None for inner in level for value in inner.operands if not value.is_const})
        yield from values
        level = [value.node for value in values if value.node and value.made_by(*ARITHMETIC)]


def producers(node: Node, depth: int, *ops: str) -> list[Node]:
    """The nodes of these ops that `node` reads, directly or through arithmetic."""
    return [producer for value in ancestors(node, depth) if (producer := value.made_by(*ops))]


def _combine(node: Node, left: Polynomial, right: Polynomial | None = None) -> Polynomial | None:
    if node.op == "Neg":
        return {powers: -factor for powers, factor in left.items()}
    if node.op == "Reciprocal":
        return _reciprocal(left)
    if right is None:
        exponent = scalar(node[1])
        square = _product(left, left)
        return {2.0: square, 3.0: _product(square, left), -1.0: _reciprocal(left)}.get(exponent or 0)
    if node.op in ("Add", "Sub"):
        sign = 1 if node.op == "Add" else -1
        return _sum([*left.items(), *((powers, sign * factor) for powers, factor in right.items())])
    factor = right if node.op == "Mul" else _reciprocal(right)
    return factor and _product(left, factor)


def _sum(terms: list[tuple[Powers, Array]]) -> Polynomial:
    result: Polynomial = {}
    for powers, factor in terms:
        result[powers] = result[powers] + factor if powers in result else factor
    return result


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    pairs = [(a, b) for a in left.items() for b in right.items()]
    return _sum([(tuple(map(sum, zip(a[0], b[0]))), a[1] * b[1]) for a, b in pairs])


def _reciprocal(terms: Polynomial) -> Polynomial | None:
    if len(terms) != 1:
        return None
    return {tuple(-power for power in powers): 1 / factor for powers, factor in terms.items()}
