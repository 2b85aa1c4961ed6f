"""Exponentials, logarithms, and the circular and hyperbolic functions."""

import math

from flow2onnx.builder import Builder
from flow2onnx.builder.formulas import log1p, widened
from flow2onnx.builder.schemas import PRIVATE_DOMAIN
from flow2onnx.handlers.tensorflow.math.arithmetic import unless_zero
from flow2onnx.handlers.tensorflow.math.common import equal, has_sign_bit, register_as_one_op
from flow2onnx.ir import Value
from flow2onnx.translate.registry import tf_op

_SAME_IN_ONNX = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Sigmoid Sin Sinh Sqrt Tan Tanh"
register_as_one_op({name: name for name in _SAME_IN_ONNX.split()})
tf_op("Log1p")(log1p)


@tf_op("Erfc")
def erfc(b: Builder, x: Value) -> Value:
    return b.op("Erfc", x, domain=PRIVATE_DOMAIN)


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
    angle = b.op("Atan", b.where(equal(b, rise, run), b.op("Sign", rise), rise / run))
    angle = b.where(has_sign_bit(b, x), math.pi - angle, angle)
    return b.cast(b.where(has_sign_bit(b, y), -angle, angle), dtype)
