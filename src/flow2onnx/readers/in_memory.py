"""Reading models in memory: a `tf.function`, or a model of Keras 2 or 3.

`tracing.py` turns either into a graph. This module knows how to call each kind, and what the user expects
its inputs and outputs to be called. The readers of Keras's files come here too, once Keras has built the
model.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from flow2onnx.errors import ModelError, UsageError
from flow2onnx.readers import keras_interface
from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.graphdef.interface import with_interface
from flow2onnx.readers.graphdef.nodes import TensorFlowGraph
from flow2onnx.readers.graphdef.state import load_state
from flow2onnx.readers.tracing import fed_tensors, read_concrete_function, specs_of, trace
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.interface import is_own_interface, narrowed, split_shape


def read_function(
    function: object,
    input_signature: object = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> SourceModel:
    """Trace and read a function.

    Its inputs are named after their specs or parameters. Its outputs are named after the keys of the dict
    that it returns, or else after their tensors.
    """
    specs = specs_of(input_signature)
    concrete = trace(function, specs)
    names = _parameter_names(concrete, specs or getattr(function, "input_signature", None) or ())
    keys = keras_interface.keys_of_flat_dict(concrete.structured_outputs)
    whole, graph = read_concrete_function(
        concrete, names, keys, format="graphdef", runtime_name="TensorFlow", with_shapes=bool(inputs)
    )
    return _chosen_part(whole, graph, inputs, outputs)


def read_keras_model(
    model: Any,
    input_signature: object = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    output_keys: bool = False,
    call: Callable[..., Any] | None = None,
) -> SourceModel:
    """Trace and read a Keras model as it predicts, that is with `training=False`.

    Its inputs and outputs have the names of their layers, or of the specs in `input_signature`. `inputs` and
    `outputs` choose among those, or cut the graph at inner tensors. With `output_keys`, the keys of a dict
    that the model returns name its outputs. `call` is traced in the model's place, with the same arguments.
    """
    tf = import_framework("tensorflow")
    if not hasattr(model, "get_build_config") and not hasattr(model, "layers"):
        raise UsageError(f"a {type(model).__name__} is no Keras model: convert it with from_function")
    specs = specs_of(input_signature) or keras_interface.own_specs(model, tf.TensorSpec)
    flat_specs = tf.nest.flatten(specs)
    keras_interface.check_count_of_specs(model, flat_specs)

    def predict(*args: Any) -> Any:
        arguments = keras_interface.arguments_of(model, args, specs, tf.nest)
        return call(*arguments) if call else model(*arguments, training=False)

    concrete = _trace_at_given_sizes_if_needed(predict, specs, inputs)
    names = [getattr(spec, "name", None) or "" for spec in flat_specs]  # a ragged or sparse spec has none
    whole, graph = read_concrete_function(
        concrete,
        names if all(names) else None,
        keras_interface.output_names(model, concrete.structured_outputs, output_keys=output_keys),
        format="keras",
        runtime_name="Keras",
        with_shapes=bool(inputs),
    )
    return _chosen_part(whole, graph, inputs, outputs)


def _trace_at_given_sizes_if_needed(function: Any, specs: list[Any], inputs: Sequence[str] | None) -> Any:
    """Trace a function with its specs, or if that fails, with the shapes that `inputs` gives them.

    A layer may declare dynamic dims, yet have Python code that needs their sizes, as in `if length > 512`.
    Keras calls it with real tensors, so that works in `predict`, but tracing needs fixed sizes.
    """
    tf = import_framework("tensorflow")
    shapes = {name.removesuffix(":0"): shape for name, shape in map(split_shape, inputs or ())}

    def with_given_shape(spec: Any) -> Any:
        shape = shapes.get(getattr(spec, "name", None) or "")
        if shape is None:
            return spec
        return tf.TensorSpec([dim if isinstance(dim, int) else None for dim in shape], spec.dtype, spec.name)

    given_specs = tf.nest.map_structure(with_given_shape, specs)
    if given_specs != specs:
        with suppress(ModelError):
            return trace(function, specs)
    try:
        return trace(function, given_specs)
    except ModelError as error:
        open_inputs = [
            f"{spec.name}[{','.join(str(-1 if dim is None else dim) for dim in spec.shape)}]"
            for spec in tf.nest.flatten(given_specs)
            if getattr(spec, "name", None) and spec.shape.rank and not spec.shape.is_fully_defined()
        ]
        if not open_inputs:
            raise
        raise ModelError(
            f"{error}: if its code needs fixed sizes, put them in place of -1 in"
            f" --inputs '{','.join(open_inputs)}'"
        ) from error


def _chosen_part(
    whole: SourceModel, graph: TensorFlowGraph, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> SourceModel:
    """Return a traced model with the inputs and outputs that the user names: its own, or inner tensors."""
    if is_own_interface(whole, inputs, outputs):
        return narrowed(load_state(whole), inputs, outputs)
    return load_state(with_interface(whole, graph, inputs, outputs))


def _parameter_names(concrete: Any, specs: Sequence[Any]) -> list[str] | None:
    """Return the names of a function's inputs, with the key in the name of each tensor in a dict.

    TensorFlow only numbers those. For `f(x)` with `x = {"ids": ..., "mask": ...}`, its placeholders are `x`
    and `x_1`, and the names here are `x_ids` and `x_mask`. Return None if the names would not be distinct.
    """
    placeholders = [tensor.op.name for tensor in fed_tensors(concrete)]
    names = []
    for placeholder, keys in zip(placeholders, _key_suffixes(specs, "")):
        unnumbered = re.sub(r"_\d+$", "", placeholder)
        # TensorFlow added the number only if the name also exists without it. In `f(input_1)` the user did.
        parameter = unnumbered if unnumbered in placeholders else placeholder
        names.append(parameter + keys if keys else placeholder)
    return names if len(set(names)) == len(placeholders) else None


def _key_suffixes(nest: Any, keys: str) -> list[str]:
    """Return for each spec in a nest the dict keys that lead to it, as in `_image_left`.

    A spec that has a name of its own gets the empty string, and so keeps that name.
    """
    if isinstance(nest, Mapping):
        return [suffix for key in sorted(nest) for suffix in _key_suffixes(nest[key], f"{keys}_{key}")]
    if isinstance(nest, list | tuple):
        return [suffix for item in nest for suffix in _key_suffixes(item, keys)]
    if not isinstance(nest, import_framework("tensorflow").TensorSpec):
        return []
    return ["" if nest.name else keys]
