"""Rewrites convolutions, pools and normalizations into the forms that every runtime has."""

import itertools

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import FAR
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import NoMatch, Rewritten
from flow2onnx.targets.decompositions.gaps import Decompositions
from flow2onnx.targets.traits import Kind, Trait, attribute

decompositions = Decompositions()


@decompositions.of(
    "ConvTranspose",
    blamed=[
        attribute("auto_pad", "SAME_UPPER"),
        attribute("auto_pad", "SAME_LOWER"),
        Trait(Kind.OUTPUT_SHAPE),
    ],
)
def explicit_pads(b: Builder, node: Node) -> Rewritten:
    """State the pads of a ConvTranspose that has `auto_pad` or `output_shape`, if they are constants.

    The pads of this op crop its result. Along each axis they add up to the size that the result would have
    without them, minus the size that is wanted.
    """
    attrs, count = dict(node.attrs), node[0].rank - 2
    auto_pad, wanted = attrs.pop("auto_pad", None), attrs.pop("output_shape", None)
    strides, dilations = (attrs.get(name, [1] * count) for name in ("strides", "dilations"))
    totals = []
    for i, extra in enumerate(attrs.get("output_padding", [0] * count)):
        size = node[0].shape[2 + i]
        span = (node[1].shape[2 + i] - 1) * dilations[i] + 1
        uncropped = (size - 1) * strides[i] + span + extra
        total = uncropped - (wanted[i - count] if wanted else size * strides[i])
        if not isinstance(total, int) or total < 0:
            return NoMatch("its padding is negative, or depends on the input's size")
        totals.append(total)
    less = [total // 2 for total in totals]
    more = [total - total // 2 for total in totals]
    attrs["pads"] = less + more if auto_pad == "SAME_UPPER" else more + less
    return b.op(node.op, *node.inputs, **attrs)


@decompositions.of("MaxPool", blamed=[Trait(Kind.DILATIONS)])
def dilated_maximum(b: Builder, node: Node) -> Rewritten:
    """Replace a dilated MaxPool with the Max of one strided Slice for each element of its window.

    In one dimension, with a window of 2 and a dilation of 3:

    MaxPool(x)  ->  Max(x[:-3], x[3:])
    """
    x, attrs, count = node[0], node.attrs, node[0].rank - 2
    if len(node.outputs) > 1 or attrs.get("ceil_mode") or attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        return NoMatch("it gives indices, or its padding depends on the input's size")
    if x.dtype.kind != "f":
        return None
    pads, axes = attrs.get("pads", (0,) * (2 * count)), range(2, x.rank)
    x = b.pad(x, [0, 0, *pads[:count]], [0, 0, *pads[count:]], float("-inf"))
    # How far the window's last element lies from its first, along each axis.
    reaches = [(size - 1) * step for size, step in zip(attrs["kernel_shape"], attrs["dilations"])]
    offsets = (range(0, reach + 1, step) for reach, step in zip(reaches, attrs["dilations"]))
    views = []
    for starts in itertools.product(*offsets):
        ends = [start - reach if start < reach else FAR for start, reach in zip(starts, reaches)]
        views.append(b.slice(x, starts, ends, axes, attrs.get("strides")))
    return b.op("Max", *views)


@decompositions.of("BatchNormalization")
def batch_normalization(b: Builder, node: Node) -> Value | None:
    """Replace a BatchNormalization with (x - mean) * scale / Sqrt(variance + epsilon) + bias."""
    if len(node.outputs) > 1:
        return None
    x = node[0]
    scale, bias, mean, variance = (b.unsqueeze(v, range(1, x.rank - 1)) for v in node.operands[1:])
    return (x - mean) * (scale / b.op("Sqrt", variance + node.attrs.get("epsilon", 1e-5))) + bias


@decompositions.of("LayerNormalization", "InstanceNormalization")
def normalization(b: Builder, node: Node) -> Value | None:
    """Replace a LayerNormalization or an InstanceNormalization with its formula.

    Normalization(x)  ->  (x - Mean(x)) / Sqrt(variance + epsilon) * scale + bias
    """
    if len(node.outputs) > 1:
        return None
    x, *parameters = node.operands
    if node.op == "InstanceNormalization":
        parameters = [b.unsqueeze(value, range(1, x.rank - 1)) for value in parameters]
    axes = range(node.attrs.get("axis", 2), x.rank)
    centred = x - b.reduce("Mean", x, axes, keepdims=True)
    variance = b.reduce("Mean", centred * centred, axes, keepdims=True)
    scaled = centred / b.op("Sqrt", variance + node.attrs.get("epsilon", 1e-5)) * parameters[0]
    return scaled + parameters[1] if len(parameters) > 1 else scaled
