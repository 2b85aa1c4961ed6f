"""How a Keras model is called, and what its inputs and outputs are named, on any backend of Keras.

Keras takes and gives *nests*: tensors in lists, tuples and dicts. The functions here get the module that
handles nests as `nest`, which is `tf.nest` or `keras.tree`, so that the JAX backend needs no TensorFlow.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flow2onnx.errors import UsageError

# Makes the framework's spec of one input, from its shape, its element type and perhaps its name.
MakeSpec = Callable[[Sequence[int | None], Any, str | None], Any]


def _layer_name(tensor: Any) -> str:
    """Return the name of the layer that has made a symbolic tensor of Keras."""
    return str(tensor._keras_history[0].name)


def own_specs(model: Any, make_spec: MakeSpec) -> list[Any]:
    """Return the specs of the inputs that a Keras model says it takes.

    A functional or sequential model has symbolic inputs. A subclassed one knows only what it was called or
    built with: Keras 2 records the specs, and Keras 3 a shape, whose first dim is taken for the batch.
    """
    if getattr(model, "inputs", None):
        return [make_spec(tensor.shape, tensor.dtype, _layer_name(tensor)) for tensor in model.inputs]
    if hasattr(model, "save_spec") and (recorded := model.save_spec()):
        positional, _ = recorded
        return list(positional)
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape and all(size is None or isinstance(size, int) for size in shape):
        return [make_spec([None, *shape[1:]], getattr(model, "input_dtype", None) or "float32", None)]
    raise UsageError("the model does not say what its inputs are: pass input_signature")


def check_count_of_specs(model: Any, flat_specs: Sequence[Any]) -> None:
    """Refuse a signature with more or fewer specs than a functional or sequential model has inputs."""
    own_inputs = getattr(model, "inputs", None)
    if own_inputs and len(flat_specs) != len(own_inputs):
        raise UsageError(f"the model has {len(own_inputs)} inputs, but input_signature has {len(flat_specs)}")


def arguments_of(model: Any, tensors: Sequence[Any], specs: Sequence[Any], nest: Any) -> Sequence[Any]:
    """Arrange the traced tensors as the arguments that a Keras model is called with.

    A signature may list two specs for a model that takes one list or dict of two tensors. A single nest is
    passed on as it is, since the user has arranged it already.
    """
    if len(tensors) == 1 and nest.is_nested(tensors[0]):
        return tensors
    if getattr(model, "inputs", None):
        return [_nested_as_inputs(model, tensors, specs, nest)]
    parameters = inspect.signature(model.call).parameters
    positional = [name for name in parameters if name not in ("training", "mask", "kwargs")]
    has_parameter_for_each = len(tensors) == 1 or len(positional) >= len(tensors)
    return tensors if has_parameter_for_each else [list(tensors)]


def nested_inputs(model: Any) -> Any:
    """Return the symbolic inputs of a functional or sequential model, nested as it takes them."""
    return model.inputs[0] if _is_sequential(model) and len(model.inputs) == 1 else model.input


def _is_sequential(model: Any) -> bool:
    """Tell whether the model is a `Sequential`, of Keras 2 or of Keras 3."""
    return any(kind.__name__ == "Sequential" for kind in type(model).__mro__)


def _nested_as_inputs(model: Any, tensors: Sequence[Any], specs: Sequence[Any], nest: Any) -> Any:
    """Put tensors into the structure of a model's symbolic inputs: by name for a dict, or else in order."""
    expected = nested_inputs(model)
    names = [getattr(spec, "name", None) for spec in nest.flatten(specs)]
    if isinstance(expected, Mapping) and set(names) == set(expected):
        return dict(zip(names, nest.flatten(tensors)))
    # The tensors are in the order of `model.inputs`, and `nest` may flatten an OrderedDict in another.
    by_input = dict(zip(map(id, model.inputs), nest.flatten(tensors)))
    return nest.map_structure(lambda symbolic: by_input[id(symbolic)], expected)


def output_names(model: Any, results: Any, *, output_keys: bool) -> list[str] | None:
    """Return a name for each tensor in a model's `results`, or None to keep the tensors' own names.

    With `output_keys`, a dict's keys are the names. Otherwise a functional or sequential model's outputs are
    named after their layers, and further outputs of one layer get numbers: `lstm`, `lstm_1`, `lstm_2`. If a
    subclassed model returns a flat dict, its keys are the names. If it returns anything else, the names are
    `output_1`, `output_2` and so on in Keras 2, and the result is None in Keras 3.
    """
    keys = [key for key, _ in keyed_leaves(results)]
    if output_keys and isinstance(results, Mapping) and len(set(keys)) == len(keys):
        return keys
    if getattr(model, "inputs", None) and len(model.outputs) == len(keys):
        names: list[str] = []
        for layer in getattr(model, "output_names", None) or map(_layer_name, model.outputs):
            spellings = [layer, *(f"{layer}_{number}" for number in range(1, len(names) + 1))]
            names.append(next(name for name in spellings if name not in names))
        return _in_order_of_keys(model, names) if len(names) > 1 else names
    if flat_keys := keys_of_flat_dict(results):
        return flat_keys
    is_keras_2 = hasattr(model, "save_spec")
    return [f"output_{index + 1}" for index in range(len(keys))] if is_keras_2 else None


def _in_order_of_keys(model: Any, names: list[str]) -> list[str]:
    """Bring the names of `model.outputs` into the order of `keyed_leaves`, in which the results are traced.

    The two differ for an OrderedDict, which Keras 3 flattens in its own order and not by its sorted keys.
    """
    if _is_sequential(model):  # a sequential model's outputs are those of its last layer
        return names
    unused = list(zip(model.outputs, names))
    ordered = []
    for _, tensor in keyed_leaves(model.output):
        index = next((index for index, (output, _) in enumerate(unused) if output is tensor), 0)
        ordered.append(unused.pop(index)[1])
    return ordered


def keys_of_flat_dict(results: Any) -> list[str] | None:
    """Return the keys of a dict of tensors, sorted as the frameworks flatten it. Any other nest has none."""
    if isinstance(results, Mapping) and all(hasattr(item, "dtype") for item in results.values()):
        return [str(key) for key in sorted(results)]
    return None


def keyed_leaves(results: Any, path: str = "") -> list[tuple[str, Any]]:
    """Return each tensor of a nest with the keys that lead to it, in the order in which it is flattened.

    `{"score": s, "boxes": [a, b]}` gives the names `boxes_0`, `boxes_1` and `score`.
    """
    if isinstance(results, Mapping):
        items = [(key, results[key]) for key in sorted(results)]
    elif isinstance(results, list | tuple):
        items = list(enumerate(results))
    else:
        return [] if results is None else [(path, results)]
    prefix = f"{path}_" if path else ""
    return [leaf for key, item in items for leaf in keyed_leaves(item, f"{prefix}{key}")]
