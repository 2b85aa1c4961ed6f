"""The whole runs of `--task text-generation`: writing a folder, and verifying an earlier one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from flow2onnx.ir import Model
from flow2onnx.options import Options, Progress, Verification
from flow2onnx.pipeline import stages
from flow2onnx.pipeline.attempts import until_it_fits
from flow2onnx.pipeline.bundle import Bundle, Part
from flow2onnx.pipeline.generation_job import TextGeneration
from flow2onnx.pipeline.report import Report
from flow2onnx.readers.formats import files_of_model
from flow2onnx.source.graph import SourceModel
from flow2onnx.targets import target_for
from flow2onnx.targets.checking import file_runtimes
from flow2onnx.verify import Status
from flow2onnx.verify.models.target_file import target_files
from flow2onnx.writer import Draft
from flow2onnx.writer.model_folder import ModelFolder, model_folder


@dataclass
class _WithSideFiles:
    """The `Destination` that writes a job's configs and tokenizer with its step, before the check."""

    folder: ModelFolder
    job: TextGeneration

    @property
    def paths(self) -> Mapping[str, Path]:
        return self.folder.paths

    def write_draft(self, name: str, model: Model, /) -> Draft:
        self.folder.add_files(self.job.side_files(model))
        return self.folder.write_draft(name, model)

    def publish(self, label: str = "") -> list[Path]:
        return self.folder.publish(label)


def with_opset_of_step(options: Options) -> Options:
    """Return the options with the opset that the target wants for a step, unless the user has named one."""
    form = target_for(options).step_form
    if options.is_opset_given or form is None or form.opset is None:
        return options
    return replace(options, opset=form.opset, is_opset_given=True)


def convert(
    source: SourceModel, folder: Path, options: Options, verification: Verification | None, progress: Progress
) -> Report:
    """Convert a language model into a folder that onnxruntime-genai loads."""

    def attempt(fitted: Options) -> Report:
        job = TextGeneration(source, fitted, verification)
        with model_folder(folder, files_of_model(job.format, job.files), progress) as reserved, job:
            bundle = Bundle([Part.of(job)], progress)
            bundle.destination = _WithSideFiles(reserved, job)
            stages.run_stages(bundle)
            return bundle.report()

    return until_it_fits(with_opset_of_step(options), attempt)


def verify(
    source: SourceModel,
    file: Path,
    options: Options,
    verification: Verification | None,
    progress: Progress,
    *,
    needs_real_samples: bool,
) -> Report:
    """Check the step in a folder against its source, within the budget of `options` if they have one.

    The step is derived again, since the check must know the model's windows and its context length.
    `needs_real_samples` is for a file that was fitted to the user's text, and may miss its budget on another.
    """
    with TextGeneration(source, options, verification) as job:
        stages.run_stages(Bundle([Part.of(job)], progress), last=stages.optimize)
        progress("verifying")
        if options.precision:
            job.choose_texts_for_budget(options.precision, file, progress)
        verdict = job.verify(file, None, target_files(file_runtimes(job.target), file), progress)
        report = replace(job.report(verdict), files_read=[*job.files, file])
    quality = report.generation.quality if report.generation else None
    is_missed = quality and options.precision and quality.decibels < options.precision.budget
    if needs_real_samples and quality and quality.texts_are_generated and is_missed:
        reason = f"the file was fitted to your text, so pass --sample-inputs; on its own, {verdict.reason}"
        return replace(report, verdict=replace(verdict, status=Status.NOT_VERIFIED, reason=reason))
    return report
