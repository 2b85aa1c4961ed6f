"""TensorFlow Lite models: each operator becomes the TensorFlow ops that compute the same."""

# Importing these fills the tables of operators.
from flow2onnx.readers.tflite import (
    arrays,
    control,
    custom,
    layers,
    recurrent,
    stablehlo,
    tensorflow_equivalents,
)

__all__ = ["arrays", "control", "custom", "layers", "recurrent", "stablehlo", "tensorflow_equivalents"]
