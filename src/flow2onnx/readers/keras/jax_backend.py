"""Reading a Keras model in memory while Keras runs on JAX: its call is exported as any JAX function is."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flow2onnx.readers import keras_interface
from flow2onnx.readers.stablehlo.original import JaxOriginal
from flow2onnx.readers.stablehlo.reader import read_pure_call
from flow2onnx.readers.stablehlo.variables import Write
from flow2onnx.source.graph import SourceModel


@dataclass(frozen=True)
class _InputSpec:
    """What `read_pure_call` needs to know of an input. A dim of None is dynamic."""

    shape: Any
    dtype: Any
    name: str | None


def read_keras_on_jax(model: Any, input_signature: Any, *, output_keys: bool) -> SourceModel:
    """Export a model as it predicts. Its inputs and outputs are named as on the TensorFlow backend."""
    import keras

    if input_signature is None:
        specs = keras_interface.own_specs(model, _InputSpec)
    else:
        given = input_signature if isinstance(input_signature, list | tuple) else [input_signature]
        specs = list(keras.tree.map_structure(_spec_of, given))
    keras_interface.check_count_of_specs(model, keras.tree.flatten(specs))
    if not model.built:  # Variables cannot be made while JAX traces, so a symbolic call makes them now.
        symbolic = keras.tree.map_structure(lambda spec: keras.KerasTensor(spec.shape, spec.dtype), specs)
        model(*keras_interface.arguments_of(model, symbolic, specs, keras.tree))
    names = None  # of the outputs, which `predict` finds while it is traced
    variables: dict[Hashable, Any] = {}  # each that the model has written, by its id

    class Scope(keras.StatelessScope):  # type: ignore[misc]
        """Catches every write. `stateless_call` would miss the state of a recurrent layer, which is not among
        the model's variables."""

        def add_update(self, update: tuple[Any, Any]) -> None:
            variables[id(update[0])] = update[0]
            super().add_update(update)

    def predict(values: Mapping[Hashable, Any], arrays: Sequence[Any]) -> tuple[Any, dict[Hashable, Write]]:
        """Call the model as a `PureCall`, without touching its variables, and note its outputs' names."""
        nonlocal names
        arguments = keras_interface.arguments_of(model, arrays, specs, keras.tree)
        with Scope([(variables[key], value) for key, value in values.items()]) as scope:
            results = model(*arguments, training=False)
        names = keras_interface.output_names(model, results, output_keys=output_keys)
        written = {key: (variables[key], new) for key, new in scope.state_mapping.items()}
        writes = {key: Write(variable.path, variable.value, new) for key, (variable, new) in written.items()}
        return [array for _, array in keras_interface.keyed_leaves(results)], writes

    read = read_pure_call(predict, specs, [f"input_{place}" for place in range(len(specs))])
    names = names or list(read.outputs)
    assert isinstance(read.original, JaxOriginal)
    original = replace(read.original, format="keras", outputs=names)
    return replace(read, outputs=dict(zip(names, read.outputs.values())), original=original)


def _spec_of(given: Any) -> _InputSpec:
    """Return the spec for an array, a `keras.InputSpec`, a Keras tensor, or a spec of JAX or TensorFlow."""
    dtype = getattr(given.dtype, "name", given.dtype) or "float32"
    return _InputSpec(tuple(given.shape), dtype, getattr(given, "name", None))
