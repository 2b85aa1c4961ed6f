"""The source as something to run, with what a comparison must know about it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.readers.source import Ref, SourceModel, SourceNode
from flow2onnx.verify.compare.tolerances import BRAIN_FLOAT, FULL, HALF, QUANTIZED, Tolerance
from flow2onnx.verify.models import safety
from flow2onnx.verify.models.flat_graph import Inlined, inline
from flow2onnx.verify.models.tensorflow_graph import exported_program, original_program
from flow2onnx.verify.runners import Arrays, Run, tensorflow, tflite
from flow2onnx.verify.runners.child_process import PATIENCE_SECONDS, Child, Missing, RunError, as_run_error
from flow2onnx.verify.runners.tfjs import TfjsRunner
from flow2onnx.verify.samples.hints import find_hints
from flow2onnx.verify.samples.values import Spec

_LARGE_WEIGHTS = 2**20  # elements
_LARGE_INPUTS = 2**15
_QUICK_SECONDS = 60.0  # a small model that takes longer is in a loop without end


@dataclass
class Reference:
    """What is common to all runtimes. `graph` tells about the source, and need not be one that can run."""

    graph: Inlined
    specs: Sequence[Spec]
    tolerance: Tolerance
    name: str = ""
    run: Run = field(init=False)
    caveat: str = ""  # why even a match does not verify the file

    @cached_property
    def is_large(self) -> bool:
        values = (node.attrs.get("value") for node in self.graph.model.nodes.values())
        sizes = ([dim for dim in spec.shape or () if isinstance(dim, int)] for spec in self.specs)
        return (
            sum(value.size for value in values if isinstance(value, np.ndarray)) > _LARGE_WEIGHTS
            or sum(np.prod(dims, dtype=float) for dims in sizes) > _LARGE_INPUTS
        )

    @property
    def patience(self) -> float:
        return PATIENCE_SECONDS if self.is_large else _QUICK_SECONDS

    def environment(self, *, is_fast: bool = False) -> dict[str, str]:
        """For TensorFlow. Its oneDNN kernels invent a result for an image that is smaller than a window."""
        if self.find(_needs_onednn):
            return {"TF_ENABLE_ONEDNN_OPTS": "1"}
        return {} if is_fast else {"TF_ENABLE_ONEDNN_OPTS": "0"}

    def find(self, is_wanted: Callable[[SourceNode], bool], output: str | None = None) -> SourceNode | None:
        """Any such node, or one that `output` is computed from."""
        nodes = self.graph.model.nodes
        names = (
            nodes if output is None else sorted({ref.node for ref in self._upstream(output)} & nodes.keys())
        )
        return next((nodes[name] for name in names if is_wanted(nodes[name])), None)

    def depends_on_inputs(self, output: str) -> bool:
        fed = {spec.name for spec in self.specs}
        return any(i.name in fed and i.ref in self._upstream(output) for i in self.graph.model.inputs)

    def _upstream(self, output: str) -> set[Ref]:
        outputs = self.graph.model.outputs
        refs = [outputs[output]] if output in outputs else outputs.values()  # an item of a sequence is none
        return self.graph.upstream(refs)


def _needs_onednn(node: SourceNode) -> bool:
    """Whether TensorFlow's plain kernels cannot run the op, or misplace its windows."""
    attrs = node.attrs
    skips = "3D" in node.op and attrs.get("padding") == "SAME" and max(attrs.get("strides", [1])) > 2
    is_dilated_transpose = "BackpropInput" in node.op and max(attrs.get("dilations", [1])) > 1
    return skips or is_dilated_transpose or str(attrs.get("data_format")).startswith("NC")


def describe_source(source: SourceModel) -> Reference:
    graph, options = inline(source), source.provenance.options
    hints = find_hints(graph.model)
    fed = [i for i in source.inputs if i.name not in options.get("state", ())]
    specs = [Spec(i.name, i.dtype, i.shape, hints[i.name]) for i in fed]
    if options.get("quantized"):
        scales = {name: scale for name, (scale, _) in options["steps"].items()}
        return Reference(graph, specs, replace(QUANTIZED, scales=_input_steps(graph.model) | scales))
    types = {str(node.attrs.get(key)) for node in graph.model.nodes.values() for key in _computed_types(node)}
    types |= {str(spec.dtype) for spec in specs}
    return Reference(
        graph, specs, BRAIN_FLOAT if "bfloat16" in types else HALF if "float16" in types else FULL
    )


def _input_steps(source: SourceModel) -> dict[str, float]:
    """Of the float inputs that the model quantizes first."""
    quantizers = (node for node in source.nodes.values() if node.op == "TfliteQuantize")
    steps = {node.inputs[0]: float(node.attrs["scale"].max()) for node in quantizers}
    return {i.name: steps[i.ref] for i in source.inputs if i.ref in steps}


def _computed_types(node: SourceNode) -> Iterator[str]:
    """Weights that are only stored in half precision lose nothing more."""
    if node.op == "Cast":
        yield "DstT"
    elif node.op != "Identity":
        yield "T"


def library_of(source: SourceModel) -> Callable[[], object] | None:
    """What a child can load before it is told about the model."""
    if "run" in source.provenance.options or source.provenance.format == "tfjs":
        return None
    return tflite.library if source.provenance.format == "tflite" else tensorflow.library


def start(reference: Reference, source: SourceModel, child: Child, op_libraries: Sequence[str]) -> None:
    """Give `reference` the source's own runtime. If that fails, TensorFlow with the graph as read may do."""
    safety.refuse_unsafe(safety.all_nodes(source))
    reference.run = partial(child.call, "run", patience=reference.patience)
    provenance = source.provenance
    if provenance.format in ("tflite", "tfjs"):
        try:
            (_start_tflite if provenance.format == "tflite" else _start_tfjs)(reference, source, child)
            return
        except RunError as error:
            reference.caveat = (
                str(error) if isinstance(error, Missing) else f"{reference.name} fails: {error}"
            )
            if provenance.options.get("state") or provenance.options.get("quantized"):
                raise Missing(reference.caveat) from error
    reference.name = "Keras" if provenance.format == "keras" else "TensorFlow"
    if run := provenance.options.get("run"):
        reference.run = partial(_run_here, run, list(source.outputs))
        return
    try:
        is_own_graph = provenance.files and not reference.caveat
        program = (original_program(source) if is_own_graph else None) or exported_program(source)
        child.load(tensorflow.TensorFlowRunner, program, op_libraries)
    except (RunError, Flow2OnnxError) as error:
        if reference.caveat or isinstance(error, Missing | safety.Unsafe):
            raise Missing(reference.caveat or str(error)) from error
        raise RunError(f"TensorFlow cannot load the source: {error}") from error


def _run_here(run: Run, outputs: Sequence[str], feed: Arrays) -> Arrays:
    """A model in memory cannot go to another process."""
    from flow2onnx.readers.frameworks import quiet

    try:
        with quiet():
            results = run(feed)
    except Exception as error:
        raise as_run_error(error) from error
    return {name: results[name] for name in outputs}


def _start_tflite(reference: Reference, source: SourceModel, child: Child) -> None:
    reference.name, options = "TensorFlow Lite", source.provenance.options
    child.load(tflite.TfliteRunner, source.provenance.path, options)
    if options["dequantize"]:
        dtypes, steps = child.call("input_dtypes"), options["steps"]
        reference.specs = [
            replace(spec, grid=(*steps[spec.name], dtypes[spec.name])) if spec.name in steps else spec
            for spec in reference.specs
        ]


def _start_tfjs(reference: Reference, source: SourceModel, child: Child) -> None:
    reference.name, options = "TensorFlow.js", source.provenance.options
    inputs = options.get("inputs") or {i.name: i.name for i in source.inputs}
    outputs = options.get("outputs") or {name: name for name in source.outputs}
    child.load(TfjsRunner, source.provenance.path, options["layers"], inputs, outputs)
