"""Convolutions: plain, grouped, depthwise and transposed."""

from collections.abc import Sequence
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.handlers.tensorflow.nn.windows import Layout, Window, with_rank
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import INT64
from flow2onnx.translate.registry import tf_op


@tf_op("Conv2D", "Conv3D")
def convolution(
    b: Builder,
    x: Value,
    kernel: Value,
    *,
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    is_depthwise: bool = False,
) -> Value:
    layout = Layout(b, data_format, len(strides))
    x, kernel = layout.to_onnx(x), with_rank(b, kernel, layout.rank)
    weights, groups = (_depthwise_weights if is_depthwise else _grouped_weights)(b, kernel, x.shape[1])
    window = layout.window(weights.shape[2:], strides, padding, explicit_paddings, dilations)
    return layout.from_onnx(_convolve(b, x, weights, window, groups))


@tf_op("Conv")
def convolution_with_batch_dims(
    b: Builder,
    x: Value,
    kernel: Value,
    *,
    strides: Sequence[int],
    padding: str,
    data_format: str,
    dilations: Sequence[int],
    explicit_paddings: Sequence[int],
    batch_dims: int,
    groups: int,  # TensorFlow only checks it against the shapes
) -> Value:
    y = convolution(
        b,
        x if batch_dims == 1 else b.reshape(x, [-1], count=batch_dims),
        kernel,
        strides=strides,
        padding=padding,
        data_format=data_format,
        dilations=dilations,
        explicit_paddings=explicit_paddings,
    )
    return y if batch_dims == 1 else b.reshape(y, b.dims(x, range(batch_dims)), count=1)


@tf_op("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(
    b: Builder,
    shape: Value,
    kernel: Value,
    x: Value,
    *,
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
    dilations: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    is_depthwise: bool = False,
) -> Value:
    layout = Layout(b, data_format, len(strides))
    kernel = with_rank(b, kernel, layout.rank)
    sizes, channels = _wanted_sizes(b, shape, layout)
    known_channels = kernel.shape[-2] if channels is None else _symbolic(b, channels)
    weights, groups = (_depthwise_weights if is_depthwise else _grouped_weights)(b, kernel, known_channels)
    window = layout.window(weights.shape[2:], strides, padding, explicit_paddings, dilations)
    y = _spread(b, layout.to_onnx(x), weights, window, groups, sizes)
    if channels is not None and known_channels != y.shape[1] and not is_depthwise:
        # The number of groups is a guess, so make a wrong one fail instead of giving too few channels.
        y = b.reshape(y, [0, channels, *[0] * len(sizes)], zero_copies=True)
    return layout.from_onnx(y)


depthwise_convolution = tf_op("DepthwiseConv2dNative")(partial(convolution, is_depthwise=True))
transposed_depthwise_convolution = partial(transposed_convolution, is_depthwise=True)
tf_op("DepthwiseConv2dNativeBackpropInput")(transposed_depthwise_convolution)


def _onnx_weights(b: Builder, kernel: Value) -> Value:
    """[*window, in, out] as [out, in, *window]."""
    return b.transpose(kernel, [kernel.rank - 1, kernel.rank - 2, *range(kernel.rank - 2)])


def _depthwise_weights(b: Builder, kernel: Value, channels: Dim) -> tuple[Value, int]:
    groups = next((count for count in (kernel.shape[2], channels) if isinstance(count, int)), None)
    if groups is None:
        raise UnsupportedError("the number of channels is unknown; give the input's shape with --inputs")
    height, width, _, multiplier = b.dims(kernel)
    if kernel.shape[3] == 1:
        return b.transpose(kernel, [2, 3, 0, 1]), groups
    return _onnx_weights(b, b.reshape(kernel, [height, width, 1, multiplier * groups])), groups


def _grouped_weights(b: Builder, kernel: Value, channels: Dim) -> tuple[Value, int]:
    """One group if the number cannot be told. Conv then fails on any other number of channels."""
    weights, per_group = _onnx_weights(b, kernel), kernel.shape[-2]
    if not isinstance(channels, int) or not isinstance(per_group, int):
        return weights, 1
    if per_group == 0 or channels % per_group:
        raise ModelError(f"{channels} channels do not divide into groups of {per_group}")
    return weights, channels // per_group


def _convolve(b: Builder, x: Value, weights: Value, window: Window, groups: int) -> Value:
    if empty := window.empty_result(b, x, b.dim(weights, 0)):
        return empty
    padding = window.padding_attributes(x)
    if padding is None:
        x = window.padded(b, x, kernel=b.slice(b.shape(weights), [2], [x.rank]))
        padding = {"pads": [0] * 2 * len(window.strides)}
    return b.op("Conv", x, weights, group=groups, **window.attributes, **padding)


def _wanted_sizes(b: Builder, shape: Value, layout: Layout) -> tuple[list[Value], Value | None]:
    """The output's spatial sizes, and its channels. `shape` may hold the former alone."""
    shape = b.cast(shape, INT64)
    if shape.known_shape == (layout.rank - 2,):
        return [b.gather(shape, i) for i in range(layout.rank - 2)], None
    return [b.gather(shape, axis) for axis in layout.spatial_axes], b.gather(shape, layout.channel_axis)


def _symbolic(b: Builder, scalar: Value) -> Dim:
    (dim,) = elements(scalar) or [None]
    return b.unknown_dim() if dim is None else dim


def _spread(b: Builder, x: Value, weights: Value, window: Window, groups: int, sizes: list[Value]) -> Value:
    """The transposed convolution whose output has these spatial sizes."""
    count = len(sizes)
    crops = _constant_crops(window, x.shape[2:], [_symbolic(b, size) for size in sizes]) or []
    extras = [max(-crop, 0) for crop in crops[count:]]
    y = b.op(
        "ConvTranspose",
        x,
        weights,
        group=groups,
        pads=[max(crop, 0) for crop in crops] or [0] * 2 * count,
        output_padding=extras if any(extras) else None,
        **window.attributes,
    )
    if crops:
        return y
    excess = b.slice(b.shape(y), [2], [y.rank]) - b.vector(sizes)
    if window.margins is None:
        before = b.op("Max", excess, 0) / 2
    else:
        before = b.vector([pair[0] for pair in window.margins])
    return b.pad(y, [0, 0, -before], [0, 0, before - excess])


def _constant_crops(window: Window, inputs: Sequence[Dim], outputs: Sequence[Dim]) -> list[int] | None:
    """What to cut from the full result, laid out as `pads`. A negative crop at the end adds zeros."""
    before, after = [], []
    for i, (size, wanted, extent, stride) in enumerate(zip(inputs, outputs, window.extents, window.strides)):
        excess = stride * (size - 1) + extent - wanted
        # TensorFlow checks that the forward convolution gives `size`, so this is the excess too.
        if window.margins is None:
            implied = extent - stride + -wanted % stride
        else:
            implied = sum(window.margins[i]) - (wanted + sum(window.margins[i]) - extent) % stride
        if isinstance(excess, int) and isinstance(implied, int) and excess != implied:
            raise ModelError(f"an input of size {size} cannot give an output of size {wanted}")
        known = excess if isinstance(excess, int) else implied
        if not isinstance(known, int):
            return None
        before.append(max(known, 0) // 2 if window.margins is None else window.margins[i][0])
        after.append(known - before[-1])
    return before + after
