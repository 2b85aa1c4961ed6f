"""Reading a model on disk, with the reader of its format and the flags that say which part to read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from flow2onnx.errors import UsageError
from flow2onnx.options import Source
from flow2onnx.options.building import Request, build_source
from flow2onnx.readers.detection import detect_format, format_of
from flow2onnx.readers.formats import FORMATS
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.interface import UnknownNameError, UserShapes, split_shape
from flow2onnx.source.passes import settle_inputs
from flow2onnx.translate.plugins import load_plugins

_EVERY_SIGNATURE = "all"


def read(source: Source) -> SourceModel:
    """Read the model, and note each flag that means nothing to its format.

    Plug-ins are loaded first, because a Keras file may need their layers.
    """
    with format_of(source) as format:
        if source.task and not format.takes("task"):
            raise UsageError(
                f"--task {source.task} needs a model of KerasHub, as a preset or a Keras file, and this is a"
                f" {format.title}: leave out --task"
            )
        # `export` sets this by default. Where the format ignores it, it must not be recorded in the file.
        if not format.takes("output_keys"):
            source = replace(source, output_keys=False)
        if format.runs_tensorflow:
            _start_tensorflow(source.op_libraries)
        load_plugins(source.plugins)
        model = format.read(source)
    model = settle_inputs(model, ignore_default=source.ignore_default, use_default=source.use_default)
    ignored = format.ignored_flags(source)
    idle = [f"{flag} has no effect on a model in the format {format.name}" for flag in ignored]
    return replace(model, notes=[*model.notes, *idle], reading_options=reading_options(source))


def read_in_memory(model: object, input_signature: object, request: Request) -> SourceModel:
    """Read a Keras model or a function, with those keywords of the request that apply to one."""
    from flow2onnx.readers.objects import read_object

    source = build_source("", None, request)
    load_plugins(source.plugins)
    traced = read_object(model, input_signature, source)
    traced = settle_inputs(traced, ignore_default=source.ignore_default, use_default=source.use_default)
    return replace(traced, reading_options=reading_options(source))


def reading_options(source: Source) -> dict[str, object]:
    """Return what decides which part of a model is read, by keyword, for the file to record.

    The signature has a metadata key of its own. The paths of the model and of plug-ins are never recorded.
    """
    return {
        "tag": source.tags,
        "concrete_function": source.concrete_function,
        "inputs": source.inputs,
        "outputs": source.outputs,
        "ignore_default": source.ignore_default,
        "use_default": source.use_default,
        "dequantize": source.dequantize,
        "output_keys": source.output_keys,
        "image_converter": source.image_converter,
        "task": source.task,
    }


def with_user_shapes(model: SourceModel, shapes: UserShapes | None) -> SourceModel:
    """Return the model with the input shapes of the keyword `shape_override`, and with a record of them."""
    model = settle_inputs(model, shapes=shapes)
    recorded = {name: list(dims) for name, dims in (shapes or {}).items() if dims is not None}
    return replace(model, reading_options={**model.reading_options, "shape_override": recorded})


def read_signatures(source: Source) -> dict[str, SourceModel]:
    """Read each signature that `source.signature` lists with commas, or each one for "all".

    Return the models by the signatures' names. Where it names one or none, the result holds just one model.
    """
    format = FORMATS[source.format or detect_format(source.path)]
    source = replace(source, format=format.name)
    names = list(dict.fromkeys(name.strip() for name in (source.signature or "").split(",") if name.strip()))
    if format.takes("signature") and (len(names) > 1 or names == [_EVERY_SIGNATURE]):
        known = list(format.outline(source).signatures)
        if source.signature not in known:  # a signature's own name may be "all", or hold a comma
            names = known if names == [_EVERY_SIGNATURE] else names
            if len(names) > 1:
                return read_each_signature(source, names)
            source = replace(source, signature=names[0] if names else None)
    return {source.signature or "": read(source)}


def read_each_signature(source: Source, signatures: Sequence[str]) -> dict[str, SourceModel]:
    """Read several signatures. A name in `--inputs` or `--outputs` goes to each that has such a tensor."""
    models = {}
    refusals: dict[tuple[str, str], list[UnknownNameError]] = defaultdict(list)
    for signature in signatures:
        own = replace(source, signature=signature)
        while signature not in models:
            try:
                models[signature] = read(own)
            except UnknownNameError as error:
                refusals[error.role, error.name].append(error)
                own = _without_tensor(own, error)
    for errors in refusals.values():
        if len(errors) == len(signatures):
            raise errors[0]
    return models


def _without_tensor(source: Source, unknown: UnknownNameError) -> Source:
    """Return the source without the input or output that one of its signatures turned out to lack."""
    given = (source.inputs if unknown.role == "input" else source.outputs) or ()
    rest = [text for text in given if unknown.name not in (text, split_shape(text)[0])]
    if len(rest) == len(given):
        raise unknown
    if unknown.role == "input":
        return replace(source, inputs=rest or None)
    return replace(source, outputs=rest or None)


def _start_tensorflow(op_libraries: Sequence[str]) -> None:
    """Import TensorFlow with its logs turned off, and load the user's libraries of custom ops into it.

    This comes before the plug-ins, which would import TensorFlow with all its logs.
    """
    from flow2onnx.readers.frameworks import import_framework, reason_of

    tf = import_framework("tensorflow")
    for library in op_libraries:
        try:
            tf.load_op_library(library)
        except (OSError, RuntimeError, tf.errors.OpError) as error:
            raise UsageError(
                f"TensorFlow cannot load the op library {library}: {reason_of(error)}"
            ) from error
