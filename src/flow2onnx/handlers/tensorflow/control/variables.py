"""Questions about a variable, which during translation is its current value."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.translate.registry import tf_op


@tf_op("VariableShape")
def variable_shape(b: Builder, variable: Value) -> Value:
    return b.shape(variable)


@tf_op("VarIsInitializedOp")
def is_initialized(b: Builder, variable: Value) -> Value:
    return b.const(True)
