"""Reading a model on disk with the reader of its format. Each reader is imported on use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from flow2onnx.errors import UsageError
from flow2onnx.io_names import find_name, input_refs
from flow2onnx.options import Source
from flow2onnx.readers.defaults import apply_defaults
from flow2onnx.readers.detect import detect_format
from flow2onnx.readers.source import SourceModel
from flow2onnx.translate.plugins import load_plugins


def read(source: Source) -> SourceModel:
    """Plug-ins are loaded first, as a Keras file may need their layers."""
    format = source.format or detect_format(source.path)
    if format == "keras":
        _start_tensorflow(source.op_libraries)
    load_plugins(source.plugins)
    model = apply_defaults(_read_as(format, source), source.ignore_default, source.use_default)
    return replace(model, notes=[*model.notes, *_idle_options(format, source)])


def with_shapes(model: SourceModel, shapes: Mapping[str, Sequence[int | None] | None]) -> SourceModel:
    """The model with other shapes for some inputs. A dim of None or -1 is open."""
    inputs = {source.name: source for source in model.inputs}
    for spelling, dims in shapes.items():
        name = find_name(spelling, input_refs(model), "input")
        if dims is not None:
            shape = tuple(None if dim is None or dim < 0 else int(dim) for dim in dims)
            inputs[name] = replace(inputs[name], shape=shape)
    return replace(model, inputs=list(inputs.values()))


def _read_as(format: str, source: Source) -> SourceModel:
    path, inputs, outputs = source.path, source.inputs, source.outputs
    if format == "saved_model":
        from flow2onnx.readers.saved_model.reader import read_saved_model

        return read_saved_model(
            path, source.tags, source.signature, source.concrete_function, inputs, outputs
        )
    if format == "graphdef":
        from flow2onnx.readers.graphdef.reader import read_graph_def

        return read_graph_def(path, inputs, outputs)
    if format == "checkpoint":
        from flow2onnx.readers.checkpoint.reader import read_checkpoint

        return read_checkpoint(path, inputs, outputs)
    if format == "tflite":
        from flow2onnx.readers.tflite import read_tflite

        return read_tflite(path, inputs, outputs, source.dequantize, source.signature)
    if format == "tfjs":
        from flow2onnx.readers.tfjs import read_tfjs

        return read_tfjs(path, inputs, outputs)
    from flow2onnx.readers.keras.reader import read_keras_file

    return read_keras_file(path, inputs, outputs)


def _start_tensorflow(op_libraries: Sequence[str]) -> None:
    """Quietly, before a plug-in imports it with all its noise."""
    from flow2onnx.readers.frameworks import import_framework, reason_of

    tf = import_framework("tensorflow")
    for library in op_libraries:
        try:
            tf.load_op_library(library)
        except (OSError, RuntimeError, tf.errors.OpError) as error:
            raise UsageError(
                f"TensorFlow cannot load the op library {library}: {reason_of(error)}"
            ) from error


def _idle_options(format: str, source: Source) -> list[str]:
    options = [
        ("--tag", source.tags is not None, ["saved_model"]),
        ("--signature_def", source.signature is not None, ["saved_model", "tflite"]),
        ("--concrete_function", source.concrete_function is not None, ["saved_model"]),
        ("--dequantize", source.dequantize, ["tflite"]),
    ]
    return [
        f"{flag} has no effect on a model in the format {format}"
        for flag, is_given, formats in options
        if is_given and format not in formats
    ]
