"""The activations of `jax.nn`, and the error function that exact Gelu is made of."""

import math
from collections.abc import Sequence

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.optimizer.raising.templates import Template, match, sole_variable
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import scalar

raise_activations = Rules()


def _log1p(x: Template) -> Template:
    """As `builder.formulas.log1p` writes it."""
    total = ("Add", x, 1)
    is_exact = ("Or", ("Equal", total, 1), ("Equal", total, math.inf))
    return ("Where", is_exact, x, ("Mul", ("Log", total), ("Div", x, ("Sub", total, 1))))


def _expm1(x: Template) -> Template:
    """As the handler of Expm1 writes it."""
    half = ("Tanh", ("Mul", x, 0.5))
    return (
        "Where",
        ("Less", ("Abs", x), 1),
        ("Div", ("Mul", half, 2), ("Sub", 1, half)),
        ("Sub", ("Exp", x), 1),
    )


def _horner(x: Template, coefficients: Sequence[float]) -> Template:
    """The highest power's coefficient comes first."""
    result: Template = coefficients[0]
    for coefficient in coefficients[1:]:
        result = ("Add", ("Mul", result, x), coefficient)
    return result


def _erfc() -> Template:
    """Cephes' approximation in float32, by which JAX replaces erfc as it exports."""
    near = [7.85386146e-5, -8.0101937e-4, 5.18832775e-3, -0.0268538129, 0.112835854, -0.37612626, 1.12837911]
    middle = [0.0232682, -0.138703942, 0.368742466, -0.582473278, 0.621000468, -0.494451523, 0.340488]
    middle += [-0.274112701, 0.563825965]
    far = [-10.477664, 12.9772, -7.49551868, 2.92101908, -1.01526523, 0.42184633, -0.282076746, 0.564189494]
    size, square = ("Abs", "x"), ("Mul", "x", "x")
    series = ("Where", ("Less", size, 2), *(_horner(("Div", 1, square), each) for each in (middle, far)))
    decay = ("Mul", ("Exp", ("Neg", square)), ("Div", 1, size))
    tail = ("Where", ("Less", ("Neg", square), -88.7228394), 0, ("Mul", decay, series))
    outer = ("Where", ("Less", "x", 0), ("Sub", 2, tail), tail)
    return ("Where", ("Less", size, 1), ("Sub", 1, ("Mul", "x", _horner(square, near))), outer)


_ERFC = _erfc()
_SOFTPLUS = ("Where", ("IsNaN", "x"), "x", ("Add", ("Relu", "x"), _log1p(("Exp", ("Neg", ("Abs", "x"))))))
_BELOW_ZERO = _expm1(("Where", ("Greater", "x", 0), 0, "x"))


def _has_kernels(node: Node) -> bool:
    """Runtimes have the activations in these types. Another would be computed in less precision."""
    return node.output.dtype in (FLOAT32, FLOAT16)


@raise_activations.rule("Div")
def _sigmoid(b: Builder, node: Node) -> Value | None:
    """1 / (1 + Exp(-x))  ->  Sigmoid(x)"""
    x = sole_variable(node.output, ("Div", 1, ("Add", 1, ("Exp", ("Neg", "x")))))
    return b.op("Sigmoid", x) if x and _has_kernels(node) else None


@raise_activations.rule("Where")
def _softplus(b: Builder, node: Node) -> Value | None:
    """Where(IsNaN(x), x, Relu(x) + log1p(Exp(-Abs(x))))  ->  Softplus(x)"""
    x = sole_variable(node.output, _SOFTPLUS)
    return b.op("Softplus", x) if x and _has_kernels(node) else None


@raise_activations.rule("Where")
def _error_function(b: Builder, node: Node) -> Value | None:
    """Three polynomials, for Abs(x) below 1, below 2 and beyond  ->  Erfc(x)"""
    x = sole_variable(node.output, _ERFC)
    return b.op("Erfc", x) if x and _has_kernels(node) else None


@raise_activations.rule("Where")
def _elu(b: Builder, node: Node) -> Rewritten:
    """Where(x > 0, x, alpha * expm1(Where(x > 0, 0, x)))  ->  Elu(x, alpha)"""
    for below in (_BELOW_ZERO, ("Mul", "alpha", _BELOW_ZERO)):
        if found := match(node.output, ("Where", ("Greater", "x", 0), "x", below)):
            return _with_slope(b, "Elu", node, found["x"], found.get("alpha"))
    return None


@raise_activations.rule("Where")
def _leaky_relu(b: Builder, node: Node) -> Rewritten:
    """Where(x >= 0, x, alpha * x)  ->  LeakyRelu(x, alpha)"""
    found = match(node.output, ("Where", ("GreaterOrEqual", "x", 0), "x", ("Mul", "alpha", "x")))
    return _with_slope(b, "LeakyRelu", node, found["x"], found["alpha"]) if found else None


def _with_slope(b: Builder, op: str, node: Node, x: Value, slope: Value | None) -> Rewritten:
    alpha = 1.0 if slope is None else scalar(slope)
    if not _has_kernels(node) or x.known_shape is None or x.shape != node.output.known_shape:
        return None
    return NoMatch("the slope is not one number") if alpha is None else b.op(op, x, alpha=alpha)
