"""Graphs that an older onnxruntime gets wrong or rejects on ordinary inputs, and the forms that avoid that.

Each workaround costs a newer release little or nothing, so every converted file gets it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value, dims
from flow2onnx.ir.dtypes import STRING, is_float
from flow2onnx.rewrite import Rules
from flow2onnx.targets.onnxruntime.known_releases import NEWEST

avoid_older_faults = Rules()


def _pads_a_pool_with_zeros(node: Node) -> bool:
    """Tell whether this Pad fills with +0.0, and a pool reads its result."""
    fill = node.optional(2)
    if node.attrs.get("mode", "constant") != "constant" or not is_float(node[0].dtype):
        return False
    is_all_zero_bits = fill is None or (fill.is_const and not any(fill.array().tobytes()))
    return is_all_zero_bits and _reaches_pool(node.output)


def _reaches_pool(value: Value) -> bool:
    """Tell whether a pool reads `value`, directly or through ops that onnxruntime looks through."""
    return any(
        consumer.op in ("AveragePool", "MaxPool")
        or (consumer.op in ("Cast", "Identity", "Transpose") and _reaches_pool(consumer.output))
        for consumer in value.consumers
    )


@avoid_older_faults.rule("Pad")
def _unfused_padding(b: Builder, node: Node) -> Value | None:
    """Pad with -0.0 in front of a pool, which is the same number as 0.0.

    Up to 1.23, onnxruntime fuses a Pad of zeros into the `pads` of the pool after it. That changes the
    result, because a pool ignores its own padding, whereas it should count those zeros. The fusion applies
    only if all bits of the fill value are 0, and -0.0 has its sign bit set.
    """
    if not _pads_a_pool_with_zeros(node):
        return None
    fill = b.const(np.array(-0.0, node[0].dtype))
    return b.op("Pad", node[0], node[1], fill, *node.inputs[3:], **node.attrs)


def _is_cubic_on_channels(node: Node) -> bool:
    """Tell whether this Resize is cubic, by constant scales, on an image that may have several channels."""
    scales, shape = node.optional(2), node[0].known_shape
    if node.attrs.get("mode") != "cubic" or shape is None or len(shape) != 4 or shape[1] == 1:
        return False
    return scales is not None and scales.is_const and scales.array()[:2].tolist() == [1, 1]


@avoid_older_faults.rule("Resize")
def _cubic_by_planes(b: Builder, node: Node) -> Value | None:
    """Resize each channel of an image as an image of its own, if the Resize is cubic.

    Resize(x [n, c, h, w])  ->  Reshape(Resize(Reshape(x, [n * c, 1, h, w])))

    Up to 1.20, onnxruntime moves the transposes around a Resize through it, and then has no cubic kernel for
    channels-last. It does not move them through a Reshape.
    """
    if not _is_cubic_on_channels(node) or "axes" in node.attrs:
        return None
    x, channels = node[0], node[0].shape[1]
    planes = b.op("Resize", b.reshape(x, [-1, 1, 0, 0], zero_copies=True), *node.inputs[1:], **node.attrs)
    leading = [-1, channels] if isinstance(channels, int) else b.dims(x, [0, 1])
    return b.assume(b.reshape(planes, [*leading, 0, 0], zero_copies=True), node.output.shape)


def _may_reverse_nothing(node: Node) -> bool:
    """Tell whether a length of this ReverseSequence may be 0."""
    lengths = node[1]
    if lengths.is_const:
        return not lengths.array().all()
    total = lengths.made_by("Add")
    flags = total[1].made_by("Cast") if total else None
    is_zero = flags[0].made_by("Equal") if flags else None
    if total and is_zero and is_zero[0] is total[0]:
        return False  # this is what `_reverse_at_least_one` builds
    return any(size is None or dims.bounds(size)[0] < 1 for size in elements(lengths) or [None])


@avoid_older_faults.rule("ReverseSequence")
def _reverse_at_least_one(b: Builder, node: Node) -> Value | None:
    """Turn each length of 0 into 1, which reverses nothing either.

    Up to 1.23, onnxruntime does not copy a sequence whose length is 0, and leaves its result uninitialized.
    """
    if not _may_reverse_nothing(node) or 0 in (node[0].known_shape or ()):
        return None
    lengths, steps = node[1], b.dim(node[0], node.attrs.get("time_axis", 0))
    is_zero = b.op("Equal", lengths, b.op("Min", steps, 1) - 1)  # without any step, a length has to stay 0
    return b.op(node.op, node[0], lengths + b.cast(is_zero, lengths.dtype), **node.attrs)


def _stacks_strings(node: Node) -> bool:
    """Tell whether this Loop has a scan output of strings."""
    return any(value.dtype == STRING for value in node.outputs[len(node.inputs) - 2 :])


def _caps_masked_scores(node: Node) -> bool:
    """Tell whether this Attention has a soft cap and a mask. Up to 1.23, the mask is capped too."""
    return bool(node.attrs.get("softcap") and (node.optional(3) or node.attrs.get("is_causal")))


class Fault(NamedTuple):
    """A kind of node that the releases before `fixed_in` get wrong."""

    is_present: Callable[[Node], bool]
    fixed_in: str  # the oldest of the known releases that does not have the fault
    form: str  # follows the op's name in a message, as in "Resize in cubic mode"


# The faults by op. `needed_release.py` looks for the nodes that still have one after lowering, since they
# raise the oldest release that runs the file. An imported file gets the rules above only if `--target` names
# an older release, and no rule here avoids the faults of Attention and Loop.
FAULTS = {
    "Attention": Fault(_caps_masked_scores, NEWEST, "with a soft cap and a mask"),
    "DequantizeLinear": Fault(lambda node: bool(node.attrs.get("block_size")), "1.20", "in blocks"),
    "Loop": Fault(_stacks_strings, NEWEST, "that stacks strings"),
    "Pad": Fault(_pads_a_pool_with_zeros, NEWEST, "with zeros in front of a pool"),
    "Resize": Fault(_is_cubic_on_channels, "1.23", "in cubic mode"),
    "ReverseSequence": Fault(_may_reverse_nothing, NEWEST, "with a length of 0"),
}
