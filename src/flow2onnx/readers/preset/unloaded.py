"""Finding the weights of a model that did not come from its files.

KerasHub builds a model with random weights, and then assigns those that it finds. It does not say which it
has left out, and such a model runs, and even verifies, with results that mean nothing. So we watch the
assignments.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from flow2onnx.readers import keras_interface
from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.tracing import trace


@contextmanager
def watching_assignments() -> Iterator[dict[int, Any]]:
    """Yield a dict that collects each variable of Keras that the block assigns, by its `id`."""
    variable_class = import_framework("keras").Variable
    assign = variable_class.assign
    assigned: dict[int, Any] = {}

    def recording_assign(variable: Any, value: Any) -> Any:
        assigned[id(variable)] = variable
        return assign(variable, value)

    with patch.object(variable_class, "assign", recording_assign):
        yield assigned


def unloaded_weights(model: Any, assigned: dict[int, Any], *, is_own_preset: bool) -> list[str]:
    """Return the path of each weight that the model uses but was never assigned, or of which it has a copy.

    KerasHub's own presets hold every weight. A foreign one holds only what was learned, and rightly lacks a
    table that a layer computes itself, such as one of positions.
    """
    expected = model.weights if is_own_preset else _learned_weights(model)
    unloaded = [weight for weight in expected if id(weight) not in assigned]
    used = _handles_in_use(model) if unloaded else set()
    return [weight.path for weight in unloaded if id(weight.value.handle) in used] + _copied_weights(model)


def _copied_weights(model: Any) -> list[str]:
    """Return the path of each matrix of which a functional model seems to hold a copy from before loading.

    A float constant among the arguments of its layers counts as a copy if it has the matrix's shape, or the
    transposed one. The values are not compared.

    An op on a variable alone is computed at once as the model is built, and its result becomes a constant.
    So a head such as `x @ transpose(embeddings)`, which Gemma 3n has, keeps the random values for good.
    """
    tf = import_framework("tensorflow")
    nodes = [node for nodes in getattr(model, "_nodes_by_depth", {}).values() for node in nodes]
    arguments = tf.nest.flatten([(node.arguments.args, node.arguments.kwargs) for node in nodes])
    shapes = [sorted(x.shape) for x in arguments if isinstance(x, tf.Tensor) and x.dtype.is_floating]
    return [weight.path for weight in model.weights if weight.ndim == 2 and sorted(weight.shape) in shapes]


def _learned_weights(model: Any) -> list[Any]:
    """Return the trainable weights of a model that was just built, and its batch statistics."""
    return [weight for weight in model.weights if weight.trainable or weight.name.startswith("moving_")]


def _handles_in_use(model: Any) -> set[int]:
    """Trace the model, and return the `id` of the handle of each variable that it reads as it predicts."""
    tf = import_framework("tensorflow")
    specs = keras_interface.own_specs(model, tf.TensorSpec)
    predict = lambda *args: model(*keras_interface.arguments_of(model, args, specs, tf.nest), training=False)
    return set(map(id, trace(predict, specs).captured_inputs))
