"""Random weights that behave like trained ones."""

import keras
import numpy as np

_KERNEL_SCALE = 0.5  # With the noise added to an unscaled kernel, values would grow from layer to layer.


def stir(model: keras.Model) -> None:
    """Add noise to the trainable weights and draw random batch statistics, so that each affects the outputs.

    Fresh weights hide faults. Biases are 0 and scales are 1, so it would not show if one were dropped.
    Kernels are so small that attention is flat, and positions and masks hardly count.
    """
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        value = np.asarray(weight) * (1 if weight.ndim < 2 else _KERNEL_SCALE)
        weight.assign(value + (rng.standard_normal(value.shape) * _spread(value.shape)).astype(value.dtype))
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            layer.moving_mean.assign(rng.normal(0, 0.1, layer.moving_mean.shape))
            layer.moving_variance.assign(rng.uniform(1, 2, layer.moving_variance.shape))


def _spread(shape: tuple[int, ...]) -> float:
    """Return the spread of noise at which a layer's outputs are about as large as its inputs."""
    if len(shape) < 2:
        return 0.1
    is_convolution = len(shape) > 3
    inputs = np.prod(shape[:-1]) if is_convolution else shape[0]
    return 0.8 / np.sqrt(max(inputs, 16))
