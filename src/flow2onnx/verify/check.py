"""The check of an ONNX file against its source."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from flow2onnx.readers.source import SourceModel
from flow2onnx.verify.compare.comparison import Ambiguity, Comparison, Failure
from flow2onnx.verify.models.candidate import Candidate, InterfaceMismatch
from flow2onnx.verify.models.reference import Reference, describe_source
from flow2onnx.verify.models.runtimes import runtime_for, start
from flow2onnx.verify.runners.child_process import Child, RunError, Stopped, as_run_error
from flow2onnx.verify.runners.onnxruntime import Model, library
from flow2onnx.verify.samples.search import user_feed
from flow2onnx.verify.settings import Boundary, Recipe, Settings
from flow2onnx.verify.verdict import Cause, Status, Verdict

_LACKS_AN_OP = re.compile("not a registered function/op|No Op registered|NOT_IMPLEMENTED")


class Check:
    """From entry on, the source runs in the background. On exit, no process is left."""

    def __init__(self, source: SourceModel, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        self._source = source
        self._reference = reference = describe_source(source, settings.op_libraries)
        given = None if settings.sample_inputs is None else user_feed(settings.sample_inputs, reference.specs)
        tolerance = reference.tolerance.overridden(settings.rtol, settings.atol)
        self._comparison = Comparison(reference, tolerance, given)

    def __enter__(self) -> Self:
        runtime = runtime_for(self._source)
        with ExitStack() as stack:
            thread = stack.enter_context(ThreadPoolExecutor(1))  # it ends once the children have
            environment = self._reference.environment(is_fast=self._reference.is_large)
            self._source_process = stack.enter_context(Child(runtime.preload, environment))
            self._file_process = stack.enter_context(Child(library))
            # A model in this process waits until it is needed, as nothing could stop it after an error.
            self._wait = self._prepare if runtime.is_in_process else thread.submit(self._prepare).result
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, model: Model, boundary: Boundary | None = None, recipe: Recipe | None = None) -> Verdict:
        reference, boundary = self._reference, boundary or Boundary()
        locate = partial(_locate, reference, model, boundary, recipe)
        try:
            candidate = Candidate(self._file_process, model, reference, boundary)
        except InterfaceMismatch as error:
            return Verdict(Status.MISMATCH, str(error))
        except RunError as error:
            reason, cause = f"onnxruntime cannot load the file: {error}", None
            if isinstance(error, Stopped) or _LACKS_AN_OP.search(str(error)):
                return Verdict(Status.NOT_VERIFIED, reason)
            with suppress(RunError):
                self._wait()
                cause = self._comparison.cause_of_failure(locate)
            return Verdict(Status.MISMATCH, reason, cause=cause)
        try:
            self._wait()
        except RunError as error:
            return Verdict(Status.NOT_VERIFIED, str(error), notes=("the file loads in onnxruntime",))
        try:
            return self._comparison.judge(candidate.run, locate)
        except RunError as error:
            reason = f"a runtime gave up during the check: {error}"
            return Verdict(Status.NOT_VERIFIED, reason, reference.name)

    def _prepare(self) -> None:
        start(self._reference, self._source, self._source_process)
        self._comparison.prepare()


def _locate(
    reference: Reference, model: Model, boundary: Boundary, recipe: Recipe | None, failure: Failure
) -> Cause | Ambiguity | None:
    from flow2onnx.verify.locate.faulty_stage import Search

    try:
        with Child() as spare:
            return Search(reference, boundary, failure, spare).cause(model, recipe)
    except Exception as error:  # the mismatch stands, whatever keeps us from its cause
        return Cause("unknown", f"the search for the cause failed: {as_run_error(error)}")


def compare_onnx(
    original: Model,
    result: Model,
    settings: Settings | None = None,
    boundary: Boundary | None = None,
    recipe: Recipe | None = None,
) -> Verdict:
    """Check `result` against the ONNX model that it was made from."""
    from flow2onnx.verify.models.onnx_source import onnx_source

    try:
        with Check(onnx_source(original), settings) as check:
            check._wait()  # a file that fails to load is no mismatch if the original fails too
            return check.run(result, boundary, recipe)
    except RunError as error:
        return Verdict(Status.NOT_VERIFIED, str(error))
