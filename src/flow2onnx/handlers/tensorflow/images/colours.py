"""Contrast, hue and saturation. The last axis holds the colours."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.translate.registry import tf_op


@tf_op("AdjustContrastv2")
def adjust_contrast(b: Builder, images: Value, factor: Value) -> Value:
    x = b.cast(images, FLOAT32)
    # One axis at a time: TensorFlow's kernel adds in a tree, and one long float32 sum would be 0.4% off.
    mean = b.reduce("Mean", b.reduce("Mean", x, [-3], keepdims=True), [-2], keepdims=True)
    return b.cast((x - mean) * factor + mean, images.dtype)


@tf_op("AdjustHue")
def adjust_hue(b: Builder, images: Value, delta: Value) -> Value:
    rgb = b.cast(images, FLOAT32)
    value, chroma = _value_and_chroma(b, rgb)
    hue = _hue(b, rgb) + delta
    return b.cast(value - chroma * _dimming(b, hue - b.op("Floor", hue)), images.dtype)


@tf_op("AdjustSaturation")
def adjust_saturation(b: Builder, images: Value, scale: Value) -> Value:
    rgb = b.cast(images, FLOAT32)
    value, chroma = _value_and_chroma(b, rgb)
    new_chroma = value * b.op("Clip", _saturation(b, rgb) * scale, 0, 1)
    return b.cast(value - (value - rgb) * b.where(chroma > 0, new_chroma / chroma, 0), images.dtype)


@tf_op("RGBToHSV")
def rgb_to_hsv(b: Builder, rgb: Value) -> Value:
    return b.concat([_hue(b, rgb), _saturation(b, rgb), _value_and_chroma(b, rgb)[0]], -1)


@tf_op("HSVToRGB")
def hsv_to_rgb(b: Builder, hsv: Value) -> Value:
    hue, saturation, value = _channels(b, hsv)
    return value * (1 - saturation * _dimming(b, hue))


def _channels(b: Builder, x: Value) -> list[Value]:
    return b.ops("Split", 3, x, axis=-1, split=[1, 1, 1])


def _value_and_chroma(b: Builder, rgb: Value) -> tuple[Value, Value]:
    channels = _channels(b, rgb)
    value = b.op("Max", *channels)
    return value, value - b.op("Min", *channels)


def _saturation(b: Builder, rgb: Value) -> Value:
    value, chroma = _value_and_chroma(b, rgb)
    return b.where(value > 0, chroma / value, 0)


def _hue(b: Builder, rgb: Value) -> Value:
    """From 0 to 1."""
    (red, green, blue), (value, chroma) = _channels(b, rgb), _value_and_chroma(b, rgb)
    sixths = b.where(green < value, (red - green) / chroma + 4, (blue - red) / chroma + 2)
    hue = b.where(chroma > 0, b.where(red < value, sixths, (green - blue) / chroma) / 6, 0)
    return b.where(hue < 0, hue + 1, hue)


def _dimming(b: Builder, hue: Value) -> Value:
    """How far red, green and blue lie below the value at this hue, in units of chroma."""
    return b.op("Clip", b.op("Abs", hue * 6 - [3, 2, 4]) * [-1, 1, 1] + [2, -1, -1], 0, 1)
