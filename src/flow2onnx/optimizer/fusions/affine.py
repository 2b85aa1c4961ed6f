"""Scales, biases and batch norms fold into the convolution or product beside them."""

from dataclasses import dataclass

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.window_rules import window_attribute
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, FLOAT64, is_float
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import Perm, inverse, is_stored, ranks_known, sole, varying_axes

fold_affine = Rules()

# In float16 a folded weight would round a second time, or overflow.
_PRECISE = (FLOAT32, FLOAT64)
_NORMS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")


@dataclass
class _Step:
    """`x * scale + shift`, each a vector along `axis` of x, or one number."""

    x: Value
    axis: int | None
    scale: Value | None = None
    shift: Value | None = None


def _as_step(b: Builder, node: Node | None) -> _Step | None:
    if node is None or node.domain or not is_float(node.output.dtype):
        return None
    if node.op == "BatchNormalization":
        if len(node.outputs) > 1 or node.attrs.get("training_mode") or not ranks_known(node):
            return None
        x, gamma, beta, mean, variance = node.operands
        if not all(value.is_const and value.dtype == x.dtype for value in node.operands[1:]):
            return None
        scale = gamma / b.op("Sqrt", variance + node.attrs.get("epsilon", 1e-5))
        return _Step(x, 1, scale, beta - mean * scale)
    if node.op not in ("Add", "Sub", "Mul", "Div") or is_stored(node[0]) == is_stored(node[1]):
        return None
    is_reversed = is_stored(node[0])
    x, operand = node.operands[::-1] if is_reversed else node.operands
    if not ranks_known(node) or x.shape != node.output.shape or not (operand.is_const or node.op == "Add"):
        return None
    axes = varying_axes(operand, x.rank)
    if axes is None or len(axes) > 1 or (node.op == "Div" and is_reversed):
        return None
    axis, vector = axes[0] if axes else None, b.reshape(operand, [-1])
    if node.op == "Add":
        return _Step(x, axis, shift=vector)
    if node.op == "Sub":
        return (
            _Step(x, axis, b.const([-1], x.dtype), vector) if is_reversed else _Step(x, axis, shift=-vector)
        )
    scale = vector if node.op == "Mul" else 1 / vector
    return _Step(x, axis, scale) if np.isfinite(scale.array()).all() else None


def _through_transpose(value: Value) -> tuple[Value, Perm]:
    transpose = sole(value, "Transpose")
    if transpose is None or not ranks_known(transpose):
        return value, tuple(range(value.rank))
    return transpose[0], transpose.attrs["perm"]


def _channel_axis(node: Node) -> int | None:
    """The axis of the output that the op has a weight and a bias for."""
    if not ranks_known(node) or len(node.outputs) > 1:
        return None
    if node.op == "MatMul":
        return node.output.rank - 1 if node[1].rank == 2 else None
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return (
            node.output.rank - 1 if node.attrs["axis"] == node.output.rank - 1 and node[1].rank == 1 else None
        )
    if node.op == "GroupNormalization" and node[1].shape != node[0].shape[1:2]:
        return None
    return 1 if node.attrs.get("beta", 1) == 1 else None


def _along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    return b.reshape(vector, [-1] + [1] * (rank - axis - 1))


def _per_group(b: Builder, weights: Value, vector: Value, groups: int) -> Value:
    """A vector over the channels that axis 1 of a grouped kernel counts, shaped to multiply that kernel."""
    rows, columns = (weights.static_shape or ())[:2]
    table = np.broadcast_to(vector.array(), groups * columns).reshape(groups, columns)
    table = np.repeat(table, rows // groups, 0) if groups > 1 else table
    return b.const(table.reshape(table.shape + (1,) * (weights.rank - 2)))


@fold_affine.rule("Add", "Sub", "Mul", "Div", "BatchNormalization")
def _after(b: Builder, node: Node) -> Value | None:
    """Conv(x, W, B) * s + t  =>  Conv(x, W * s, B * s + t)"""
    if (step := _as_step(b, node)) is None:
        return None
    value, perm = _through_transpose(step.x)
    if added := _bias_of_product(b, value, step, perm):
        return added
    layer = sole(value, "Conv", "ConvTranspose", "Gemm", "MatMul", *_NORMS)
    axis = layer and _channel_axis(layer)
    if layer is None or axis is None or (step.axis is not None and perm[step.axis] != axis):
        return None
    weights, bias, channels = layer[1], layer.optional(2), value.shape[axis]
    if not isinstance(channels, int) or (step.shift and layer.op in ("MatMul", "RMSNormalization")):
        return None
    if bias and not (
        bias.is_const and value.dtype in _PRECISE and (step.shift is None or step.shift.is_const)
    ):
        return None
    if step.scale:
        if not weights.is_const or value.dtype not in _PRECISE:
            return None
        if layer.op == "ConvTranspose":
            weights = weights * _per_group(b, weights, step.scale, layer.attrs.get("group", 1))
        else:
            is_first = layer.op == "Conv" or layer.attrs.get("transB")
            weights = weights * (_along(b, step.scale, 0, weights.rank) if is_first else step.scale)
        bias = bias and bias * step.scale
    if step.shift:
        bias = bias + step.shift if bias else step.shift
        if bias.shape == (1,) != (channels,):
            bias = b.const(np.repeat(bias.array(), channels)) if bias.is_const else b.expand(bias, [channels])
    return b.transpose(b.op(layer.op, layer[0], weights, bias, **layer.attrs), perm)


def _bias_of_product(b: Builder, value: Value, step: _Step, perm: Perm) -> Value | None:
    """MatMul has no bias of its own: (MatMul + B) * s + t  =>  MatMul * s + (B * s + t)"""
    inner = _as_step(b, sole(value, "Add"))
    product = inner and sole(inner.x, "MatMul")
    if not inner or not product or not inner.shift or not inner.shift.is_const or value.dtype not in _PRECISE:
        return None
    last = value.rank - 1
    if not product[1].is_const or product[1].rank != 2 or inner.axis not in (None, last):
        return None
    if (step.axis is not None and perm[step.axis] != last) or (step.shift and not step.shift.is_const):
        return None
    x, bias = (inner.x * step.scale, inner.shift * step.scale) if step.scale else (inner.x, inner.shift)
    return b.transpose(x + (bias + step.shift if step.shift else bias), perm)


@fold_affine.rule("Conv", "Gemm")
def _before(b: Builder, node: Node) -> Value | None:
    """Conv(x * s + t, W, B)  =>  Conv(x, W * s, B + W t). Padding is not shifted, so it bars a shift."""
    weights, bias = node[1], node.optional(2)
    if (
        not weights.is_const
        or weights.dtype not in _PRECISE
        or not ranks_known(node)
        or node.attrs.get("transA")
    ):
        return None
    value, perm = _through_transpose(node[0])
    step = _as_step(b, value.node) if len(value.consumers) == 1 else None
    if step is None or (step.axis is not None and inverse(perm)[step.axis] != 1):
        return None
    is_conv = node.op == "Conv"
    inner = 1 if is_conv else node.attrs.get("transB", 0)

    def times(vector: Value) -> Value:
        if is_conv:
            return weights * _per_group(b, weights, vector, node.attrs.get("group", 1))
        return weights * _along(b, vector, inner, 2)

    if step.shift:
        is_padded = is_conv and (
            any(window_attribute(node, "pads")) or "SAME" in node.attrs.get("auto_pad", "")
        )
        is_plain = node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
        if is_padded or not is_plain or not step.shift.is_const or (bias and not bias.is_const):
            return None
        if not np.isfinite(step.shift.array()).all():
            return None
        total = b.reduce("Sum", times(step.shift), range(1, weights.rank) if is_conv else [inner])
        bias = bias + total if bias else total
    return b.op(
        node.op, b.transpose(step.x, perm), times(step.scale) if step.scale else weights, bias, **node.attrs
    )


@fold_affine.rule("MatMul")
def _matmul_as_gemm(b: Builder, node: Node) -> Value | None:
    """Gemm takes a bias, and transposes by a flag."""
    is_2d = ranks_known(node) and node[0].rank == node[1].rank == 2
    return b.op("Gemm", node[0], node[1]) if is_2d and is_float(node[0].dtype) else None
