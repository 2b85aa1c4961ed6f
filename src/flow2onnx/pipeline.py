"""The stages of a run, in order. With no `Settings`, nothing of the verifier is even imported."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flow2onnx.builder import Builder
from flow2onnx.io_names import apply_names, plan_names
from flow2onnx.optimizer import optimize, passes_for
from flow2onnx.optimizer.boundaries import make_channels_first
from flow2onnx.optimizer.transposes.report import explain_transposes, nchw_advice
from flow2onnx.options import Options, Progress, no_progress
from flow2onnx.readers.source import SourceModel
from flow2onnx.report import Layout, Report, describe
from flow2onnx.targets import Target, lower, target_for
from flow2onnx.translate.decoded.inputs import with_decoded_inputs
from flow2onnx.translate.translator import translate
from flow2onnx.writer import write_draft
from flow2onnx.writer.atomic_files import staging
from flow2onnx.writer.known_ranks import require_ranks
from flow2onnx.writer.load_check import check_loads

if TYPE_CHECKING:
    from flow2onnx.onnx_file.importer import Imported
    from flow2onnx.verify import Settings


def convert(
    source: SourceModel,
    output: Path,
    options: Options,
    settings: Settings | None,
    progress: Progress = no_progress,
) -> Report:
    if options.decoded_inputs:
        source = with_decoded_inputs(source)
    inputs, outputs = plan_names(source, options.renaming)
    nchw = inputs.in_source(options.inputs_as_nchw), outputs.in_source(options.outputs_as_nchw)
    target = target_for(options)
    translation = partial(
        translate,
        source,
        options.opset,
        target,
        custom_ops=options.custom_ops,
        keep_unsupported=options.keep_unsupported,
        domains=options.domains,
    )
    with staging(output, source.provenance.files) as stage, ExitStack() as stack:
        if settings or options.precision:
            from flow2onnx.verify import Boundary, Check, Recipe

            boundary = Boundary(inputs.new, outputs.new, *nchw)
            recipe = Recipe(translation, passes_for(target.max_rank, options.optimize))
        if settings and not options.precision:
            check = stack.enter_context(Check(source, settings))  # the reference loads while we work
        progress("translating")
        b = translation()
        progress("optimizing")
        layout = _optimize(b, nchw, options, target)
        apply_names(b.model, inputs, outputs)
        b.model.name = options.graph_name or b.model.name
        verdict = evidence = None
        if options.precision:
            from flow2onnx.precision.stage import Original, lower_precision

            original = Original(source, boundary, recipe, settings)
            b, verdict, evidence = lower_precision(b, target, options.precision, original, progress)
        lower(b, target)
        require_ranks(b, source.output_shapes, inputs.new | outputs.new)
        progress("writing")
        loads = check_loads(b.model)
        draft = write_draft(b.model, stage, external_data=options.external_data)
        if settings and not options.precision:
            progress("verifying")
            verdict = check.run(draft.path, boundary, recipe)
        if options.plot:
            from flow2onnx.precision.plot import write_plot

            b.model.notes += write_plot(options.plot, evidence, verdict, [*stage.inputs, output])
        result = describe(b.model, draft.publish(), draft.size, loads, layout)
    notes = [*options.notes, *b.model.notes]
    return Report(source.provenance.files, source.provenance.format, verdict, notes, result, None, evidence)


def optimize_onnx(
    original: Path | bytes,
    imported: Imported,
    output: Path,
    options: Options,
    settings: Settings | None,
    progress: Progress = no_progress,
) -> Report:
    target = target_for(options)
    b, nchw = imported.builder, (options.inputs_as_nchw, options.outputs_as_nchw)
    with staging(output, imported.files) as stage:
        progress("optimizing")
        layout = _optimize(b, nchw, options, target)
        verdict = evidence = None
        if settings or options.precision:
            from flow2onnx.onnx_file.importer import import_model
            from flow2onnx.verify import Boundary, Recipe, compare_onnx

            boundary = Boundary({}, {}, *nchw)
            recipe = Recipe(lambda: import_model(original, target).builder, passes_for(target.max_rank))
        if options.precision:
            from flow2onnx.precision.stage import Original, lower_precision

            source = Original(original, boundary, recipe, settings)
            b, verdict, evidence = lower_precision(b, target, options.precision, source, progress)
        lower(b, target)
        progress("writing")
        loads = check_loads(b.model, original)
        draft = write_draft(b.model, stage, external_data=options.external_data or len(imported.files) > 1)
        if settings and not options.precision:
            progress("verifying")
            verdict = compare_onnx(original, draft.path, settings, boundary, recipe)
        if options.plot:
            from flow2onnx.precision.plot import write_plot

            b.model.notes += write_plot(options.plot, evidence, verdict, [*stage.inputs, output])
        result = describe(b.model, draft.publish(), draft.size, loads, layout)
    return Report(
        imported.files, "onnx", verdict, [*options.notes, *b.model.notes], result, imported.ops, evidence
    )


def _optimize(
    b: Builder, nchw: tuple[Sequence[str], Sequence[str]], options: Options, target: Target
) -> Layout:
    make_channels_first(b, *nchw)
    optimize(b, passes=passes_for(target.max_rank, options.optimize))
    if not options.optimize:
        return Layout()
    return Layout(nchw_advice(b) if options.advise else (), explain_transposes(b) if options.explain else ())
