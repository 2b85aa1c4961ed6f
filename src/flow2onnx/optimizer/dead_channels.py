"""The rule that removes the channels of a separable convolution that training or pruning has switched off.

Weight decay takes whole filters of a depthwise convolution to 0. In MediaPipe's hand landmarks that holds for
more than half the channels of the last blocks. Such a *dead* channel is a constant, so nothing has to compute
it. The search costs little, since it reads only the depthwise weights, which are small.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.optimizer.fusions.pads import has_explicit_pads
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, sole

drop_dead_channels = Rules()

_BLOCK = 16  # kernels work on so many channels at once, and are slower on a count that is no multiple of it
# These give a finite result for each finite input. Sqrt or Exp could put a NaN or an infinity into a dead
# channel alone, and its filter of zeros would pass that on as NaN.
_ACTIVATIONS = (
    *("Abs", "Celu", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Neg", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "Tanh", "ThresholdedRelu"),
)


@drop_dead_channels.rule("Conv")
def dead_depthwise_filters(b: Builder, node: Node) -> Value | None:
    """Remove the channels whose depthwise filter is all 0, from that convolution and the two around it.

    Conv(f(Depthwise(g(Conv(x, A)), D, bias)), B)  ->  the same with fewer channels in A, D and B

    Here f and g are activations. A dead channel holds f(bias) at every pixel. So B times that is a constant,
    which is added to the bias of the last convolution.
    """
    depthwise, after = _behind_activations(node[0])
    if depthwise is None or not _is_depthwise(depthwise) or not _is_dense(node) or not _is_unpadded(node):
        return None
    first, before = _behind_activations(depthwise[0])
    # A convolution in front of a loop is computed once, and must not move into the loop's body.
    if first is None or first.graph is not node.graph or not _is_dense(first):
        return None
    filters = _array(depthwise[1])
    dead = np.flatnonzero(~filters.reshape(len(filters), -1).any(axis=1))
    live = len(filters) - len(dead)
    dead = dead[-live % _BLOCK :]  # some stay, so that the number of channels is a multiple of `_BLOCK`
    if not 0 < len(dead) < len(filters):
        return None
    kept = np.setdiff1d(np.arange(len(filters)), dead)

    biases = _array(depthwise[2])[dead] if depthwise.optional(2) else np.zeros(len(dead), FLOAT32)
    constants = _activated(b, b.const(biases), after)
    if not constants.is_const:
        return None
    weights = _array(node[1])[:, dead].astype(np.float64)
    bias = weights.reshape(*weights.shape[:2], -1).sum(axis=2) @ constants.array()
    bias += _array(node[2]) if node.optional(2) else 0

    x = _activated(b, _with_filters(b, first, first[0], kept), before)
    x = _activated(b, _with_filters(b, depthwise, x, kept, group=len(kept)), after)
    b.origin = node.origin
    return b.op("Conv", x, _picked(b, node[1], kept, axis=1), bias.astype(FLOAT32), **node.attrs)


def _behind_activations(value: Value) -> tuple[Node | None, list[Node]]:
    """Return the Conv that `value` comes from, and the activations between the two in running order.

    The Conv is None if there is none, or if any tensor on the way has a second consumer.
    """
    activations: list[Node] = []
    while (node := sole(value, *_ACTIVATIONS)) and constant_parameters(node):
        activations.insert(0, node)
        value = node[0]
    return sole(value, "Conv"), activations


def _has_float_weights(conv: Node) -> bool:
    """Tell whether the weights and the bias are float32 constants, which may be stored in a narrower type."""
    return conv.output.dtype == FLOAT32 and all(_uncast(each).is_const for each in conv.operands[1:])


def _is_dense(conv: Node) -> bool:
    """Tell whether the convolution has one group, and weights that no other layer shares."""
    is_own = len(conv[1].consumers) == len(_uncast(conv[1]).consumers) == 1
    return conv.attrs.get("group", 1) == 1 and _has_float_weights(conv) and is_own


def _is_depthwise(conv: Node) -> bool:
    """Tell whether the convolution has one filter for each channel, and more channels than one block."""
    groups = conv.attrs.get("group", 1)
    return bool(groups > _BLOCK and _has_float_weights(conv) and conv[1].shape[:2] == (groups, 1))


def _is_unpadded(conv: Node) -> bool:
    """Tell whether the convolution pads nothing. In padding, a dead channel would be 0, not its constant."""
    if has_explicit_pads(conv):
        return not any(conv.attrs.get("pads", ()))
    return set(conv[1].shape[2:]) == {1}


def _with_filters(b: Builder, conv: Node, x: Value, kept: Array, **attrs: int) -> Value:
    """Apply the convolution to `x`, with only these output channels."""
    b.origin = conv.origin
    parameters = [_picked(b, each, kept, axis=0) for each in conv.operands[1:]]
    return b.op("Conv", x, *parameters, **conv.attrs_with(**attrs))


def _activated(b: Builder, x: Value, activations: list[Node]) -> Value:
    for node in activations:
        b.origin = node.origin
        x = b.op(node.op, x, *node.inputs[1:], **node.attrs)
    return x


def _picked(b: Builder, weights: Value, kept: Array, axis: int) -> Value:
    """Return these channels of the weights as float32. Weights in a narrower type stay behind a Cast."""
    constant = _uncast(weights)
    return b.cast(b.const(constant.array().take(kept, axis), name=constant.name), FLOAT32)


def _array(weights: Value) -> Array:
    return _uncast(weights).array().astype(FLOAT32, copy=False)


def _uncast(value: Value) -> Value:
    cast = value.made_by("Cast")
    return cast[0] if cast else value
