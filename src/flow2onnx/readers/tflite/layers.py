"""Convolutions, pools, products, normalizations and activations."""

from typing import Any

import numpy as np

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.tflite.nodes import Operand
from flow2onnx.readers.tflite.operation import Operation, lowers
from flow2onnx.readers.tflite.scope import FLOAT32

_PADDINGS = {0: "SAME", 1: "VALID"}
_SMALLEST_NORM = 1e-6
_JUST_BELOW_ONE = 1 - 2**-24


def window(options: dict[str, Any], axes: str = "hw") -> dict[str, Any]:
    attrs: dict[str, Any] = {"strides": [1, *(options[f"stride_{axis}"] for axis in axes), 1]}
    if "dilation_h_factor" in options:
        attrs["dilations"] = [1, *(options[f"dilation_{axis}_factor"] for axis in axes), 1]
    if "filter_height" in options:
        attrs["ksize"] = [1, options["filter_height"], options["filter_width"], 1]
    if min(min(sizes) for sizes in attrs.values()) < 1:
        raise ValueError("a window's size or stride is not positive")
    return attrs | {"padding": _PADDINGS[options["padding"]]}


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(op: Operation) -> Operand:
    """A depthwise one is a group per channel, so that its filter needs no reshape across its scales."""
    x, shape = op[0], op.tensor(0).open_shape
    if len(shape) == 4:
        x = op.add("EnsureShape", x, shape=(None, None, None, shape[3]))
    kernel = op.add("Transpose", op.weights(1), [1, 2, 3, 0] if op.name == "CONV_2D" else [1, 2, 0, 3])
    return op.with_bias(op.add("Conv2D", x, kernel, **window(op.options)), 2)


@lowers("TRANSPOSE_CONV")
def transposed_convolution(op: Operation) -> Operand:
    kernel = op.add("Transpose", op.weights(1), [1, 2, 0, 3])
    y = op.add("Conv2DBackpropInput", op[0], kernel, op[2], **window(op.options))
    return op.with_bias(y, 3, factors=(2, 1))


@lowers("CONV_3D")
def convolution_3d(op: Operation) -> Operand:
    return op.with_bias(op.add("Conv3D", op[0], op.weights(1), **window(op.options, "dhw")), 2)


@lowers("CONV_3D_TRANSPOSE")
def transposed_convolution_3d(op: Operation) -> Operand:
    y = op.add("Conv3DBackpropInputV2", op[0], op.weights(1), op[2], **window(op.options, "dhw"))
    return op.with_bias(y, 3, factors=(2, 1))


@lowers("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(op: Operation) -> Operand:
    return op.add("MaxPool" if op.name == "MAX_POOL_2D" else "AvgPool", op[0], **window(op.options))


@lowers("L2_POOL_2D")
def l2_pool(op: Operation) -> Operand:
    return op.add("Sqrt", op.add("AvgPool", op.add("Square", op[0]), **window(op.options)))


@lowers("FULLY_CONNECTED")
def fully_connected(op: Operation) -> Operand:
    if op.options.get("weights_format") or op.options.get("quant_spec"):
        raise UnsupportedError("its weights are in a special format; export the model with the default one")
    if op.options.get("keep_num_dims"):
        return op.with_bias(op.add("BatchMatMulV2", op[0], op.weights(1), adj_y=True), 2)
    weights = op.weights(1)
    depth = op.add("Slice", op.add("Shape", weights), [1], [1])
    rows = op.add("Reshape", op[0], op.add("ConcatV2", [op.nodes.const(np.array([-1], np.int32)), depth], 0))
    return op.with_bias(op.add("MatMul", rows, weights, transpose_b=True), 2)


@lowers("BATCH_MATMUL")
def batch_matmul(op: Operation) -> Operand:
    adjoints = {name: bool(op.options.get(name)) for name in ("adj_x", "adj_y")}
    if op.output().dtype == np.int32:  # the bare sums of the stored integers
        factors = [op.add("Cast", op.scope.stored(index), DstT=np.dtype(np.int32)) for index in op.inputs]
        if any(grid and grid.zero_point.any() for grid in (op.tensor(0).grid, op.tensor(1).grid)):
            raise UnsupportedError("an int32 product of tensors with zero points is not supported")
        return op.add("BatchMatMulV2", *factors, **adjoints)
    return op.add("BatchMatMulV2", op[0], op.weights(1), **adjoints)


@lowers("SOFTMAX")
def softmax(op: Operation) -> Operand:
    beta = op.options["beta"]
    return op.add("Softmax", op[0] if beta == 1 else op.add("Mul", op[0], beta))


@lowers("L2_NORMALIZATION")
def l2_normalization(op: Operation) -> Operand:
    norm = op.add("Sqrt", op.add("Sum", op.add("Square", op[0]), [-1], keep_dims=True))
    return op.add("RealDiv", op[0], op.add("Maximum", norm, _SMALLEST_NORM))


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(op: Operation) -> Operand:
    attrs = {name: op.options[name] for name in ("bias", "alpha", "beta")}
    return op.add("LRN", op[0], depth_radius=op.options["radius"], **attrs)


@lowers("RELU_N1_TO_1", "RELU_0_TO_1")
def relu_up_to_one(op: Operation) -> Operand:
    return op.add("ClipByValue", op[0], -1 if op.name == "RELU_N1_TO_1" else 0, 1)


@lowers("GELU", "HARD_SWISH", "PRELU")
def own_activation(op: Operation) -> list[Operand]:
    name = "Tflite" + op.name.title().replace("_", "")
    return op.nodes.node(name, op.operands, op.options, [op[0].dtype])


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(op: Operation) -> list[Operand]:
    """Unlike in TensorFlow, an overlap that equals the limit suppresses a box, in the soft kind too."""
    boxes, scores, most, iou_limit, *rest = op.operands
    arguments = boxes, scores, most, op.add("Mul", iou_limit, _JUST_BELOW_ONE), *rest
    sigma = op.nodes.array_of(rest[-1]) if op.name.endswith("5") else np.zeros(())
    attrs = {"keeps_iou_limit": True} if sigma is None or sigma.any() else {}
    return op.add_all(f"NonMaxSuppression{op.name[-2:]}", *arguments, pad_to_max_output_size=True, **attrs)


@lowers("QUANTIZE")
def quantize(op: Operation) -> Operand:
    return op[0]


@lowers("DENSIFY")
def densify(op: Operation) -> None:
    """A sparse constant is dense once it is read, so it can stand in for the output."""
    op.scope.tensors[op.outputs[0]] = op.tensor(0)


@lowers("DEQUANTIZE")
def dequantize(op: Operation) -> Operand:
    """Writing a tensor casts float16 or bfloat16 to its type."""
    tensor = op.tensor(0)
    if op.scope.program.dequantize and tensor.is_constant and tensor.grid is None and not tensor.is_blockwise:
        return op.nodes.const(tensor.array.astype(FLOAT32), tensor.name)
    return op.weights(0)
