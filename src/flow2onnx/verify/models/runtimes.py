"""Starting the reference: from a source's `Original` to a `Reference.run` that works.

The original says which runtime runs it, so this module has no table of formats. It knows only three cases:
the original names a runtime, it is a job for TensorFlow, or it is an ONNX file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.runtimes import Arrays, QuantizedArray, successive_feeds, tensorflow
from flow2onnx.runtimes.child_process import Child, ChildRunner
from flow2onnx.runtimes.errors import Missing, RunError
from flow2onnx.runtimes.onnxruntime import SerializedModel
from flow2onnx.runtimes.tensorflow import loaded_model as loaded_model_runtime
from flow2onnx.source.graph import Quantization, SourceModel
from flow2onnx.source.original import SourceRuntime
from flow2onnx.verify.instruments import QUANTIZED_TENSORS
from flow2onnx.verify.models import safety
from flow2onnx.verify.models.onnx_original import onnx_original
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.models.tensorflow import start as in_tensorflow
from flow2onnx.verify.models.tensorflow.op_libraries import loaded_op_libraries, text_op_libraries
from flow2onnx.verify.samples.spec import InputSpec


@dataclass(frozen=True)
class ReferenceRuntime:
    """The way in which one source is started."""

    start: Callable[[Reference, SourceModel, Child], None]  # sets the reference's `name` and `run`
    preload: Callable[[], object] | None  # what the child imports before it is told of the model


def runtime_for(source: SourceModel) -> ReferenceRuntime:
    """Choose how a source is run as the reference."""
    own = None if source.runs_only_as_read else source.original.runtime()
    if own is None and in_tensorflow.needs_loading(source):
        return ReferenceRuntime(in_tensorflow.start_loaded_model, loaded_model_runtime.library)
    if own is None:
        return ReferenceRuntime(in_tensorflow.start_session, tensorflow.library)
    if (model := onnx_original(source)) is not None:
        return ReferenceRuntime(partial(_start_onnx, model, own), own.library)
    return ReferenceRuntime(partial(_start_or_fall_back, own), own.library)


def start(reference: Reference, source: SourceModel, child: Child) -> None:
    """Load the source in `child`, so that `reference.run` works. Raises `RunError` with the reason if not."""
    safety.refuse_unsafe(safety.all_nodes(source))
    own_libraries = reference.op_libraries or loaded_op_libraries(source)
    reference.op_libraries = [*own_libraries, *text_op_libraries(source)]
    runtime_for(source).start(reference, source, child)


def _start_own(runtime: SourceRuntime, reference: Reference, source: SourceModel, child: Child) -> None:
    """Open the original in the runtime that it names."""
    reference.name = runtime.name
    runner = child.open(runtime.runner, *runtime.arguments, limits=reference.limits)
    reference.run = partial(_run_with_state, runner, reference) if source.states else runner.run
    if runtime.has_variables:
        reference.run = partial(_run_with_variables, runner, reference)
    if runtime.shows_quantized_tensors:
        reference.quantized_tensors = partial(runner.call, "quantized_tensors")
    if source.quantization and source.quantization.is_dequantized:
        reference.specs = [_in_whole_steps(spec, source.quantization) for spec in reference.specs]


def _run_with_state(runner: ChildRunner, reference: Reference, feed: Arrays) -> Arrays:
    """Run a sample as a sequence of calls. Each gets other values, but the same constants."""
    feeds = [reference.source_feed(each) for each in successive_feeds(feed)]
    outputs: Arrays = runner.call("run_sequence", feeds)
    return outputs


def _run_with_variables(runner: ChildRunner, reference: Reference, feed: Arrays) -> Arrays:
    """Run a sample as a sequence of calls, and give the state after it too, under the file's names."""
    outputs = _run_with_state(runner, reference, feed)
    values: Arrays = runner.call("variables")
    return outputs | {
        state.next_name: values[state.variable.nodes[0].name] for state in reference.states if state.variable
    }


def _in_whole_steps(spec: InputSpec, quantization: Quantization) -> InputSpec:
    """Limit a dequantized input to the floats that its integers can stand for.

    The original still takes those integers, so it would round any other value, and the file would not.
    """
    parameters = quantization.parameters.get(spec.name)
    return spec if parameters is None else replace(spec, quantization=parameters)


def _start_or_fall_back(
    runtime: SourceRuntime, reference: Reference, source: SourceModel, child: Child
) -> None:
    """Open the original in its own runtime. If that is missing or fails, TensorFlow may stand in for it.

    TensorFlow then runs the graph as flow2onnx has read it. A match says nothing about that reading, so the
    reference gets a caveat, and the file counts as not verified. TensorFlow has no ops for the state or the
    quantization that a reader has made, so it cannot stand in for a model with either.
    """
    try:
        _start_own(runtime, reference, source, child)
    except RunError as error:
        if not runtime.falls_back:
            raise
        reference.caveat = str(error) if isinstance(error, Missing) else f"{runtime.name} fails: {error}"
        if source.states or source.quantization:
            raise Missing(reference.caveat) from error
        try:
            in_tensorflow.start_as_stand_in(reference, source, child)
        except (RunError, Flow2OnnxError):
            raise Missing(reference.caveat) from error


def _start_onnx(
    model: SerializedModel, runtime: SourceRuntime, reference: Reference, source: SourceModel, child: Child
) -> None:
    """Open an ONNX file as the reference. Its quantized tensors come from a copy that gives them all."""
    try:
        _start_own(runtime, reference, source, child)
    except RunError as error:
        raise RunError(f"onnxruntime cannot load the original: {error}") from error

    def quantized_tensors(feed: Arrays) -> dict[str, QuantizedArray]:
        with Child() as other_child:
            instrumented = other_child.open(QUANTIZED_TENSORS, model, limits=reference.limits)
            return dict(instrumented.call("run", feed))

    if source.quantization:
        reference.quantized_tensors = quantized_tensors
