"""Max and average pools."""

from collections.abc import Sequence

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.nn.windows import Layout, with_rank
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import DType
from flow2onnx.translate.registry import refuse, tf_op


@tf_op("MaxPool", "MaxPool3D")
def max_pool(
    b: Builder,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
    explicit_paddings: Sequence[int] = (),
) -> Value:
    layout = Layout(b, data_format, len(ksize))
    if ksize[layout.channel_axis] > 1:
        return _max_over_channels(b, with_rank(b, x, layout.rank), layout.channel_axis, ksize, strides)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8 and padding != "EXPLICIT":  # no float holds them
        return _max_by_gathering(b, x, layout, b.vector(ksize), b.vector(strides), padding)
    x = layout.to_onnx(x)
    window = layout.window(layout.spatial(ksize, 1, "sizes"), strides, padding, explicit_paddings)
    if empty := window.empty_result(b, x, b.dim(x, 1)):
        return layout.from_onnx(empty)
    pads = window.padding_attributes(x)
    if pads is None:
        x = window.padded(b, x, lowest(x.dtype))
    return layout.from_onnx(b.op("MaxPool", x, **window.attributes, **pads or {}))


@tf_op("MaxPoolV2")
def max_pool_v2(
    b: Builder, x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str
) -> Value:
    if not (ksize.is_const and strides.is_const):
        return _max_by_gathering(b, x, Layout(b, data_format, 4), b.vector(ksize), b.vector(strides), padding)
    return max_pool(
        b, x, ksize=ksize.ints(), strides=strides.ints(), padding=padding, data_format=data_format
    )


@tf_op("MaxPoolWithArgmax")
def max_pool_with_argmax(
    b: Builder,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool,
) -> list[Value]:
    layout = Layout(b, "NHWC", 4)
    x = layout.to_onnx(x)
    window = layout.window(layout.spatial(ksize, 1, "sizes"), strides, padding)
    if empty := window.empty_result(b, x, b.dim(x, 1)):
        return [layout.from_onnx(empty)] * 2
    pads = window.padding_attributes(x)
    source = x if pads else window.padded(b, x, lowest(x.dtype))
    y, flat = b.ops("MaxPool", 2, source, **window.attributes, **pads or {})

    # ONNX counts elements channels-first, and TensorFlow channels-last.
    _, channels, height, width = b.dims(x)
    stride, area = b.dim(source, 3), b.dim(source, 2) * b.dim(source, 3)
    plane, pixel = flat / area, flat % area
    if not pads:
        before, _ = window.pads(b, x)
        pixel = (pixel / stride - b.gather(before, 0)) * width + pixel % stride - b.gather(before, 1)
    if include_batch_in_index:
        pixel += plane / channels * (height * width)
    return [layout.from_onnx(y), layout.from_onnx(pixel * channels + plane % channels)]


@tf_op("AvgPool", "AvgPool3D")
def average_pool(
    b: Builder,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
) -> Value:
    layout = Layout(b, data_format, len(ksize))
    x = layout.to_onnx(x)
    window = layout.window(layout.spatial(ksize, 1, "sizes"), strides, padding)
    if empty := window.empty_result(b, x, b.dim(x, 1)):
        return layout.from_onnx(empty)
    if (pads := window.padding_attributes(x)) is not None:
        return layout.from_onnx(b.op("AveragePool", x, **window.attributes, **pads))
    # The padding must not count, so divide by the share of each window that lies inside.
    inside = b.expand(b.const(1, x.dtype), [1, 1, *b.dims(x)[2:]])
    mean, share = (b.op("AveragePool", window.padded(b, y), **window.attributes) for y in (x, inside))
    return layout.from_onnx(mean / share)


refuse(
    "FractionalMaxPool FractionalAvgPool", "its windows are drawn at random; use a plain or an adaptive pool"
)


def lowest(dtype: DType) -> float:
    """What TensorFlow's maxima start from."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min)
    return float(np.finfo(dtype).min) if dtype.kind == "f" else -np.inf


def _max_over_channels(
    b: Builder, x: Value, axis: int, ksize: Sequence[int], strides: Sequence[int]
) -> Value:
    if list(ksize) != list(strides) or np.prod(ksize) != ksize[axis]:
        raise UnsupportedError("a pool over channels must span no other axis, and step by its size")
    groups = b.reshape(x, [b.dim(x, axis) / ksize[axis], ksize[axis]], offset=axis, count=1)
    return b.reduce("Max", groups, [axis + 1])


def _max_by_gathering(
    b: Builder, x: Value, layout: Layout, ksize: Value, strides: Value, padding: str
) -> Value:
    """One axis after the other. A place in the padding reads the nearest element, which its window holds."""
    x = with_rank(b, x, layout.rank)
    for axis in range(1, layout.rank):
        size, width, step = b.dim(x, axis), b.gather(ksize, axis), b.gather(strides, axis)
        if width.const == 1 and step.const == 1:
            continue
        count = (size + step - (1 if padding == "SAME" else width)) / step
        before = b.op("Max", (count - 1) * step + width - size, 0) / 2
        places = b.unsqueeze(b.range(count) * step - before, [1]) + b.range(width)
        x = b.reduce("Max", b.gather(x, b.op("Min", b.op("Max", places, 0), size - 1), axis), [axis + 1])
    return x
