"""Whole runs, as the command line and the API start them: from a model that was read to its report.

A `Job` is one model and what the user asks for it. Each file that a run writes is a `Part` with a job of its
own. The parts of a run form a `Bundle`, which goes through the stages that `stages.py` lists.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flow2onnx.options import Options, Progress, Source, Verification, no_progress
from flow2onnx.pipeline.attempts import until_it_fits
from flow2onnx.pipeline.bundle import Bundle, Destination, Part, SingleFile
from flow2onnx.pipeline.jobs import Conversion, Job, Optimization
from flow2onnx.pipeline.report import Report
from flow2onnx.pipeline.stages import run_stages
from flow2onnx.readers.formats import files_of_model
from flow2onnx.source.graph import SourceModel
from flow2onnx.writer.atomic_files import Staging, staging
from flow2onnx.writer.tokenizer_folder import TokenizerFolder

if TYPE_CHECKING:
    from flow2onnx.pipeline.hand_over import HandOver
    from flow2onnx.verify import Verdict


def preparing_check(
    source: Source | SourceModel, verification: Verification | None
) -> AbstractContextManager[None]:
    """Return a context in which to read and convert a model, while its verification starts in the background.

    For a small Keras file, a child process imports TensorFlow meanwhile. For any other source, or without
    verification, the context does nothing.
    """
    if verification is None or not isinstance(source, Source):
        return nullcontext()
    from flow2onnx.verify.early_start import early_start

    return early_start(source)


def convert(
    source: SourceModel,
    output: Path,
    options: Options,
    verification: Verification | None,
    progress: Progress = no_progress,
) -> Report:
    """Convert a model to one file. If the user gave no opset, take the lowest that the model converts at."""
    return until_it_fits(
        options, lambda at_opset: run_job(Conversion(source, at_opset, verification), output, progress)
    )


def convert_signatures(
    sources: Mapping[str, SourceModel],
    output: Path,
    options: Options,
    verification: Verification | None,
    progress: Progress = no_progress,
) -> Report:
    """Convert each of several signatures to a file. The files have one opset, and share their weights."""
    from flow2onnx.pipeline.signatures import jobs_of_signatures
    from flow2onnx.writer.shared_data import SharedData

    def attempt(at_opset: Options) -> Report:
        jobs = jobs_of_signatures(sources, at_opset, verification)
        parts = [Part.of(job, name) for name, job in jobs.items()]
        return _run(parts, output, lambda staging_area: SharedData(staging_area, sources), progress)

    return until_it_fits(options, attempt)


def optimize(
    source: Path | bytes,
    output: Path,
    options: Options,
    verification: Verification | None,
    progress: Progress = no_progress,
    check_paths: Callable[[Sequence[Path]], object] | None = None,
) -> Report:
    """Optimize an ONNX model. `check_paths` is given the files that it is read from, and may refuse them."""

    def attempt(fitted: Options) -> Report:
        job = Optimization(source, fitted, verification)
        if check_paths:
            check_paths(job.files)
        return run_job(job, output, progress)

    return until_it_fits(options, attempt, keeps_opset=True)


def run_job(job: Job, output: Path, progress: Progress = no_progress) -> Report:
    """Take one job through all the stages."""
    destination_in = partial(SingleFile, external_data=job.options.external_data)
    return _run([Part.of(job)], output, destination_in, progress)


def verify_file(
    source: SourceModel, file: Path, options: Options, verification: Verification | None, progress: Progress
) -> Report:
    """Check a file from any converter against its source. `options` tell how their interfaces differ."""
    from flow2onnx.targets.checking import file_runtimes
    from flow2onnx.verify.models.target_file import target_files

    progress("verifying")
    job = Conversion(source, options, verification)
    judge = lambda: job.verify(file, None, target_files(file_runtimes(job.target), file), progress)
    return report_on_file(job, file, judge, progress)


def report_on_file(job: Conversion, file: Path, judge: Callable[[], Verdict], progress: Progress) -> Report:
    """Report the verdict that `judge` gives on a file that exists, and write any test data for it."""
    with job:
        files_read = [*job.files, file]
        hand_over = _hand_over(job, "", files_read, job, progress)
        verdict = judge()
        report = replace(job.report(verdict), files_read=files_read)
        if hand_over:
            hand_over.write(file, verdict)
            report = report.with_test_data(hand_over.finish(has_failed=verdict.status == "mismatch"))
    return report


def _run(
    parts: Sequence[Part], output: Path, destination_in: Callable[[Staging], Destination], progress: Progress
) -> Report:
    """Lock the output's name, and take a bundle of these parts through all the stages.

    The files are first written to a staging folder, and are put in place at the end. `destination_in` gets
    that folder's `Staging`, and returns the object that writes the parts into it.
    """
    protected = [file for part in parts for file in files_of_model(part.job.format, part.job.files)]
    with staging(output, protected, progress) as staging_area, ExitStack() as jobs:
        bundle = Bundle(parts, progress)
        bundle.destination = destination_in(staging_area)
        if tokenizer_files := parts[0].job.tokenizer_files():
            bundle.tokenizer = TokenizerFolder(staging_area, tokenizer_files)
        for part in parts:
            jobs.enter_context(part.job)
            part.hand_over = _hand_over(part.job, part.name, [*protected, output], jobs, progress)
        # Start loading the source in its own runtime, so that it is ready for verification. The sources of
        # further parts wait for their turn, to save memory.
        parts[0].job.start_source()
        run_stages(bundle)
        return bundle.report()


def _hand_over(
    job: Job, name: str, in_use: Sequence[Path], stack: ExitStack, progress: Progress
) -> HandOver | None:
    """Return the object that writes the job's `--test-data`, or None without that flag.

    Its folder is reserved until `stack` closes. `name` is that of the signature if there are several, and
    else empty. `in_use` are the run's other files, which the test data must not replace.
    """
    if job.verification is None or job.verification.test_data is None:
        return None
    from flow2onnx.pipeline.hand_over import reserve

    return reserve(job, name, in_use, stack, progress)
