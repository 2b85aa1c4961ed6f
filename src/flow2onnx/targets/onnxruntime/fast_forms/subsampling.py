"""Rules that let a 1x1 convolution skip the pixels which the ops before it would drop.

NASNet subsamples an image in two parallel branches, one of which first shifts it by a pixel. Each branch is a
pool of size 1 and stride 2 before a 1x1 convolution. The shift is a Pad and a Slice, for which onnxruntime
reorders the whole image.
"""

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import FAR, slice_axes
from flow2onnx.builder.window_rules import window_attribute
from flow2onnx.ir import Node, Value
from flow2onnx.optimizer.fusions.pads import has_explicit_pads, pad_before_window
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, sole
from flow2onnx.targets.onnxruntime.fast_forms.blocks import is_float_conv, is_image

fold_subsampling = Rules()


@fold_subsampling.rule("Conv")
def pool_of_one_pixel(b: Builder, node: Node) -> Value | None:
    """Replace a pool that only picks pixels with the strides of the convolution after it.

    Conv(AveragePool(x, size 1, strides))  ->  Conv(x, strides), and the same for MaxPool
    """
    pool = sole(node[0], "AveragePool", "MaxPool")
    if pool is None or not _is_pointwise(node) or window_attribute(node, "strides") != (1, 1):
        return None
    if not is_image(pool[0]) or pool.attrs["kernel_shape"] != (1, 1) or not _is_unpadded(pool):
        return None
    if pool.attrs.get("ceil_mode") or len(pool.outputs) > 1:
        return None
    strides = window_attribute(pool, "strides")
    return b.op("Conv", pool[0], *node.inputs[1:], **node.attrs_with(strides=strides))


@fold_subsampling.rule("Conv")
def shift_before_strides(b: Builder, node: Node) -> Value | None:
    """Move a crop of the first row and column behind a convolution of stride 2, where the image is smaller.

    Conv(x[1:, 1:], strides=2)  ->  Conv(x, strides=2, a pad before each axis)[1:, 1:]
    """
    crop = sole(node[0], "Slice")
    if crop is None or not _is_pointwise(node) or window_attribute(node, "strides") != (2, 2):
        return None
    if not is_image(crop[0]) or not constant_parameters(crop) or slice_axes(crop) != [2, 3]:
        return None
    steps = crop.optional(4)
    if crop[1].ints() != [1, 1] or min(crop[2].ints()) < FAR or (steps and steps.ints() != [1, 1]):
        return None
    wider = b.op("Conv", crop[0], *node.inputs[1:], **node.attrs_with(pads=(1, 1, 0, 0), auto_pad=None))
    return b.op("Slice", wider, *crop.inputs[1:])


@fold_subsampling.rule("Conv")
def pad_before_shift(b: Builder, node: Node) -> Value | None:
    """Fold a Pad into the convolution's `pads`. The two meet once `shift_before_strides` moves the Slice."""
    folded = pad_before_window(b, node) if is_float_conv(node) and sole(node[0], "Pad") else None
    return folded if isinstance(folded, Value) else None


def _is_pointwise(conv: Node) -> bool:
    """Tell whether a convolution has a kernel of one pixel, and no padding."""
    return is_float_conv(conv) and conv[1].shape[2:] == (1, 1) and _is_unpadded(conv)


def _is_unpadded(window: Node) -> bool:
    return has_explicit_pads(window) and not any(window_attribute(window, "pads"))
