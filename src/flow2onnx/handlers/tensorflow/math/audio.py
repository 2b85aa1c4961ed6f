"""The spectrogram and the cepstrum of TensorFlow's speech models."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.math.complex_values import as_complex
from flow2onnx.handlers.tensorflow.math.fourier import transform
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import Array
from flow2onnx.translate.registry import tf_op


@tf_op("AudioSpectrogram")
def spectrogram(b: Builder, x: Value, *, window_size: int, stride: int, magnitude_squared: bool) -> Value:
    """From [samples, channels] to [channels, frames, bins]."""
    count = b.op("Max", b.dim(x, 0) + (stride - window_size), 0) / stride
    places = b.unsqueeze(b.range(count) * stride, [1]) + b.range(window_size)
    frames = b.gather(b.transpose(x, [1, 0]), places, 1) * np.hanning(window_size + 1)[:-1]
    padded = b.pad(frames, [0, 0, 0], [0, 0, 2 ** (window_size - 1).bit_length() - window_size])
    power = transform(b, as_complex(b, padded), -1, is_one_sided=True).squared_size()
    return power if magnitude_squared else b.op("Sqrt", power)


@tf_op("Mfcc")
def cepstrum(
    b: Builder,
    power: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    bins, bands = power.shape[-1], filterbank_channel_count
    if not isinstance(bins, int):
        raise UnsupportedError("the number of frequency bins is unknown; give the spectrogram a fixed width")
    spacing = sample_rate.item("the sample rate") / 2 / (bins - 1)
    filters = _mel_filters(bins, spacing, lower_frequency_limit, upper_frequency_limit, bands)
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(dct_coefficient_count)) * np.pi / bands)
    return b.op("Log", b.op("Max", b.op("Sqrt", power) @ filters, 1e-12)) @ b.const(
        cosines * np.sqrt(2 / bands), power.dtype
    )


def _mel_filters(bins: int, spacing: float, low: float, high: float, bands: int) -> Array:
    """Triangles on the mel scale, over the bins that lie between the limits."""
    bottom, top = np.log1p(np.array([low, high]) / 700)
    index = np.arange(bins)[:, None]
    place = (np.log1p(index * spacing / 700) - bottom) / (top - bottom) * (bands + 1)
    is_used = (index >= int(1.5 + low / spacing)) & (index <= int(high / spacing))
    return np.asarray(np.maximum(1 - np.abs(place - np.arange(1, bands + 1)), 0) * is_used)
