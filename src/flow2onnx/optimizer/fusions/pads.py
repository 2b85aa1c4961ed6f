"""A Pad folds into the convolution or pool that reads it, and a crop into a transposed convolution."""

import math

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import FAR, slice_axes
from flow2onnx.builder.window_rules import window_attribute
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import behind_transposes, constant_parameters, ranks_known, scalar, sole

fold_padding = Rules()


def has_explicit_pads(node: Node) -> bool:
    return node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and "output_shape" not in node.attrs


@fold_padding.rule("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def pad_before_window(b: Builder, node: Node) -> Rewritten:
    """Conv(Pad(x, p))  ->  Conv(x, pads=p), and the same for ConvTranspose and pools"""
    if not ranks_known(node) or not has_explicit_pads(node) or len(node.outputs) > 1:
        return None
    padded, perm = behind_transposes(node[0])
    pad = padded.made_by("Pad")
    if pad is None or pad.optional(3):
        return None
    if not pad[1].is_const or pad.attrs.get("mode", "constant") != "constant":
        return NoMatch(f"{node.op} can pad only by fixed amounts, and with one value")
    amounts = pad[1].ints()
    before, after = ([amounts[side + axis] for axis in perm] for side in (0, len(perm)))
    if any(before[:2] + after[:2]) or min(amounts) < 0:
        return None
    added, own = before[2:] + after[2:], window_attribute(node, "pads")
    fill = scalar(pad[2]) if pad.optional(2) else 0.0
    attrs = node.attrs_with(auto_pad=None)
    if node.op == "ConvTranspose":  # whose pads crop the output
        pads = [crop - n * step for crop, n, step in zip(own, added, window_attribute(node, "strides") * 2)]
    else:
        pads = [a + b for a, b in zip(own, added)]
    if node.op.endswith("Pool"):
        # No window may lie in the padding alone.
        is_covered = all(amount < size for amount, size in zip(pads, node.attrs["kernel_shape"] * 2))
        if not is_covered or node.attrs.get("ceil_mode") or set(window_attribute(node, "dilations")) != {1}:
            return None
    if node.op == "MaxPool":
        is_same = fill is not None and fill <= _lower_bound(pad[0])
    elif node.op == "AveragePool":
        is_same = fill == 0 and (not any(own) or node.attrs.get("count_include_pad") == 1)
        attrs["count_include_pad"] = 1
    else:
        is_same = fill == 0 and min(pads) >= 0
    if not is_same:
        return NoMatch(f"the padding of {node.op} itself would give other values")
    attrs["pads"] = pads
    return b.op(node.op, b.transpose(pad[0], perm), *node.inputs[1:], **attrs)


def _lower_bound(value: Value) -> float:
    while node := value.made_by("Transpose", "MaxPool"):
        value = node[0]
    if value.made_by("Relu", "Sigmoid", "Abs", "HardSigmoid"):
        return 0
    clip = value.made_by("Clip")
    limits = [scalar(limit) for limit in clip.inputs[1:] if limit] if clip and clip.optional(1) else [None]
    return -math.inf if None in limits else min(limit for limit in limits if limit is not None)


@fold_padding.rule("Slice")
def crop_after_transposed_convolution(b: Builder, node: Node) -> Value | None:
    """Slice(ConvTranspose(x))  ->  ConvTranspose(x, pads=what the Slice cuts off)"""
    layer = sole(node[0], "ConvTranspose")
    if layer is None or not ranks_known(layer) or not has_explicit_pads(layer):
        return None
    steps = node.optional(4)
    if not constant_parameters(node) or (steps and set(steps.ints()) != {1}):
        return None
    pads, count = list(window_attribute(layer, "pads")), node[0].rank - 2
    for axis, start, end in zip(slice_axes(node) or (), node[1].ints(), node[2].ints()):
        size = node[0].shape[axis]
        if start == 0 and end >= FAR:
            continue
        # At an unknown size the crop might take everything, which ConvTranspose cannot.
        if axis < 2 or not isinstance(size, int):
            return None
        first, last, _ = slice(start, end).indices(size)
        pads[axis - 2] += first
        pads[axis - 2 + count] += size - last
    return b.op("ConvTranspose", *layer.inputs, **layer.attrs_with(pads=pads, auto_pad=None))
