"""Changing arrays, and the weights of an ONNX model, by a rounding error.

`compare/rounding_noise.py` measures with these how far rounding moves a source's outputs. The parent process
imports this module too, so `onnx` is imported only where it is used.
"""

from collections.abc import Iterator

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
    """Runs a model with each float weight `perturbed`, and without onnxruntime's optimizer.

    Loading a model takes longer than running it. So it is loaded once, and the arrays that the session reads
    its weights from are changed in place.
    """

    def __init__(self, model: SerializedModel) -> None:
        self._model = model
        self._weights = {name: array.copy() for name, array in _float_weights(model)}
        self._change = 0.0, 0  # the size and the seed with which they were last perturbed
        super().__init__(model, optimized=False, initializers=self._weights)

    def run_perturbed(self, feed: Arrays, size: float, seed: int) -> Arrays:
        """Return the outputs with each weight `perturbed` by `size`. Equal seeds give equal changes."""
        if (size, seed) != self._change:
            self._change, rng = (size, seed), np.random.default_rng(seed)
            for name, array in _float_weights(self._model):
                self._weights[name][...] = perturbed(array, size, rng) if size else array
        return self.run(feed)


def _float_weights(model: SerializedModel) -> Iterator[tuple[str, Array]]:
    """Yield the float initializers with their names.

    Vectors are included, because they are the only floats that a quantized model has.
    """
    import onnx

    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.size > _LARGEST_SETTING and has_fractions(array):
            yield tensor.name, array
