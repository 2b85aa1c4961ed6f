"""Keeps images in the blocked layout (see `blocks.py`) across the Add, Mul and Pad between convolutions."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import is_anonymous
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.ir.names import is_labelled
from flow2onnx.optimizer.fusions.upsampling import upsample
from flow2onnx.optimizer.matching import operands_in_both_orders
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, scalar, sole
from flow2onnx.targets.onnxruntime.fast_forms.blocks import (
    BLOCK,
    channels_of,
    comes_blocked,
    is_blocked_conv,
    is_image,
)

keep_images_blocked = Rules()


@keep_images_blocked.rule("Mul")
def repeated_gate(b: Builder, node: Node) -> Value | None:
    """Repeat the gate of a squeeze-and-excite block for each pixel, since a blocked Mul does not broadcast.

    Conv(image * gate)  ->  Conv(image * Resize(gate))

    The blocked Resize needs constant scales, so the image must have a fixed size.
    """
    if not all(map(is_blocked_conv, node.output.consumers)):
        return None
    for image, gate in operands_in_both_orders(node):
        if not comes_blocked(image) or not comes_blocked(gate) or gate.shape != (*image.shape[:2], 1, 1):
            continue
        size = image.shape[2:]
        if size != (1, 1) and all(isinstance(length, int) and length > 0 for length in size):
            return image * upsample(b, gate, np.array([1, 1, *size], FLOAT32))
    return None


@keep_images_blocked.rule("MaxPool")
def zeros_before_pool(b: Builder, node: Node) -> Value | None:
    """Replace the zero Pad before a MaxPool with a depthwise convolution, since Pad has no blocked kernel.

    MaxPool(Pad(image))  ->  MaxPool(Conv(image, a weight of 1 for each channel, pads))

    The pool's own `pads` would not do: it ignores them, but a padded zero wins over negative elements.
    """
    pad = sole(node[0], "Pad")
    if pad is None or len(node.outputs) > 1 or not comes_blocked(pad[0]) or not constant_parameters(pad):
        return None
    if pad.optional(3) or pad.attrs.get("mode", "constant") != "constant":
        return None
    amounts, channels = pad[1].ints(), channels_of(pad[0])
    if channels % BLOCK or any(amounts[:2] + amounts[4:6]) or min(amounts) < 0:
        return None
    if pad.optional(2) and scalar(pad[2]) != 0:
        return None
    ones = np.ones((channels, 1, 1, 1), FLOAT32)
    padded = b.op("Conv", pad[0], ones, group=channels, pads=amounts[2:4] + amounts[6:])
    return b.op("MaxPool", padded, **node.attrs)


def declare_equal_shapes(b: Builder) -> None:
    """Have the file state the shapes of two images that are added or multiplied, if they are equal.

    onnxruntime keeps such an op blocked only if it knows that nothing is broadcast. By itself it loses track
    of a dynamic dim at a dilated convolution or a Resize.
    """
    for node in b.model.graph.nodes:
        if node.op in ("Add", "Mul") and node.is_known and all(map(_has_named_dims, node.operands)):
            if node[0].shape == node[1].shape and node[0].static_shape is None:
                b.model.declared_values.update(node.operands)


def _has_named_dims(value: Value) -> bool:
    """Tell whether `value` is an image whose dynamic dims get names in the file that imply equal sizes."""
    return is_image(value) and not any(is_anonymous(dim) or is_labelled(dim) for dim in value.shape)
