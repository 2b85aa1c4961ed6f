"""What `flow2onnx inspect` finds out: what a model holds, and all that keeps it from converting.

It first takes the outline of the file, which is cheap and works even for a model that cannot be read. Then it
reads the model, and takes it through the stages that can refuse it. No file is kept, and the model is not
run.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from flow2onnx.builder.constants import element_count
from flow2onnx.errors import Flow2OnnxError, InternalError, UnsupportedError, UsageError
from flow2onnx.optimizer import passes_for
from flow2onnx.options import Options, Source
from flow2onnx.pipeline import stages
from flow2onnx.pipeline.attempts import next_options, until_it_fits, with_first_opset
from flow2onnx.pipeline.bundle import Bundle, Part, SingleFile
from flow2onnx.pipeline.jobs import Conversion, Optimization
from flow2onnx.pipeline.load import read
from flow2onnx.pipeline.report import ReportedTensor, describe_interface
from flow2onnx.pipeline.stages import run_stages
from flow2onnx.readers.detection import format_of
from flow2onnx.readers.outline import Outline, Problem, SignatureOutline, TensorOutline
from flow2onnx.readers.signatures import signature_of
from flow2onnx.readers.stablehlo import with_stablehlo
from flow2onnx.source.graph import DType, Ref, SourceModel
from flow2onnx.source.inner_tensors import InnerTensors
from flow2onnx.targets.served import BeyondReleases
from flow2onnx.translate.plugins import load_plugins
from flow2onnx.translate.problems import NO_HANDLER, Refusal
from flow2onnx.translate.registry import handler_for, registered_ops
from flow2onnx.writer.atomic_files import Staging
from flow2onnx.writer.known_ranks import rank_request

# These need no handlers, since a pass rewrites them before the translation.
_V1_CONTROL_FLOW = ("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch")


@dataclass
class Inspection:
    """All that is found out about a model. A field that could not be found out keeps its default."""

    format: str
    files: Sequence[Path]
    signatures: Mapping[str, SignatureOutline]  # all that the file has
    interface: SignatureOutline  # the inputs and outputs of the part that is inspected
    ops: Mapping[str, int]  # how often that part has each op
    notes: list[str]
    problems: list[Problem] = field(default_factory=list)  # what a conversion would refuse
    signature: str | None = None  # the one that is inspected
    weights: int | None = None  # how many numbers its constants and variables hold
    opset: int | None = None  # at which it was translated
    tensors: Sequence[str] = ()  # the nodes at which `--inputs` and `--outputs` can cut it
    producer: str | None = None  # what wrote an ONNX file, with its version
    metadata: Mapping[str, str] = field(default_factory=dict)  # of an ONNX file
    is_complete: bool = True  # False if Keras would have to build the model for all problems to show


def inspect_model(source: Source, options: Options) -> Inspection:
    """Inspect a model as a conversion with these options would see it, or an ONNX file as `optimize` does."""
    if source.format is None and source.path.suffix.lower() == ".onnx":
        return _inspect_onnx(source, options)
    with format_of(source) as format:
        outline = format.outline(source)
    found = Inspection(
        format.name, outline.files, outline.signatures, outline.interface, outline.ops, [*outline.notes]
    )
    if outline.needs_keras and not _needs_the_ops(source, options):
        found.notes.append(
            "its ops show only once Keras has built it, as with --plugin, --trust-code or --target"
        )
        return replace(found, problems=list(outline.problems), is_complete=False)

    if outline.signatures and source.concrete_function is None:
        found.signature = source.signature or _default_signature(outline)
        found.interface = outline.signatures.get(found.signature, found.interface)
    has_flags = _has_flags(source)
    source = replace(source, format=format.name, signature=found.signature or source.signature)
    try:
        model = read(source)
    except (UnsupportedError, UsageError) as error:
        if isinstance(error, UsageError) and has_flags:
            raise  # the fault may lie with the flags, and not with the model
        # The reader stops at its first problem, while the outline lists all. But the outline knows
        # nothing of the code that --plugin or --trust-code bring.
        is_outline_better = outline.problems and not (source.plugins or source.trust_code)
        found.problems += outline.problems if is_outline_better else [Problem(None, None, str(error))]
        return found
    _describe_source(found, model, outline)
    _try_conversion(found, source, model, with_first_opset(options))
    return found


def _inspect_onnx(source: Source, options: Options) -> Inspection:
    """Describe an ONNX file, with what it says about itself. Only a target can put obstacles in its way."""
    load_plugins(source.plugins)
    job = Optimization(source.path, options, None)
    part = Part.of(job)
    run_stages(Bundle([part]), last=stages.translate)
    model = part.builder.model
    inputs, outputs = describe_interface(model)
    interface = SignatureOutline(_outlines(inputs), _outlines(outputs))
    found = Inspection(job.format, job.files, {}, interface, job.ops_before or {}, [], opset=model.opset)
    found.weights = sum(map(element_count, model.graph.constants()))
    found.producer = job.producer
    found.metadata = dict(model.metadata)
    if _has_target(options):
        try:
            _finish_without_keeping(part)
        except BeyondReleases as error:
            return _inspect_onnx(source, options.leaving_out(error.releases))
        except Refusal as refusal:
            found.problems += [Problem(each.op, each.node, str(each.error)) for each in refusal.obstacles]
        except UnsupportedError as error:
            found.problems.append(Problem(None, None, str(error)))
    return found


def _needs_the_ops(source: Source, options: Options) -> bool:
    """Tell whether a flag makes it worth the seconds that Keras takes to build a model and show its ops."""
    flags = source.plugins, source.trust_code, source.inputs, source.outputs, source.task
    return any(flags) or _has_target(options)


def _has_target(options: Options) -> bool:
    return bool(options.targets or options.max_rank)


def _has_flags(source: Source) -> bool:
    """Tell whether the user has said anything about how to read the model, beside its path and format."""
    is_any_set = any(value for key, value in vars(source).items() if key not in ("path", "format"))
    return is_any_set or source.concrete_function is not None


def _default_signature(outline: Outline) -> str:
    return "serving_default" if "serving_default" in outline.signatures else next(iter(outline.signatures))


def _describe_source(found: Inspection, model: SourceModel, outline: Outline) -> None:
    """Replace what the outline told with what the model shows now that it is read."""
    opened = with_stablehlo(model, handler_for)  # so that the ops inside StableHLO modules count
    graphs = [opened.nodes, *(function.nodes for function in opened.functions.values())]
    nodes = [node for graph in graphs for node in graph.values()]
    values = [node.attrs.get("value") for node in nodes]
    # An array that several nodes share counts once.
    arrays = {id(value): value for value in values if isinstance(value, np.ndarray)}
    inputs = [TensorOutline(given.name, given.dtype, given.shape) for given in opened.inputs]
    outputs = [
        TensorOutline(name, _dtype_of(model, ref), model.output_shapes.get(name))
        for name, ref in model.outputs.items()
    ]
    found.files = model.original.files
    found.interface = SignatureOutline(inputs, outputs)
    found.ops = outline.ops if outline.has_own_ops else Counter(node.op for node in nodes)
    found.weights = sum(array.size for array in arrays.values())
    # Where a format has ops of its own, the nodes as we read them have names that the user has never seen.
    if outline.needs_keras or not outline.has_own_ops:
        found.tensors = _places_to_cut(model)


def _places_to_cut(model: SourceModel) -> list[str]:
    """Return the shortest name of each node that computes a tensor, also inside functions."""
    inner = InnerTensors(model.nodes, model.functions)
    names = (*model.nodes, *inner.origins)
    return [inner.shortest(name) for name in names if inner.nodes[name].op not in ("NoOp", "Const")]


def _dtype_of(model: SourceModel, ref: Ref) -> DType | None:
    """Return a tensor's element type by the signature of its op, or None if that does not tell."""
    node = model.nodes.get(ref.node)
    signature = signature_of(node.op) if node else None
    dtypes = signature.output_dtypes(node.attrs) if node and signature else []
    return dtypes[ref.output] if ref.output < len(dtypes) else None


def _try_conversion(found: Inspection, source: Source, model: SourceModel, options: Options) -> None:
    """Add to `found` all that a conversion with these options would refuse, or else the file's interface."""
    translated = None
    try:
        part = Part.of(job := _conversion_of(model, replace(options, advise=False, explain=False)))
        options = job.options
        run_stages(Bundle([part]), last=stages.translate)
        translated = part.builder.model
        _finish_without_keeping(part)
    except InternalError:
        raise
    except Flow2OnnxError as error:
        if better := next_options(options, error):
            _try_conversion(found, source, model, better)
            return
        found.problems += _problems_of(error, model, options)
        if translated is None and isinstance(error, Refusal) and _has_target(options):
            found.problems += _refused_by_target(source, model, options, found.problems)
    else:
        inputs, outputs = describe_interface(translated)
        found.interface = SignatureOutline(_outlines(inputs), _outlines(outputs))
    if unknown_ranks := [given.name for given in model.inputs if given.shape is None]:
        found.problems.insert(0, Problem(None, None, rank_request("input", unknown_ranks)))
    found.opset = options.opset
    found.notes += translated.notes if translated else model.notes


def _conversion_of(model: SourceModel, options: Options) -> Conversion:
    """Return the job that would convert the model, without verification."""
    if model.language_model is None:
        return Conversion(model, options, None)
    from flow2onnx.pipeline.generation_job import TextGeneration
    from flow2onnx.pipeline.generation_runs import with_opset_of_step

    return TextGeneration(model, with_opset_of_step(options), None)


def _outlines(tensors: Sequence[ReportedTensor]) -> list[TensorOutline]:
    return [TensorOutline(t.name, t.dtype, None if t.shape is None else tuple(t.shape)) for t in tensors]


def _finish_without_keeping(part: Part) -> None:
    """Take a translated part through each later stage that can refuse it without running the model."""
    bundle = Bundle([part])
    last = stages.check if part.target.runners else stages.validate  # those runtimes load only from a file
    with TemporaryDirectory(prefix="flow2onnx-") as folder:
        bundle.destination = SingleFile(Staging(Path(folder, "model.onnx"), Path(folder), ()))
        run_stages(bundle, first=stages.optimize, last=last, skip=[stages.lower_precision])


def _refused_by_target(
    source: Source, model: SourceModel, options: Options, known: Sequence[Problem]
) -> list[Problem]:
    """Find what the target would refuse, in a model whose translation already fails on the `known` problems.

    The model is cut at the nodes that fail, and the pieces before and behind them are lowered each by itself.
    So the user learns of all obstacles at once, and not of the target's only after mending the others.
    """
    failing_ops = {problem.op: "" for problem in known if problem.op}  # as custom ops, in the default domain
    failing_nodes = list(dict.fromkeys(problem.node for problem in known if problem.node))
    options = replace(options, custom_ops={**options.custom_ops, **failing_ops}, precision=None)
    inputs = source.inputs or [given.name for given in model.inputs]
    before = replace(source, outputs=failing_nodes)
    behind = replace(source, inputs=[*inputs, *failing_nodes])
    problems = []
    for piece in (before, behind):
        try:
            until_it_fits(options, partial(_lower_piece, piece), keeps_opset=True)
        except Refusal as refusal:
            problems += _problems_of(refusal, model, options)
        except Flow2OnnxError:  # not every op can be cut off
            continue
    return [each for each in problems if each.op not in failing_ops and each.node not in failing_nodes]


def _lower_piece(piece: Source, options: Options) -> None:
    """Lower a piece of a model for the target. One that does not even translate has nothing to tell."""
    job = Conversion(read(piece), options, None)
    # A failing op is kept as a custom op. Its result has no known rank, so no rank limit can hold.
    bundle = Bundle([Part(job, passes_for(None, options.optimize), replace(job.target, max_rank=None))])
    try:
        run_stages(bundle, last=stages.translate)
    except Refusal:
        return
    run_stages(bundle, first=stages.optimize, last=stages.lower_to_target)


def _problems_of(error: Flow2OnnxError, model: SourceModel, options: Options) -> list[Problem]:
    """Turn an error into problems: one for each op that it lists, or else one for the error as a whole."""
    if isinstance(error, Refusal):
        return [Problem(obstacle.op, obstacle.node, str(obstacle.error)) for obstacle in error.obstacles]
    return [Problem(None, None, str(error)), *_ops_without_handlers(model, options)]


def _ops_without_handlers(model: SourceModel, options: Options) -> Iterable[Problem]:
    """Yield a problem for each op without a handler, for a translation that stopped before it met the ops."""
    if options.keep_unsupported:
        return
    inner = InnerTensors(model.nodes, model.functions)
    known = registered_ops().keys() | options.custom_ops.keys()
    for name, node in inner.nodes.items():
        signature = signature_of(node.op)
        has_result = signature is None or signature.outputs
        is_plumbing = node.op.removeprefix("Ref") in _V1_CONTROL_FLOW or node.op.startswith("Placeholder")
        if node.op not in known and has_result and not is_plumbing:
            yield Problem(node.op, inner.shortest(name), NO_HANDLER)
