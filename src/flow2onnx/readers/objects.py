"""Telling which reader takes an object in memory, for `flow2onnx.export`.

No framework is imported to find out. One that the caller has not imported cannot have made the object.
"""

import sys
from typing import Any

from flow2onnx.errors import UsageError
from flow2onnx.options import Source
from flow2onnx.source.graph import SourceModel


def serialized(model: Any) -> bytes | None:
    """Return the content that the model would have as a file, or None if it has to be traced.

    Bytes are that content already, as TensorFlow Lite's converter gives them.
    """
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if hasattr(model, "mlir_module_serialized"):  # a jax.export.Exported
        return bytes(model.serialize())
    message_type = getattr(getattr(model, "DESCRIPTOR", None), "name", None)
    if message_type == "ModelProto":
        raise UsageError("this is an ONNX model already: pass it to flow2onnx.optimize_model")
    return bytes(model.SerializeToString()) if message_type == "GraphDef" else None


def read_object(model: Any, input_signature: Any, source: Source) -> SourceModel:
    """Trace a Keras model or a function. `source` has the options for reading it, and no path."""
    from flow2onnx.readers.signatures_in_memory import refuse_bare_shapes

    if source.task:
        from flow2onnx.readers.keras.language_models import read_language_model

        if input_signature is not None:
            raise UsageError(f"the task {source.task} sets the inputs itself: leave out input_signature")
        return read_language_model(model)
    framework = _framework_of(model, input_signature)
    refuse_bare_shapes(input_signature, framework)
    is_keras = _is_keras_layer(model)
    if framework == "jax":
        from flow2onnx.readers.keras.jax_backend import read_keras_on_jax
        from flow2onnx.readers.stablehlo.reader import read_jax_function, with_chosen_interface

        if is_keras:
            whole = read_keras_on_jax(model, input_signature, output_keys=source.output_keys)
        else:
            whole = read_jax_function(model, input_signature)
        return with_chosen_interface(whole, source.inputs, source.outputs)

    from flow2onnx.readers.in_memory import read_function, read_keras_model
    from flow2onnx.readers.keras.hub_models import is_hub_model, read_hub_model

    if is_hub_model(model) or (is_keras and source.image_converter):
        return read_hub_model(model, input_signature, source.inputs, source.outputs, source.image_converter)
    if is_keras:
        return read_keras_model(model, input_signature, source.inputs, source.outputs, source.output_keys)
    if getattr(model, "signatures", None) and input_signature is None:  # as `tf.saved_model.load` gives it
        model = _signature_of(model, source.signature)
    return read_function(model, input_signature, source.inputs, source.outputs)


def _is_keras_layer(model: object) -> bool:
    modules = [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]
    return any(isinstance(model, module.layers.Layer) for module in modules)


def _framework_of(model: Any, input_signature: Any) -> str:
    """Return the framework that must trace the model: "tensorflow" or "jax".

    For a Keras model, that is Keras's backend. Otherwise it is the package that defines the model's class
    or, for a plain Python function, the class of a spec in its signature. If neither tells, and the caller
    has imported just one of the two frameworks, it is that one.
    """
    if _is_keras_layer(model):
        keras = sys.modules.get("keras")
        backend = (
            str(keras.backend.backend()) if keras and isinstance(model, keras.layers.Layer) else "tensorflow"
        )
        if backend not in ("tensorflow", "jax"):
            raise UsageError(
                f"Keras runs on {backend} here, which flow2onnx cannot trace: save the model as model.keras,"
                " and convert that file with the command `flow2onnx model.keras`"
            )
        return backend
    if not callable(model) and not hasattr(model, "signatures"):
        raise UsageError(f"a {type(model).__name__} is no model: pass a Keras model, a function or a path")
    for item in (model, getattr(model, "__self__", None), *_leaves(input_signature)):
        packages = {kind.__module__.partition(".")[0] for kind in type(item).__mro__}
        if "tensorflow" in packages:
            return "tensorflow"
        if packages & {"jax", "jaxlib", "flax"}:
            return "jax"
    imported = [name for name in ("tensorflow", "jax") if name in sys.modules]
    if len(imported) == 1:
        return imported[0]
    raise UsageError(
        "nothing tells whether this function is TensorFlow's or JAX's: wrap it in tf.function or in jax.jit"
    )


def _leaves(structure: Any) -> list[Any]:
    """Return what stands in nested lists, tuples and dicts."""
    if isinstance(structure, dict):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in _leaves(item)]
    return [structure]


def _signature_of(loaded: Any, wanted: str | None) -> Any:
    """Return one function of a loaded SavedModel: the wanted one, the only one, or the default."""
    names = list(loaded.signatures)
    name = wanted or (names[0] if len(names) == 1 else "serving_default")
    if name not in names:
        raise UsageError(
            f"the model has no signature {name!r}: choose one of {', '.join(names)} with signature_def,"
            " or pass the SavedModel's path to convert several"
        )
    return loaded.signatures[name]
