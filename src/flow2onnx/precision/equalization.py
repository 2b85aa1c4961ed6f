"""Stretching the channels that use little of their tensor's range.

An activation has one grid for all its channels, so a narrow channel gets few of the 256 steps. Between
convolutions that can be mended at no cost: the one in front multiplies the channel by a factor, through its
weights, and those behind divide by it. Tensors that are added to each other share their factors.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.calibration import Range, has_channels
from flow2onnx.precision.int8_layers import activations_of, main_node

# Deep channels answer to one kind of object, and go far beyond their range on one that the samples lack.
# So the room that is left grows from none at the first layer to this factor from the middle one on.
_HEADROOM = 8.0
# A channel is stretched by at most this power of its room, or the weights behind it grow too unequal.
_STRENGTH = 0.7
_LARGEST_FACTOR = 16.0
# A positive factor per channel passes through these, and through a Relu behind them.
_PASSING = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu")


def channel_factors(layers: Sequence[Node], ranges: Mapping[Value, Range]) -> dict[Value, Array]:
    """For the results of some layers: factors from 1 up, shaped to broadcast. No tensor's range grows."""
    factors: dict[Value, Array] = {}
    depths = {layer.output: index / len(layers) for index, layer in enumerate(layers)}
    for group in _groups(layers):
        headroom = _HEADROOM ** min(2 * max(depths[value] for value in group), 1)
        room = np.min([_room(ranges[value]) for value in group], axis=0)
        shared = np.clip(np.minimum(room / headroom, room**_STRENGTH), 1, _LARGEST_FACTOR).astype(FLOAT32)
        factors |= {value: shared.reshape(-1, *[1] * (value.rank - 2)) for value in group}
    return factors


def _room(measured: Range) -> Array:
    """How many times each channel's range fits into the tensor's."""
    ends = np.maximum([-measured.low, measured.high], 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.where(ends > 0, ends.max(axis=1, keepdims=True) / ends, np.inf).min(axis=0))


def _groups(layers: Sequence[Node]) -> list[list[Value]]:
    """The tensors that share their factors, where all that gives or reads them can take these in."""
    able = [layer for layer in layers if _takes_factors(layer)]
    results, readers = {layer.output for layer in able}, set(map(main_node, able))
    groups = {layer.output: [layer.output] for layer in able}
    for layer in able:
        for value in map(before_pools, activations_of(layer)) if main_node(layer).op in _PASSING else ():
            ours, theirs = groups[layer.output], groups.setdefault(value, [value])
            if ours is not theirs:
                theirs += ours
                groups |= dict.fromkeys(ours, theirs)

    def is_read_by_able_layers(value: Value) -> bool:
        return all(
            user in readers or (_is_max_pool(user) and is_read_by_able_layers(user.output))
            for user in value.consumers
        )

    return [
        group
        for value, group in groups.items()
        if value is group[0] and all(member in results and is_read_by_able_layers(member) for member in group)
        if len({(member.rank, member.shape[1]) for member in group}) == 1
    ]


def _takes_factors(layer: Node) -> bool:
    """A Clip around 0 may stay as it is: its bounds lie where the grid ends, or beyond."""
    if main_node(layer).op not in ("Conv", *_PASSING) or not has_channels(layer.output):
        return False
    bounds = layer.inputs[1:] if layer.op == "Clip" else []
    return all(bound is None or sign * bound.item() >= 0 for sign, bound in zip((-1, 1), bounds))


def _is_max_pool(node: Node) -> bool:
    return node.is_known and node.op == "MaxPool" and len(node.outputs) == 1


def before_pools(value: Value) -> Value:
    while value.node and _is_max_pool(value.node):
        value = value.node[0]
    return value
