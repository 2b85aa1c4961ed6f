"""The circular and hyperbolic functions that onnxruntime has in float32 only."""

import math
from collections.abc import Callable

from flow2onnx.builder.builder import Builder
from flow2onnx.builder.formulas import log1p
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, FLOAT64
from flow2onnx.rewrite import Rules

float64_functions = Rules()


def _atan(b: Builder, x: Value) -> Value:
    """One step of Newton's method from the float32 result."""
    x = b.op("Clip", x, -1e30, 1e30)
    rough = b.cast(b.op("Atan", b.cast(x, FLOAT32)), FLOAT64)
    sine, cosine = b.op("Sin", rough), b.op("Cos", rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _asinh(b: Builder, x: Value) -> Value:
    size = b.op("Abs", x)
    near = log1p(b, size + x * x / (1 + b.op("Sqrt", 1 + x * x)))
    return b.op("Sign", x) * b.where(size > 1e9, b.op("Log", size) + math.log(2), near)


def _acosh(b: Builder, x: Value) -> Value:
    near = log1p(b, x - 1 + b.op("Sqrt", x - 1) * b.op("Sqrt", x + 1))
    return b.where(x > 1e9, b.op("Log", x) + math.log(2), near)


_IN_FLOAT64: dict[str, Callable[[Builder, Value], Value]] = {
    "Acos": lambda b, x: _atan(b, b.op("Sqrt", (1 - x) / (1 + x))) * 2,
    "Acosh": _acosh,
    "Asin": lambda b, x: _atan(b, x / b.op("Sqrt", (1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda b, x: (log1p(b, x) - log1p(b, -x)) * 0.5,
    "Cosh": lambda b, x: (b.op("Exp", x) + b.op("Exp", -x)) * 0.5,
    "Sinh": lambda b, x: b.op("Tanh", x) * b.op("Cosh", x),
    "Tan": lambda b, x: b.op("Sin", x) / b.op("Cos", x),
}


@float64_functions.rule(*_IN_FLOAT64)
def _by_formula(b: Builder, node: Node) -> Value | None:
    """Tan(x)  ->  Sin(x) / Cos(x), and so on"""
    return _IN_FLOAT64[node.op](b, node[0]) if node[0].dtype == FLOAT64 else None
