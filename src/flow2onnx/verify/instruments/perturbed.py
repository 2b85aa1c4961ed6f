"""Changing arrays, and the weights of an ONNX model, by a rounding error.

`compare/rounding_noise.py` measures with these how far rounding moves a source's outputs. The parent process
imports this module too, so `onnx` is imported only where it is used.
"""

import numpy as np

from flow2onnx.ir.dtypes import is_float
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.onnxruntime import Runner, SerializedModel

# A tensor of up to this size is not taken for a weight, since it may hold the scales of a Resize.
_LARGEST_SETTING = 8


def has_fractions(array: Array) -> bool:
    """Tell whether an array holds floats that are not all whole numbers.

    Only such an array is perturbed. Whole numbers may be ids or a mask, which have no rounding error.
    """
    return is_float(array.dtype) and bool((array != np.rint(array)).any())


def perturbed(array: Array, size: float, rng: np.random.Generator) -> Array:
    """Change each value by a random share of itself, with the standard deviation `size`."""
    return np.asarray(array * (1 + size * rng.standard_normal(array.shape, np.float32)), array.dtype)


class PerturbedRunner(Runner):
    """Runs a model with each float weight `perturbed` by `size`, and without onnxruntime's optimizer."""

    def __init__(self, model: SerializedModel, size: float, seed: int) -> None:
        super().__init__(model, optimized=False, initializers=_perturbed_weights(model, size, seed))


def _perturbed_weights(model: SerializedModel, size: float, seed: int) -> Arrays:
    """Return perturbed values for the float initializers, by name.

    Vectors are included, because they are the only floats that a quantized model has.
    """
    import onnx

    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    rng = np.random.default_rng(seed)
    weights = {}
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.size > _LARGEST_SETTING and has_fractions(array):
            weights[tensor.name] = perturbed(array, size, rng)
    return weights
