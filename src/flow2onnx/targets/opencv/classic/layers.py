"""Rules that bring convolutions, pools, Resize, Pad, matrix products, GRU and LSTM into forms that run."""

from typing import Any

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import FAR
from flow2onnx.builder.window_rules import window_attribute, window_extents
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known
from flow2onnx.targets.opencv.classic.reshapes import reshaped, with_rank

layer_forms = Rules()

POOLS = ("AveragePool", "MaxPool")


@layer_forms.rule("Conv", "ConvTranspose")
def _stated_kernel_shape(b: Builder, node: Node) -> Value | None:
    """Add the attribute `kernel_shape`, which the importer does not infer from the weights."""
    if "kernel_shape" in node.attrs or node[1].static_shape is None:
        return None
    return b.op(node.op, *node.inputs, **node.attrs_with(kernel_shape=node[1].static_shape[2:]))


def same_pads(node: Node) -> list[int] | None:
    """Return the pads that SAME_UPPER or SAME_LOWER stands for, or None if they depend on a dynamic size."""
    totals = []
    for size, extent, stride in zip(
        node[0].shape[2:], window_extents(node), window_attribute(node, "strides")
    ):
        overhang = extent - 1 - ((size - 1) % stride if stride > 1 else 0)
        if not isinstance(overhang, int):
            return None
        totals.append(max(overhang, 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if node.attrs["auto_pad"] == "SAME_UPPER" else more + less


@layer_forms.rule("Conv", *POOLS)
def _stated_pads(b: Builder, node: Node) -> Value | None:
    """Replace `auto_pad` with explicit `pads`, unless they depend on a dynamic size.

    The engine keeps the pads that it computed for the first input that it was given.
    """
    auto_pad = node.attrs.get("auto_pad")
    if auto_pad is None or not ranks_known(node) or len(node.outputs) > 1:
        return None
    pads = same_pads(node) if auto_pad.startswith("SAME") else window_attribute(node, "pads")
    return (
        None
        if pads is None
        else b.op(node.op, *node.inputs, **node.attrs_with(auto_pad=None, pads=tuple(pads)))
    )


@layer_forms.rule("Conv", "ConvTranspose", *POOLS)
def _line_as_an_image(b: Builder, node: Node) -> Value | None:
    """Run a 1-D convolution or pool on an image that is one pixel wide."""
    if not ranks_known(node) or node[0].rank != 3 or len(node.outputs) > 1 or "output_shape" in node.attrs:
        return None
    attrs = dict(node.attrs)
    for name, neutral in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("output_padding", 0)):
        if name in attrs:
            attrs[name] = (*attrs[name], neutral)
    if "pads" in attrs:
        attrs["pads"] = (attrs["pads"][0], 0, attrs["pads"][1], 0)
    widened = [reshaped(b, x, (*x.shape, 1)) for x in node.operands[:2]]
    return reshaped(b, b.op(node.op, *widened, *node.inputs[2:], **attrs), node.output.shape)


@layer_forms.rule("AveragePool")
def _counted_padding(b: Builder, node: Node) -> Value | None:
    """Replace `count_include_pad` with a Pad before the pool, since the engine never counts the padding.

    The fill is -0.0, which onnxruntime does not merge back into the pool (`onnxruntime/older_faults.py`).
    """
    if not node.attrs.get("count_include_pad") or "auto_pad" in node.attrs or not ranks_known(node):
        return None
    pads, count = window_attribute(node, "pads"), node[0].rank - 2
    padded = b.pad(
        node[0], [0, 0, *pads[:count]], [0, 0, *pads[count:]], b.const(np.array(-0.0, node[0].dtype))
    )
    return b.op(node.op, padded, **node.attrs_with(count_include_pad=None, pads=None))


@layer_forms.rule("ConvTranspose")
def _cropped_afterwards(b: Builder, node: Node) -> Value | None:
    """Replace the asymmetric `pads` of a ConvTranspose with a Slice that crops its output."""
    if not ranks_known(node):
        return None
    pads, count = window_attribute(node, "pads"), node[0].rank - 2
    if pads[:count] == pads[count:]:
        return None
    whole = b.op(node.op, *node.inputs, **node.attrs_with(pads=None))
    ends = [-pad if pad else FAR for pad in pads[count:]]
    return b.slice(whole, pads[:count], ends, range(2, 2 + count))


def whole_factors(resize: Node) -> list[int] | None:
    """Return by how much a Resize enlarges each axis, or None unless those are all whole numbers."""
    if resize.optional(3):
        factors = [_factor(old, new) for old, new in zip(resize[0].shape, resize.output.shape)]
    elif resize[2].is_const and "axes" not in resize.attrs:
        factors = resize[2].array().tolist()
    else:
        return None
    return [int(each) for each in factors] if all(each >= 1 and each % 1 == 0 for each in factors) else None


def _factor(old: Dim, new: Dim) -> float:
    """Return new / old, or 0 if that is not known."""
    if old == new:
        return 1
    return new / old if isinstance(new, int) and isinstance(old, int) and old else 0


def repeats_pixels(resize: Node) -> bool:
    """Tell whether a Resize by whole factors only repeats each pixel, as its usual "nearest" modes all do."""
    transformation = resize.attrs.get("coordinate_transformation_mode", "half_pixel")
    rounding = resize.attrs.get("nearest_mode", "round_prefer_floor")
    if resize.attrs.get("mode", "nearest") != "nearest":
        return False
    if transformation == "asymmetric":
        return bool(rounding == "floor")
    return transformation in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")


@layer_forms.rule("Resize")
def _resize_by_stated_factors(b: Builder, node: Node) -> Value | None:
    """Give a Resize by whole factors constant `scales` for all axes, and an explicit coordinate mode.

    One that only repeats pixels gets the modes "nearest", "asymmetric" and "floor", whichever it had.
    """
    factors = whole_factors(node) if ranks_known(node) else None
    if factors is None:
        return None
    attrs: dict[str, Any] = {"coordinate_transformation_mode": "half_pixel", **node.attrs}
    if repeats_pixels(node):
        attrs = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    attrs.pop("axes", None)
    return b.op("Resize", node[0], None, np.array(factors, FLOAT32), **attrs)


@layer_forms.rule("MatMul")
def _product_of_matrices(b: Builder, node: Node) -> Value | None:
    """Make a matrix of a vector, and give both operands the same rank unless the second is one matrix.

    The engine does not broadcast a constant stack of matrices on the right, so the operands then change
    sides:

    x @ w  ->  Transpose(Transpose(w) @ Transpose(x))
    """
    if not ranks_known(node):
        return None
    x, y = node.operands
    if y.rank == 1:
        y = reshaped(b, y, (*y.shape, 1))
    rank = max(x.rank, y.rank)
    x = with_rank(b, x, rank)
    if not (y.is_const and y.rank == 2):
        y = with_rank(b, y, rank)
        if y.is_const and y.shape[:-2] != node.output.shape[: rank - 2] and set(y.shape[:-2]) != {1}:
            product = b.move_axis(y, -1, -2) @ b.move_axis(x, -1, -2)
            return reshaped(b, b.move_axis(product, -1, -2), node.output.shape)
    return None if [x, y] == node.operands else reshaped(b, x @ y, node.output.shape)


@layer_forms.rule("Gemm")
def _gemm_with_plain_operands(b: Builder, node: Node) -> Value | None:
    """Replace a Gemm with MatMul, Mul and Add, unless it is a plain dense layer.

    A plain one has constant weights, no `transA`, and either no bias or a constant one for each column.
    """
    x, weights, bias = node[0], node[1], node.optional(2)
    is_plain_bias = bias is None or (bias.is_const and bias.shape == node.output.shape[1:])
    if not ranks_known(node) or (weights.is_const and is_plain_bias and not node.attrs.get("transA")):
        return None
    x = b.transpose(x, [1, 0]) if node.attrs.get("transA") else x
    weights = b.transpose(weights, [1, 0]) if node.attrs.get("transB") else weights
    product = _times(x @ weights, node.attrs.get("alpha", 1))
    return product + _times(bias, node.attrs.get("beta", 1)) if bias else product


def _times(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


@layer_forms.rule("Pad")
def _pads_for_every_axis(b: Builder, node: Node) -> Value | None:
    """Give a Pad an amount for each axis in place of its input `axes`, which the importer ignores."""
    axes = node.optional(3)
    if axes is None or not axes.is_const or not node[1].is_const or not ranks_known(node):
        return None
    pads = np.zeros((2, node[0].rank), INT64)
    pads[:, axes.ints()] = node[1].array().reshape(2, -1)
    return b.op("Pad", node[0], pads.ravel(), node.optional(2), **node.attrs)


@layer_forms.rule("GRU")
def _last_state_from_the_steps(b: Builder, node: Node) -> list[Value] | None:
    """Take a forward GRU's output Y_h from the last time step of Y, since the engine gives only Y."""
    is_plain = node.attrs.get("direction", "forward") == "forward" and not node.attrs.get("layout")
    if len(node.outputs) < 2 or not is_plain or node.optional(4) or node[0].static_shape is None:
        return None
    steps = b.ops("GRU", 1, *node.inputs, **node.attrs)[0]
    return [steps, b.gather(steps, -1, 0)]


@layer_forms.rule("GRU", "LSTM")
def _stated_bias(b: Builder, node: Node) -> list[Value] | None:
    """Give a layer without a bias one of zeros, since the importer needs that input."""
    if node.optional(3) or node[1].static_shape is None:
        return None
    directions, gates, _ = node[1].static_shape
    bias = np.zeros((directions, 2 * gates), node[1].dtype)
    return b.ops(node.op, len(node.outputs), *node.inputs[:3], bias, *node.inputs[4:], **node.attrs)


@layer_forms.rule("Conv")
def _depthwise_without_pads(b: Builder, node: Node) -> Value | None:
    """Move the `pads` of a 3 x 3 depthwise convolution into a Pad, where the engine gets the border wrong.

    That is so if the convolution is dilated, or if its input may be less than 3 pixels high or wide.
    """
    x = node[0]
    if not ranks_known(node) or x.rank != 4 or node[1].shape[1] != 1 or not any(node.attrs.get("pads", ())):
        return None
    is_large = all(isinstance(size, int) and size >= 3 for size in x.shape[2:])
    if node[1].shape[2:] != (3, 3) or (is_large and max(window_attribute(node, "dilations")) == 1):
        return None
    pads = node.attrs["pads"]
    return b.op(
        "Conv", b.pad(x, [0, 0, *pads[:2]], [0, 0, *pads[2:]]), *node.inputs[1:], **node.attrs_with(pads=None)
    )
