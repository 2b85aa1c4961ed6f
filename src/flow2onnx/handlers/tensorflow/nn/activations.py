"""Activations that ONNX has an op for."""

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.math.common import register_as_one_op
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import is_float
from flow2onnx.translate.registry import tf_op

register_as_one_op({op: op for op in ("Elu", "Selu", "Softplus", "Softsign", "Softmax", "LogSoftmax")})


@tf_op("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.op("Relu", x) if is_float(x.dtype) else b.op("Max", x, 0)


@tf_op("Relu6")
def relu6(b: Builder, x: Value) -> Value:
    return b.op("Clip", x, 0, 6) if is_float(x.dtype) else b.op("Min", relu(b, x), 6)


@tf_op("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float) -> Value:
    if b.supports("LeakyRelu", x.dtype):
        return b.op("LeakyRelu", x, alpha=alpha)
    return b.where(x > 0, x, x * alpha)
