"""Stretching the channels that use little of their tensor's range.

An activation has one scale for all its channels, so a narrow channel gets few of the 256 steps. Between
convolutions that can be mended at no cost: the one in front multiplies the channel by a factor, through its
weights, and those behind divide by that factor. Tensors that are added to each other share their factors.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.calibration import Range, has_channels
from flow2onnx.precision.int8_layers import activations_of, main_node

# A channel's *room* is the factor by which it could grow before it widens its tensor's range. A part of that,
# the *headroom*, is left unused. A channel deep in a network responds to one kind of object, and goes far
# beyond its range on an object that the samples lack. So the headroom grows from a factor of 1 at the first
# layer to this factor at the middle layer, and stays there.
_HEADROOM = 8.0
# A channel is stretched by at most this power of its room, or the weights behind it grow too unequal.
_STRENGTH = 0.85
_LARGEST_FACTOR = 16.0
# A positive factor per channel passes through these ops, and through a Relu behind them.
_PASSING = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu")


def channel_factors(
    layers: Sequence[Node], ranges: Mapping[Value, Range], fixed: Collection[Node] = ()
) -> dict[Value, Array]:
    """Return a factor per channel for each layer's result that can be stretched, shaped to broadcast.

    Each factor is at least 1. The layers in `fixed` have weights that must not change, so their tensors get
    no factors.
    """
    factors: dict[Value, Array] = {}
    depths = {layer.output: index / len(layers) for index, layer in enumerate(layers)}
    for group in _groups([layer for layer in layers if layer not in fixed]):
        depth = max(depths[value] for value in group)
        headroom = _HEADROOM ** min(2 * depth, 1)
        shared = _shared_factors({value: ranges[value] for value in group}, headroom)
        factors |= {value: shared.reshape(-1, *[1] * (value.rank - 2)) for value in group}
    return factors


def _shared_factors(ranges: Mapping[Value, Range], headroom: float) -> Array:
    """Return a factor for each channel, which all the tensors of one group share.

    Two sets of factors are computed, and the one with less error from rounding is returned. With the first,
    no tensor's range grows. With the second, each summand and each sum may grow as wide as the widest of
    them. That can pay, since the rounding errors of summands add up, and the widest one has the largest. A
    narrow summand should therefore not limit the factors.
    """
    summed = {value: each for value, each in ranges.items() if _is_in_a_sum(value)}
    widest = max(map(_width, summed.values()), default=0)

    def factors_for(growths: Mapping[Value, float]) -> Array:
        room = np.min([_room(each) * growths.get(value, 1) for value, each in ranges.items()], axis=0)
        wanted = np.minimum(room / headroom, room**_STRENGTH)
        return np.asarray(np.clip(wanted, 1, _LARGEST_FACTOR), FLOAT32)

    def error(factors: Array) -> float:
        """Estimate the squared error of rounding the summed tensors, after the factors are divided out."""
        return sum(_width(each, factors) ** 2 for each in summed.values()) * float(np.mean(factors**-2))

    growths = {value: widest / _width(each) for value, each in summed.items() if _width(each)}
    return min(factors_for({}), factors_for(growths), key=error)


def _is_in_a_sum(value: Value) -> bool:
    """Tell whether the tensor is a summand or a sum. One from a Clip is not counted, as it must not grow."""
    layer = value.node
    if layer is None or layer.op == "Clip":
        return False
    return main_node(layer).op == "Add" or any(user.op == "Add" for user in value.consumers)


def _width(measured: Range, factors: Array | float = 1) -> float:
    """Return the width of the whole tensor's range, once its channels are multiplied by the factors."""
    return float((measured.high * factors).max()) - float((measured.low * factors).min())


def _room(measured: Range) -> Array:
    """Return how many times each channel's range fits into the tensor's, at the tighter of its two ends."""
    ends = np.maximum([-measured.low, measured.high], 0)
    ends_of_the_tensor = ends.max(axis=1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.where(ends > 0, ends_of_the_tensor / ends, np.inf).min(axis=0))


def _groups(layers: Sequence[Node]) -> list[list[Value]]:
    """Return the groups of tensors that can be stretched. The tensors of a group must share their factors.

    An op that passes factors on joins its inputs and its result into one group. In `Conv(a + b)` the group
    is a, b and their sum. A group is left out unless each of its tensors is both made and read by layers that
    can take the factors in, since any other node would see the stretched values.
    """
    able = [layer for layer in layers if _takes_factors(layer)]
    results = {layer.output for layer in able}
    readers = set(map(main_node, able))
    groups = {layer.output: [layer.output] for layer in able}
    for layer in able:
        if main_node(layer).op not in _PASSING:
            continue
        for value in map(before_pools, activations_of(layer)):
            of_the_result, of_the_input = groups[layer.output], groups.setdefault(value, [value])
            if of_the_result is not of_the_input:
                of_the_input += of_the_result
                groups |= dict.fromkeys(of_the_result, of_the_input)

    def is_read_by_able_layers(value: Value) -> bool:
        return all(
            user in readers or (_is_max_pool(user) and is_read_by_able_layers(user.output))
            for user in value.consumers
        )

    def can_be_stretched(group: Sequence[Value]) -> bool:
        if not all(member in results and is_read_by_able_layers(member) for member in group):
            return False
        return len({(member.rank, member.shape[1]) for member in group}) == 1  # no member is broadcast

    distinct = [group for value, group in groups.items() if value is group[0]]
    return list(filter(can_be_stretched, distinct))


def _takes_factors(layer: Node) -> bool:
    """Tell whether the layer can read and give stretched channels.

    A Clip whose bounds lie on both sides of 0 needs no change: quantization already cuts its result at those
    bounds or before them.
    """
    if main_node(layer).op not in ("Conv", *_PASSING) or not has_channels(layer.output):
        return False
    if layer.op != "Clip":
        return True
    low, high = layer.optional(1), layer.optional(2)
    return (low is None or low.item() <= 0) and (high is None or high.item() >= 0)


def _is_max_pool(node: Node) -> bool:
    return node.is_known and node.op == "MaxPool" and len(node.outputs) == 1


def before_pools(value: Value) -> Value:
    """Follow a tensor back through any MaxPool nodes, which keep the factors of their input."""
    while value.node and _is_max_pool(value.node):
        value = value.node[0]
    return value
