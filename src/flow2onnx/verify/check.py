"""The check of an ONNX file against its source."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from typing import Self

from flow2onnx.readers.source import SourceModel
from flow2onnx.verify.compare.comparison import Ambiguity, Comparison, Failure
from flow2onnx.verify.compare.coverage import CoverageSearch, is_worth_measuring, with_coverage
from flow2onnx.verify.compare.filters import check_behind_filters
from flow2onnx.verify.compare.quantized import check_op_by_op
from flow2onnx.verify.compare.rounding_noise import RoundingNoise
from flow2onnx.verify.compare.target_runtime import check_in_target
from flow2onnx.verify.models.candidate import Candidate, InterfaceMismatch
from flow2onnx.verify.models.complex_outputs import with_real_outputs
from flow2onnx.verify.models.reference import describe_source
from flow2onnx.verify.models.runtimes import runtime_for, start
from flow2onnx.verify.models.sample_set import SampleSet
from flow2onnx.verify.runners import Run
from flow2onnx.verify.runners.child_process import Child, RunError, Stopped, as_run_error
from flow2onnx.verify.runners.onnxruntime import Model, library
from flow2onnx.verify.samples.search import Sample
from flow2onnx.verify.samples.user_inputs import user_feed
from flow2onnx.verify.settings import Boundary, Recipe, Settings
from flow2onnx.verify.verdict import Cause, Status, Verdict

_LACKS_AN_OP = re.compile("not a registered function/op|No Op registered|NOT_IMPLEMENTED")


class Check:
    """From entry on, the source runs in the background. On exit, no process is left."""

    def __init__(self, source: SourceModel, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        self._source = source
        self.reference = reference = describe_source(source, settings.op_libraries)
        reference.has_user_inputs = settings.sample_inputs is not None
        self._given = (
            None if settings.sample_inputs is None else user_feed(settings.sample_inputs, reference.specs)
        )
        self._tolerance = reference.tolerance.overridden(settings.rtol, settings.atol)
        self._noise = RoundingNoise(reference)

    def __enter__(self) -> Self:
        runtime = runtime_for(self._source)
        with ExitStack() as stack:
            thread = stack.enter_context(ThreadPoolExecutor(1))  # it ends once the children have
            environment = self.reference.environment(is_fast=self.reference.is_large)
            self._source_process = stack.enter_context(Child(runtime.preload, environment))
            self._file_process = stack.enter_context(Child(library))
            # A model in this process waits until it is needed, as nothing could stop it after an error.
            self._sample_set = (
                cache(self._prepare) if runtime.is_in_process else thread.submit(self._prepare).result
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def samples(self) -> list[Sample]:
        """Waits for the source, after which `reference.run` works. Raises `RunError` if it takes none."""
        return self._sample_set().first

    def open(self, model: Model, boundary: Boundary | None = None) -> Run:
        """The model in onnxruntime, taking and giving what the source does. It replaces the last one."""
        return Candidate(self._file_process, model, self.reference, boundary or Boundary()).run

    def run(
        self,
        model: Model,
        boundary: Boundary | None = None,
        recipe: Recipe | None = None,
        runners: Sequence[str] = (),
    ) -> Verdict:
        """`runners` are the modules of further runtimes, as targets name them."""
        reference, boundary = self.reference, boundary or Boundary()
        locate = partial(self._locate, model, boundary, recipe)
        compare = partial(Comparison, reference, self._tolerance, self._noise, locate=locate)
        try:
            candidate = Candidate(self._file_process, model, reference, boundary)
        except InterfaceMismatch as error:
            return Verdict(Status.MISMATCH, str(error))
        except RunError as error:
            reason, cause = f"onnxruntime cannot load the file: {error}", None
            if isinstance(error, Stopped) or _LACKS_AN_OP.search(str(error)):
                return Verdict(Status.NOT_VERIFIED, reason)
            with suppress(RunError):
                cause = compare(dict).cause_of_failure(self.samples()[0])
            return Verdict(Status.MISMATCH, reason, cause=cause)
        try:
            samples = self._sample_set()
        except RunError as error:
            return Verdict(Status.NOT_VERIFIED, str(error), notes=("the file loads in onnxruntime",))
        comparison = compare(candidate.run)
        try:
            verdict = self._judge(comparison, samples, candidate, model)
        except RunError as error:
            reason = f"a runtime gave up during the check: {error}"
            return Verdict(Status.NOT_VERIFIED, reason, reference.name)
        for runner in runners:
            if verdict.status != Status.MISMATCH:
                from flow2onnx.verify.locate.target_node import cause_in_target

                verdict = check_in_target(runner, model, candidate, comparison, verdict, cause_in_target)
        return verdict

    def _judge(
        self, comparison: Comparison, samples: SampleSet, candidate: Candidate, model: Model
    ) -> Verdict:
        reference, child = self.reference, self._file_process
        mismatch = comparison.first_mismatch([*samples.first, *samples.edge_cases])
        if mismatch := mismatch or comparison.first_mismatch(comparison.while_lacking(samples.spares())):
            return mismatch
        coverage, found = None, []
        with suppress(RunError):  # the verdict does not rest on coverage
            if is_worth_measuring(reference):
                search = CoverageSearch(child, model, candidate, reference)
                search.measure(comparison.compared)
                found = search.search(samples.sampler) if samples.sampler else []
                coverage = search.summary()
        if found:
            candidate.reload()
            mismatch = comparison.first_mismatch(found)
        if not mismatch and comparison.shows_nothing:
            mismatch = check_behind_filters(comparison, candidate, child, model)
        verdict = mismatch or with_coverage(comparison.verdict(), coverage)
        if reference.quantized_tensors and not mismatch:
            with suppress(RunError):  # the verdict then claims only the agreement of the outputs
                return check_op_by_op(verdict, reference, samples.first[0].feed, candidate, child, model)
        return verdict

    def _prepare(self) -> SampleSet:
        start(self.reference, self._source, self._source_process)
        self.reference.run = with_real_outputs(self.reference.run)
        return SampleSet(self.reference, self._source, self._given)

    @cached_property
    def _spare_process(self) -> Child:
        return self._stack.enter_context(Child(library))

    def _locate(
        self, model: Model, boundary: Boundary, recipe: Recipe | None, failure: Failure
    ) -> Cause | Ambiguity | None:
        from flow2onnx.verify.locate.faulty_stage import Search

        try:
            return Search(self.reference, boundary, failure, self._spare_process).cause(model, recipe)
        except Exception as error:  # the mismatch stands, whatever keeps us from its cause
            return Cause("unknown", f"the search for the cause failed: {as_run_error(error)}")


def compare_onnx(
    original: Model,
    result: Model,
    settings: Settings | None = None,
    boundary: Boundary | None = None,
    recipe: Recipe | None = None,
    runners: Sequence[str] = (),
) -> Verdict:
    """Check `result` against the ONNX model that it was made from."""
    from flow2onnx.verify.models.onnx_source import onnx_source

    try:
        with Check(onnx_source(original), settings) as check:
            check.samples()  # a file that fails to load is no mismatch if the original fails too
            return check.run(result, boundary, recipe, runners)
    except RunError as error:
        return Verdict(Status.NOT_VERIFIED, str(error))
