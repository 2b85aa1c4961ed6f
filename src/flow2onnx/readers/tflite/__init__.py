"""TensorFlow Lite models: each operator becomes the TensorFlow ops that compute the same."""

from collections.abc import Sequence
from pathlib import Path

from flow2onnx.readers.source import SourceModel
from flow2onnx.readers.tflite import (
    arrays,  # noqa: F401
    control,  # noqa: F401
    custom,  # noqa: F401
    layers,  # noqa: F401
    recurrent,  # noqa: F401
    tensorflow_equivalents,  # noqa: F401
)
from flow2onnx.readers.tflite.flatbuffer import blaming_damage, read_file
from flow2onnx.readers.tflite.model import source_model

__all__ = ["read_tflite"]


def read_tflite(
    path: Path,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    dequantize: bool = False,
    signature: str | None = None,
) -> SourceModel:
    """With `dequantize`, float16 weights and all quantized tensors, inputs and outputs too, are float32."""
    with blaming_damage(path):
        return source_model(path, read_file(path), inputs or (), outputs or (), dequantize, signature)
