"""*Fills* images: repeats some of their channels until they make whole blocks (see `blocks.py`).

onnxruntime has no blocked kernel for a pool or a Concat of 44 channels, or for a depthwise convolution of 11.
It has one for 48 and for 16.

A *region* is a connected set of ops that do not mix channels, such as activations, sums and pools. Only dense
convolutions (`group` is 1) may feed it or read from it. Those that feed it repeat some of their filters, and
those that read from it divide a channel's weight among its copies. So no node is added. Channels of zeros
would be simpler, but zero times infinity is NaN. A region is filled only if that saves more time than the
added channels take.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import slice_axes
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import typical
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.ir.edits import remove_dead_nodes, replace_uses, sort_nodes
from flow2onnx.rewrite.patterns import constant_parameters
from flow2onnx.targets.onnxruntime.fast_forms.blocks import (
    ACTIVATIONS,
    BLOCK,
    CONV_STEP,
    channels_of,
    is_dense,
    is_depthwise,
    is_float_conv,
    is_image,
)

_POOLS = ("AveragePool", "MaxPool", "GlobalAveragePool")
_JOINS = ("Add", "Mul", "Concat")
# What the plain layout costs, in multiply-adds of a blocked convolution. They were measured with AVX-512.
_REORDERS = 14  # for each element that leaves the blocked layout and comes back
_PLAIN_TAP = 6  # for each element that a plain pool or depthwise convolution reads

_Layout = tuple[int, ...]  # for each channel of a filled image, the original channel that it holds


def fill_channel_blocks(b: Builder) -> None:
    """Fill the images of each region of the main graph that is estimated to run faster with that."""
    graph = b.model.graph
    layouts: dict[Value, _Layout] = {}
    for region in _regions(graph.nodes):
        planned = _plan(region)
        if planned and _saving(region, planned) > _added_work(region, planned):
            layouts |= planned
    if not layouts:
        return
    filled: dict[Value, Value] = {}
    for node in list(graph.nodes):
        if not any(value in layouts for value in (*node.operands, *node.outputs)):
            continue
        b.origin = node.origin
        result = _rebuild(b, node, filled, layouts)
        if node.output in layouts:
            filled[node.output] = result
        else:
            replace_uses(node.output, result)
    sort_nodes(graph)
    remove_dead_nodes(graph)


class _Region(NamedTuple):
    """The images of a region in the order in which they are computed, and the nodes that read them."""

    images: list[Value]
    readers: set[Node]


def _regions(nodes: list[Node]) -> Iterator[_Region]:
    """Yield each region that is fed and read by dense convolutions only."""
    position = {node: index for index, node in enumerate(nodes)}
    inner = set(filter(_keeps_channels_apart, nodes))
    borders = {node for node in nodes if is_float_conv(node) and is_dense(node)}
    seen: set[Value] = set()
    for start in (node.output for node in nodes if node in borders):
        if start in seen:
            continue
        seen.add(start)
        images, is_closed = [start], True
        for image in images:  # a breadth-first search, in which the list grows
            for node in (image.node, *image.consumers):
                if node in inner:
                    found = dict.fromkeys(
                        each for each in (*_images_of(node), node.output) if each not in seen
                    )
                    seen.update(found)
                    images += found
                elif node not in borders:
                    is_closed = False
        if is_closed:
            images.sort(key=lambda image: position[_producer(image)])
            yield _Region(images, {node for image in images for node in image.consumers})


def _producer(image: Value) -> Node:
    assert image.node is not None
    return image.node


def _images_of(node: Node) -> list[Value]:
    """Return the inputs of a node of a region that are images, as opposed to parameters."""
    return node.operands if node.op in _JOINS else [node[0]]


def _keeps_channels_apart(node: Node) -> bool:
    """Tell whether each channel of the result depends on at most one channel of each input."""
    if node.domain or len(node.outputs) != 1 or not node.inputs or not is_image(node.output):
        return False
    if node.op in _JOINS:
        is_aligned = node.op != "Concat" or node.attrs["axis"] == 1
        return is_aligned and all(is_image(value) and not value.is_const for value in node.operands)
    if not is_image(node[0]) or not constant_parameters(node):
        return False
    if node.op == "Conv":
        return is_float_conv(node) and is_depthwise(node)
    if node.op == "Slice":
        return 1 not in (slice_axes(node) or [1])
    if node.op == "Pad":
        return not node.optional(3) and not any(node[1].ints()[1::4])
    return node.op in (*ACTIVATIONS, *_POOLS, "BatchNormalization")


def _plan(region: _Region) -> dict[Value, _Layout] | None:
    """Return the layout of each image of the region, or None if two that are combined would differ."""
    layouts: dict[Value, _Layout] = {}
    for image in region.images:
        node = _producer(image)
        if node.op == "Conv" and is_dense(node):
            count = channels_of(image)
            layouts[image] = tuple(channel % count for channel in range(_whole_blocks(count)))
        elif node.op == "Concat":
            starts = accumulate(map(channels_of, node.operands), initial=0)
            layouts[image] = tuple(
                start + channel for start, part in zip(starts, node.operands) for channel in layouts[part]
            )
        else:
            layouts[image] = layouts[node[0]]
            if any(layouts[value] != layouts[image] for value in _images_of(node)):
                return None
    return layouts


def _saving(region: _Region, layouts: dict[Value, _Layout]) -> int:
    """Estimate the time that filling saves, in multiply-adds: what the ops now lose in the plain layout."""
    total = 0
    for node in region.readers:
        channels, elements = channels_of(node[0]), channels_of(node.output) * _pixels(node.output)
        if node.op == "Concat" and len(layouts[node.output]) > channels_of(node.output):
            total += elements * _REORDERS
        elif node.op == "GlobalAveragePool" and channels % BLOCK:
            total += channels * _pixels(node[0]) * _REORDERS
        elif node.op in _POOLS and channels % BLOCK:
            total += elements * (_REORDERS + _PLAIN_TAP * math.prod(node.attrs["kernel_shape"]))
        elif node.op == "Conv" and not is_dense(node) and channels % CONV_STEP:
            total += elements * (_REORDERS + _PLAIN_TAP * _taps(node))
    return total


def _added_work(region: _Region, layouts: dict[Value, _Layout]) -> int:
    """Estimate the multiply-adds that the added channels cost, beyond onnxruntime's own padding of blocks."""
    total = 0
    for node in region.readers:
        channels = channels_of(node[0])
        if node.op == "Conv" and is_dense(node):
            before = channels if channels < BLOCK else _whole_blocks(channels)
            filters = _whole_blocks(channels_of(node.output))
            total += (len(layouts[node[0]]) - before) * filters * _taps(node) * _pixels(node.output)
        elif node.op == "Conv" or node.op in _POOLS:
            taps = _taps(node) if node.op == "Conv" else math.prod(node.attrs.get("kernel_shape", ()))
            total += (len(layouts[node[0]]) - channels) * 2 * taps * _pixels(node.output)
    return total


def _whole_blocks(channels: int) -> int:
    return channels + -channels % BLOCK


def _pixels(image: Value) -> int:
    return math.prod(map(typical, image.shape[2:]))


def _taps(conv: Node) -> int:
    return _pixels(conv[1])


def _rebuild(b: Builder, node: Node, filled: dict[Value, Value], layouts: dict[Value, _Layout]) -> Value:
    """Build `node` again on the `filled` images, with parameters for the added channels."""
    inputs = [value and filled.get(value, value) for value in node.inputs]
    attrs = dict(node.attrs)
    if node.op not in ("Conv", "BatchNormalization"):
        return b.op(node.op, *inputs, **attrs)
    parameters = [value.array() for value in node.operands[1:]]
    if layout := layouts.get(node.output):
        parameters = [array.take(layout, axis=0) for array in parameters]
    if node.op == "Conv" and not is_dense(node):
        attrs["group"] = len(parameters[0])
    elif node.op == "Conv" and (layout := layouts.get(node[0])):
        copies = np.bincount(layout).astype(FLOAT32)
        parameters[0] = (parameters[0] / copies[:, None, None]).take(layout, axis=1)
    return b.op(node.op, inputs[0], *parameters, **attrs)
