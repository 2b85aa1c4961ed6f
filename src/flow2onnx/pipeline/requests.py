"""The three things that a user can ask for, each from a request to its report.

The command line and `flow2onnx.export` both call these, so a flag and its keyword cannot differ. What is left
to them is how a model is named, and how the report is shown.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from flow2onnx.errors import ModelError, UsageError
from flow2onnx.options import FLOAT32, Options, Progress, Source, Verification, no_progress
from flow2onnx.options.building import (
    Request,
    build_options,
    build_source,
    build_verification,
    is_on,
    output_path,
    split_budget,
)
from flow2onnx.pipeline import runs
from flow2onnx.pipeline.load import read, read_signatures, with_user_shapes
from flow2onnx.pipeline.output_paths import check_output_paths, default_name, files_of
from flow2onnx.pipeline.report import Report
from flow2onnx.readers.formats import FORMATS
from flow2onnx.source.graph import SourceModel
from flow2onnx.writer.model_folder import MODEL_FILE


def convert(model: Source | SourceModel, request: Request, progress: Progress = no_progress) -> Report:
    """Convert a model on disk, or one that a reader has made of an object in memory.

    The keyword `output` says where to. Without it, the file is called after the model.
    """
    options = build_options(request, advise=True)
    verification = build_verification(request)
    if request.get("task"):
        return _convert_language_model(model, request, options, verification, progress)
    with runs.preparing_check(model, verification):
        if isinstance(model, Source):
            sources, name = read_signatures(model), default_name(model.path)
        else:
            sources, name = {"": model}, "model.onnx"
        output = output_path(request.get("output"), name)
        if len(sources) > 1:
            _check_paths_of_signatures(request, output, sources)
            report = runs.convert_signatures(sources, output, options, verification, progress)
        else:
            (source,) = sources.values()
            check_output_paths(request, output, files_of([source.original]))
            if path := request.get("output_frozen_graph"):  # first, as it is most useful if the rest fails
                _write_frozen_graph(source, Path(path))
            report = runs.convert(source, output, options, verification, progress)
    return _with_notes_on_idle_flags(report, request)


def _convert_language_model(
    model: Source | SourceModel,
    request: Request,
    options: Options,
    verification: Verification | None,
    progress: Progress,
) -> Report:
    """Convert a model for `--task text-generation`, whose output is a folder."""
    from flow2onnx.pipeline import generation_runs

    name = default_name(model.path) if isinstance(model, Source) else MODEL_FILE
    folder = Path(request.get("output") or name.removesuffix(".onnx") + "-onnx")
    if folder.suffix == ".onnx":
        raise UsageError(
            f"--task {request['task']} writes a folder, and {folder} names a file: name a folder"
        )
    source = read(model) if isinstance(model, Source) else model
    check_output_paths(request, folder / MODEL_FILE, files_of([source.original]))
    report = generation_runs.convert(source, folder, options, verification, progress)
    return _with_notes_on_idle_flags(report, request)


def optimize(file: Path, request: Request, progress: Progress = no_progress) -> Report:
    """Optimize an ONNX file."""
    options, verification = build_options(request, advise=True), build_verification(request)
    output = output_path(request.get("output"), f"{file.stem}.optimized.onnx")
    check_paths = partial(check_output_paths, request, output)
    report = runs.optimize(file, output, options, verification, progress, check_paths)
    return _with_notes_on_idle_flags(report, request)


def verify(model: Source, file: Path, request: Request, progress: Progress = no_progress) -> Report:
    """Check an ONNX file against its source.

    A file of ours has recorded how it was made. Those options apply again, unless the request has its own.
    """
    from flow2onnx.pipeline.provenance import RecordedConversion

    if (file / MODEL_FILE).is_file():  # a folder for text generation
        file /= MODEL_FILE
    if not file.is_file():
        raise ModelError(f"{file} is no file: name the ONNX file to check with --onnx")
    recorded = RecordedConversion.of_file(file)
    budget, request = split_budget(recorded.completing(request))
    source = read(build_source(model.path, model.format, request))
    source = with_user_shapes(source, request.get("shape_override"))
    check_output_paths(request, None, [*files_of([source.original]), file])
    options, verification = build_options(request), build_verification(request)
    fingerprint_notes = recorded.notes_on(source.original)  # empty unless the file is from another source
    needs_real_samples = recorded.had_user_samples and not fingerprint_notes
    if source.language_model:
        from flow2onnx.pipeline import generation_runs

        options = replace(options, precision=budget)
        report = generation_runs.verify(
            source, file, options, verification, progress, needs_real_samples=needs_real_samples
        )
    elif budget:
        from flow2onnx.pipeline.budget_check import verify_within_budget

        report = verify_within_budget(
            source, file, options, verification, budget, progress, needs_real_samples=needs_real_samples
        )
    else:
        report = runs.verify_file(source, file, options, verification, progress)
    return replace(report, notes=[*fingerprint_notes, *report.notes])


def _check_paths_of_signatures(request: Request, output: Path, sources: Mapping[str, SourceModel]) -> None:
    """Check the output paths of a run that writes a file for each signature, and one for their weights."""
    from flow2onnx.writer.shared_data import shared_paths

    if request.get("output_frozen_graph"):
        raise UsageError("--output-frozen-graph is for one signature: convert each by itself")
    models, data = shared_paths(output, sources)
    model_files = files_of(source.original for source in sources.values())
    check_output_paths(request, output, [*model_files, *models.values(), data])


def _write_frozen_graph(source: SourceModel, path: Path) -> None:
    from flow2onnx.readers.graphdef.export import to_graph_def
    from flow2onnx.writer.atomic_files import write_file

    write_file(path, to_graph_def(source))


def _with_notes_on_idle_flags(report: Report, request: Request) -> Report:
    """Add a note for each flag that was given although only verification, which is off, would use it."""
    if is_on(request, "verify"):
        return report
    idle = ["rtol", "atol"]
    if request.get("precision") in (None, FLOAT32):  # a lower precision is measured on the samples anyway
        idle.insert(0, "sample_inputs")
    is_read_by_tensorflow = report.format in FORMATS and FORMATS[report.format].runs_tensorflow
    if not is_read_by_tensorflow:  # or else reading needs the libraries too
        idle.append("load_op_libraries")
    given = [key for key in idle if request.get(key) is not None]
    notes = [f"--{key.replace('_', '-')} has no effect with --no-verify" for key in given]
    return replace(report, notes=[*notes, *report.notes])
