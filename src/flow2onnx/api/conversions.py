"""The conversions from Python.

`from_keras`, `from_function`, `from_graph_def` and `from_tflite` take the arguments and give the result of
tf2onnx's functions of those names. They spell out their parameters, so that a call with positional arguments
keeps working. The other functions give the same kind of result, and take their options only as keywords.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

from flow2onnx.api.keywords import ConversionKeywords, FilePath, Keywords, Shapes
from flow2onnx.api.running import Converted, ConvertedSignatures, run, run_signatures
from flow2onnx.options import Source
from flow2onnx.options.building import as_list
from flow2onnx.readers.signatures_in_memory import refuse_bare_shapes


def from_file(
    path: FilePath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    trust_code: bool = False,
    plugins: Sequence[str] | None = None,
    **keywords: Unpack[Keywords],
) -> Converted:
    """Convert a model on disk, in any format. Return `(model_proto, external_tensor_storage)`."""
    inputs, outputs, modules = _names(input_names), _names(output_names), as_list(plugins)
    source = Source(Path(path), inputs=inputs, outputs=outputs, plugins=modules, trust_code=trust_code)
    return run(source, **keywords)


@overload
def from_saved_model(path: FilePath, *, signature_def: str | None = None, **keywords: Any) -> Converted: ...
@overload
def from_saved_model(path: FilePath, *, signature_def: list[str], **keywords: Any) -> ConvertedSignatures: ...
def from_saved_model(  # type: ignore[misc]
    path: FilePath,
    *,
    tag: str | Sequence[str] | None = None,
    signature_def: str | list[str] | None = None,
    concrete_function: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    **keywords: Unpack[Keywords],
) -> Converted | ConvertedSignatures:
    """Convert a signature of a SavedModel. Return `(model_proto, external_tensor_storage)`.

    With a list of signatures, the first result is a dict of models by signature, which share their weights.
    """
    tags, inputs, outputs = _names(tag), _names(input_names), _names(output_names)
    source = Source(Path(path), "saved_model", tags, None, concrete_function, inputs, outputs)
    if signature_def is None or isinstance(signature_def, str):
        return run(replace(source, signature=signature_def), **keywords)
    return run_signatures(source, signature_def, **keywords)


def from_keras(
    model: Any,
    input_signature: Any = None,
    opset: int | None = None,
    custom_ops: Mapping[str, str] | None = None,
    custom_op_handlers: Any = None,
    custom_rewriter: Any = None,
    inputs_as_nchw: Sequence[str] | None = None,
    outputs_as_nchw: Sequence[str] | None = None,
    extra_opset: Sequence[Any] | None = None,
    shape_override: Shapes | None = None,
    target: Sequence[str] | None = None,
    large_model: bool = False,
    output_path: FilePath | None = None,
    optimizers: Any = None,
    **ours: Unpack[ConversionKeywords],
) -> Converted:
    """Convert a model of Keras 2 or 3. Return `(model_proto, external_tensor_storage)`.

    `input_signature` holds a `tf.TensorSpec` or an array for each input. A model that is built needs none.
    """
    from flow2onnx.readers.in_memory import read_keras_model

    refuse_bare_shapes(input_signature, "tensorflow")
    return run(read_keras_model(model, input_signature), **_keywords(locals()), **ours)


def from_function(
    function: Any,
    input_signature: Any = None,
    opset: int | None = None,
    custom_ops: Mapping[str, str] | None = None,
    custom_op_handlers: Any = None,
    custom_rewriter: Any = None,
    inputs_as_nchw: Sequence[str] | None = None,
    outputs_as_nchw: Sequence[str] | None = None,
    extra_opset: Sequence[Any] | None = None,
    shape_override: Shapes | None = None,
    target: Sequence[str] | None = None,
    large_model: bool = False,
    output_path: FilePath | None = None,
    **ours: Unpack[ConversionKeywords],
) -> Converted:
    """Trace and convert a `tf.function`. Return `(model_proto, external_tensor_storage)`."""
    from flow2onnx.readers.in_memory import read_function

    refuse_bare_shapes(input_signature, "tensorflow")
    return run(read_function(function, input_signature), **_keywords(locals()), **ours)


def from_graph_def(
    graph_def: Any,
    name: str | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    custom_ops: Mapping[str, str] | None = None,
    custom_op_handlers: Any = None,
    custom_rewriter: Any = None,
    inputs_as_nchw: Sequence[str] | None = None,
    outputs_as_nchw: Sequence[str] | None = None,
    extra_opset: Sequence[Any] | None = None,
    shape_override: Shapes | None = None,
    target: Sequence[str] | None = None,
    large_model: bool = False,
    tensors_to_rename: Mapping[str, str] | None = None,
    output_path: FilePath | None = None,
    **ours: Unpack[ConversionKeywords],
) -> Converted:
    """Convert a frozen GraphDef, or its bytes. Return `(model_proto, external_tensor_storage)`.

    `name` becomes the ONNX graph's. `tensors_to_rename` gives inputs and outputs new names.
    """
    from flow2onnx.readers.graphdef.reader import read_graph_def

    encoded = graph_def if isinstance(graph_def, bytes) else graph_def.SerializeToString()
    cut = {"inputs": _names(input_names), "outputs": _names(output_names)}
    source = replace(read_graph_def(encoded, **cut), reading_options=cut)
    return run(source, **_keywords(locals()), **ours)


def from_tflite(
    tflite_path: FilePath,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    custom_ops: Mapping[str, str] | None = None,
    custom_op_handlers: Any = None,
    custom_rewriter: Any = None,
    inputs_as_nchw: Sequence[str] | None = None,
    outputs_as_nchw: Sequence[str] | None = None,
    extra_opset: Sequence[Any] | None = None,
    shape_override: Shapes | None = None,
    target: Sequence[str] | None = None,
    large_model: bool = False,
    output_path: FilePath | None = None,
    *,
    dequantize: bool = False,
    **ours: Unpack[ConversionKeywords],
) -> Converted:
    """Convert a TensorFlow Lite file. Return `(model_proto, external_tensor_storage)`."""
    inputs, outputs = _names(input_names), _names(output_names)
    source = Source(Path(tflite_path), "tflite", inputs=inputs, outputs=outputs, dequantize=dequantize)
    return run(source, **_keywords(locals()), **ours)


def from_jax(function: Any, input_signature: Any, **keywords: Unpack[Keywords]) -> Converted:
    """Trace and convert a JAX function or a Flax NNX module. Return `(model_proto, external_tensor_storage)`.

    `input_signature` holds a `jax.ShapeDtypeStruct` or an array for each argument, or a pytree of them. The
    variables that a call of the module writes become state, and the module itself is left unchanged.
    """
    from flow2onnx.readers.stablehlo.reader import read_jax_function

    refuse_bare_shapes(input_signature, "jax")
    return run(read_jax_function(function, input_signature), **keywords)


def _names(given: str | Sequence[str] | None) -> list[str] | None:
    """Return names as a list. None stays None, which leaves the choice to the reader."""
    return None if given is None else as_list(given)


def _keywords(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out of a function's `locals()` the parameters that `run` takes as keywords."""
    return {name: value for name, value in variables.items() if name in Keywords.__annotations__}
