"""Average pools, which JAX writes as a sum and a quotient, and upsampling, as gathers or as products."""

import math

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.window_rules import window_attribute
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, Array
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import Perm, behind_transposes, inverse, ranks_known, scalar

raise_images = Rules()


def _window_sum(value: Value) -> tuple[Node, Perm] | None:
    """If `value` is a transposed AveragePool times its window's size: the pool, and the permutation."""
    scaled = value.made_by("Mul")
    if not scaled or not ranks_known(scaled) or scaled[0].shape != value.shape:
        return None
    pooled, perm = behind_transposes(scaled[0])
    pool = pooled.made_by("AveragePool")
    if not pool or not ranks_known(pool) or not pool.attrs.get("count_include_pad"):
        return None
    return (pool, perm) if scalar(scaled[1]) == math.prod(pool.attrs["kernel_shape"]) else None


def _pixels_in_windows(pool: Node) -> Array | None:
    """How many of each window's places lie inside the image."""
    counts = np.ones([1, 1])
    columns = pool.attrs["kernel_shape"], window_attribute(pool, "strides"), window_attribute(pool, "pads")
    for length, windows, size, stride, before in zip(pool[0].shape[2:], pool.output.shape[2:], *columns):
        if not isinstance(length, int) or not isinstance(windows, int) or "auto_pad" in pool.attrs:
            return None
        starts = np.arange(windows) * stride - before
        counts = counts[..., None] * (np.minimum(starts + size, length) - np.maximum(starts, 0))
    return counts


def _counts_pixels(divisor: Value, pool: Node, perm: Perm) -> bool:
    if divisor.is_const:
        counts = _pixels_in_windows(pool)
        return counts is not None and bool((divisor.array() == counts.transpose(perm)).all())
    ones, their_perm = _window_sum(divisor) or (None, None)
    if not ones or (ones.attrs, their_perm, ones[0].shape[2:]) != (pool.attrs, perm, pool[0].shape[2:]):
        return False
    return scalar(ones[0]) == 1


@raise_images.rule("Div")
def _average_pool(b: Builder, node: Node) -> Rewritten:
    """AveragePool(x) * size / size  ->  AveragePool(x)
    AveragePool(x) * size / (the pixels in each window)  ->  AveragePool(x, count_include_pad=0)
    """
    found = _window_sum(node[0])
    if not found or node.output.known_shape != node[0].shape:
        return None
    pool, perm = found
    if scalar(node[1]) == math.prod(pool.attrs["kernel_shape"]):
        return b.transpose(pool.output, perm)
    if not _counts_pixels(node[1], pool, perm):
        return NoMatch("the sum of a window is not divided by its number of pixels")
    return b.transpose(b.op("AveragePool", pool[0], **pool.attrs_with(count_include_pad=None)), perm)


@raise_images.rule("Gather")
def _repeated_pixels(b: Builder, node: Node) -> Value | None:
    """Gather(x, [0, 0, 1, 1, ...])  ->  Resize(x, nearest)"""
    x, places, axis = node[0], node[1], node.attrs["axis"]
    if not places.is_const or places.rank != 1 or len(x.known_shape or ()) != 4 or axis == 0:
        return None
    size, indices = x.shape[axis], places.array()
    if not isinstance(size, int) or not 1 < size < len(indices) or x.dtype not in (FLOAT32, FLOAT16):
        return None
    factor = len(indices) // size
    if not np.array_equal(indices, np.repeat(np.arange(size), factor)) or not b.supports("Resize", x.dtype):
        return None
    scales = np.array([factor if each == axis else 1 for each in range(4)], FLOAT32)
    modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return b.op("Resize", x, None, scales, **modes)


def _linear_scales(node: Node | None) -> Array | None:
    scales = node and node.optional(2)
    is_plain = node and node.attrs == {"mode": "linear"} and len(node.inputs) == 3 and ranks_known(node)
    return scales.array() if is_plain and scales and scales.is_const and scales.shape == (4,) else None


@raise_images.rule("Resize")
def _rows_and_columns(b: Builder, node: Node) -> Value | None:
    """Resize(Transpose(Resize(x, one axis)), another)  ->  Transpose(Resize(x, both)), in linear mode"""
    if (outer := _linear_scales(node)) is None:
        return None
    between, perm = behind_transposes(node[0])
    first = between.made_by("Resize")
    if not first or (inner := _linear_scales(first)) is None or len(between.consumers) > 1:
        return None
    scales = inner * outer[list(inverse(perm))]
    resized = np.flatnonzero(scales != 1).tolist()
    if resized not in ([1, 2], [2, 3]) or np.count_nonzero(inner != 1) + np.count_nonzero(outer != 1) != 2:
        return None
    return b.transpose(b.op("Resize", first[0], None, scales, mode="linear"), perm)
