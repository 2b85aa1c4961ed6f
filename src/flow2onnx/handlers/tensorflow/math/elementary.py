"""Exponentials, logarithms, and the circular and hyperbolic functions."""

import functools
import math
from collections.abc import Callable

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.schemas import PRIVATE_DOMAIN
from flow2onnx.handlers.tensorflow.math.arithmetic import unless_zero
from flow2onnx.handlers.tensorflow.math.common import cases, equal, has_sign_bit, register_as_one_op, widened
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, FLOAT64
from flow2onnx.translate.registry import tf_op

register_as_one_op({name: name for name in ("Cos", "Erf", "Exp", "Sigmoid", "Sin", "Sqrt", "Tanh")})


@tf_op("Erfc")
def erfc(b: Builder, x: Value) -> Value:
    return b.op("Erfc", x, domain=PRIVATE_DOMAIN)


@tf_op("Log")
def log(b: Builder, x: Value) -> Value:
    """onnxruntime's Sigmoid loses its tail, which only a logarithm brings to light: it is 0 from -18 on."""
    if sigmoid := x.made_by("Sigmoid"):
        return b.cast(-b.op("Log", b.op("Exp", -widened(b, sigmoid[0])) + 1), x.dtype)
    return b.op("Log", x)


@tf_op("Log1p")
def log1p(b: Builder, x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x."""
    wide = widened(b, x)
    total = wide + 1
    result = b.op("Log", total) * (wide / (total - 1))
    return b.cast(b.where(equal(b, total, 1) | equal(b, total, np.inf), wide, result), x.dtype)


@tf_op("Expm1")
def expm1(b: Builder, x: Value) -> Value:
    wide = widened(b, x)
    half = b.op("Tanh", wide * 0.5)
    return b.cast(b.where(b.op("Abs", wide) < 1, half * 2 / (1 - half), b.op("Exp", wide) - 1), x.dtype)


@tf_op("Xlogy")
def x_log_y(b: Builder, x: Value, y: Value) -> Value:
    return unless_zero(b, x, x * b.op("Log", y))


@tf_op("Xlog1py")
def x_log1p_y(b: Builder, x: Value, y: Value) -> Value:
    return unless_zero(b, x, x * log1p(b, y))


@tf_op("Atan2")
def atan2(b: Builder, y: Value, x: Value) -> Value:
    dtype, y, x = y.dtype, widened(b, y), widened(b, x)
    rise, run = b.op("Abs", y), b.op("Abs", x)
    # The sign stands in for 0 / 0 and for infinity / infinity.
    angle = function_of(b, "Atan", b.where(equal(b, rise, run), b.op("Sign", rise), rise / run))
    angle = b.where(has_sign_bit(b, x), math.pi - angle, angle)
    return b.cast(b.where(has_sign_bit(b, y), -angle, angle), dtype)


def function_of(b: Builder, op: str, x: Value) -> Value:
    """One of the functions that onnxruntime has in float32 only."""
    return _IN_FLOAT64[op](b, x) if x.dtype == FLOAT64 else b.op(op, x)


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
    return cases(b, (x > 1e9, b.op("Log", x) + math.log(2)), otherwise=near)


def _atanh(b: Builder, x: Value) -> Value:
    return (log1p(b, x) - log1p(b, -x)) * 0.5


_IN_FLOAT64: dict[str, Callable[[Builder, Value], Value]] = {
    "Acos": lambda b, x: _atan(b, b.op("Sqrt", (1 - x) / (1 + x))) * 2,
    "Acosh": _acosh,
    "Asin": lambda b, x: _atan(b, x / b.op("Sqrt", (1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": _atanh,
    "Cosh": lambda b, x: (b.op("Exp", x) + b.op("Exp", -x)) * 0.5,
    "Sinh": lambda b, x: b.op("Tanh", x) * function_of(b, "Cosh", x),
    "Tan": lambda b, x: b.op("Sin", x) / b.op("Cos", x),
}


def _handler(op: str, b: Builder, x: Value) -> Value:
    return function_of(b, op, x)


for _op in _IN_FLOAT64:
    tf_op(_op)(functools.partial(_handler, _op))
