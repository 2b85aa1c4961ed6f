"""The check of an ONNX file against its source."""

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from flow2onnx.readers.source import SourceModel
from flow2onnx.verify.compare.outputs import Excuse, Trial
from flow2onnx.verify.models.candidate import Candidate, Misfit
from flow2onnx.verify.models.reference import Reference, describe_source, library_of, start
from flow2onnx.verify.runners import Arrays, onnxruntime
from flow2onnx.verify.runners.child_process import Child, RunError, Stopped, as_run_error
from flow2onnx.verify.samples.search import Sample, user_feed
from flow2onnx.verify.settings import Boundary, Recipe, Settings
from flow2onnx.verify.verdict import Cause, Status, Verdict

_LACKS_AN_OP = re.compile("not a registered function/op|No Op registered|NOT_IMPLEMENTED")


class Check:
    """From entry on, the source runs in the background. On exit, no process is left."""

    def __init__(self, source: SourceModel, settings: Settings | None = None) -> None:
        self._source, self._settings = source, settings or Settings()
        self._prepared: Future[None] | None = None

    def __enter__(self) -> Self:
        reference = describe_source(self._source)
        self._trial = _trial(reference, self._settings)
        with ExitStack() as stack:
            thread = stack.enter_context(ThreadPoolExecutor(1))  # it ends once the children have
            environment = reference.environment(is_fast=reference.is_large)
            self._their_side = stack.enter_context(Child(library_of(self._source), environment))
            self._our_side = stack.enter_context(Child(onnxruntime.library))
            if "run" not in self._source.provenance.options:  # nothing could stop a model in this process
                self._prepared = thread.submit(self._prepare)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, path: Path, boundary: Boundary | None = None, recipe: Recipe | None = None) -> Verdict:
        wait = self._prepared.result if self._prepared else self._prepare
        return _verdict(self._trial, wait, self._our_side, path, boundary, recipe, self._settings)

    def _prepare(self) -> None:
        start(self._trial.reference, self._source, self._their_side, self._settings.op_libraries)
        self._trial.prepare()


def compare_onnx(
    original: Path | bytes,
    result: Path | bytes,
    settings: Settings | None = None,
    boundary: Boundary | None = None,
    recipe: Recipe | None = None,
) -> Verdict:
    """Check `result` against the ONNX model that it was made from."""
    with Child(onnxruntime.library) as their_side, Child(onnxruntime.library) as our_side:
        from flow2onnx.verify.models.onnx_source import start_onnx

        settings = settings or Settings()
        try:
            trial = _trial(start_onnx(original, their_side), settings)
        except RunError as error:
            return Verdict(Status.NOT_VERIFIED, str(error))
        return _verdict(trial, trial.prepare, our_side, result, boundary, recipe, settings)


def _trial(reference: Reference, settings: Settings) -> Trial:
    given = None if settings.sample_inputs is None else user_feed(settings.sample_inputs, reference.specs)
    return Trial(reference, reference.tolerance.overridden(settings.rtol, settings.atol), given)


def _verdict(
    trial: Trial,
    wait: Callable[[], None],
    child: Child,
    model: Path | bytes,
    boundary: Boundary | None,
    recipe: Recipe | None,
    settings: Settings,
) -> Verdict:
    reference, boundary = trial.reference, boundary or Boundary()

    def locate(
        sample: Sample, outputs: list[str], is_right: Callable[[Arrays], bool]
    ) -> Cause | Excuse | None:
        from flow2onnx.verify.locate.faulty_stage import Search

        try:
            with Child() as spare:
                search = Search(reference, boundary, sample, outputs, is_right, settings.op_libraries, spare)
                return search.cause(model, recipe)
        except Exception as error:  # the mismatch stands, whatever keeps us from its cause
            return Cause("unknown", f"the search for the cause failed: {as_run_error(error)}")

    try:
        candidate = Candidate(child, model, reference, boundary)
    except Misfit as error:
        return Verdict(Status.MISMATCH, str(error))
    except RunError as error:
        reason = f"onnxruntime cannot load the file: {error}"
        if isinstance(error, Stopped) or _LACKS_AN_OP.search(str(error)):
            return Verdict(Status.NOT_VERIFIED, reason)
        with suppress(RunError):
            wait()
            return Verdict(Status.MISMATCH, reason, cause=trial.cause_of_failure(locate))
        return Verdict(Status.MISMATCH, reason)
    try:
        wait()
    except RunError as error:
        return Verdict(Status.NOT_VERIFIED, str(error), notes=("the file loads in onnxruntime",))
    try:
        return trial.judge(candidate.run, locate)
    except RunError as error:
        return Verdict(Status.NOT_VERIFIED, f"a runtime gave up during the check: {error}", reference.name)
