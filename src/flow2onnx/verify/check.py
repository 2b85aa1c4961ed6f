"""The check of an ONNX file against its source, from the first sample to the verdict.

Loading the source's runtime often takes longer than the conversion. So a `Check` is opened as soon as the
source is read, and a background thread has a child process load it and run the samples. When the file is
written, `Check.run` loads that in a second child, and compares. `docs/dev/verifier.md` explains the design.
"""

import itertools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

from flow2onnx.files import release_pages
from flow2onnx.options import Progress, Verification, no_progress
from flow2onnx.runtimes import Arrays, Run
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import RunError, Stopped, as_run_error
from flow2onnx.runtimes.memory import release_library_pages
from flow2onnx.runtimes.onnxruntime import SerializedModel, library
from flow2onnx.source.graph import SourceModel
from flow2onnx.verify.boundary import Boundary
from flow2onnx.verify.compare.comparison import Comparison
from flow2onnx.verify.compare.coverage import CoverageSearch, is_worth_measuring, with_coverage
from flow2onnx.verify.compare.failure import Ambiguity, Failure, Locate
from flow2onnx.verify.compare.filters import check_behind_filters
from flow2onnx.verify.compare.quantized import check_op_by_op
from flow2onnx.verify.compare.rounding_noise import RoundingNoise
from flow2onnx.verify.compare.target_runtime import check_in_target
from flow2onnx.verify.early_start import source_child
from flow2onnx.verify.models.candidate import Candidate, InterfaceMismatch
from flow2onnx.verify.models.complex_outputs import with_real_outputs
from flow2onnx.verify.models.reference import describe_source
from flow2onnx.verify.models.runtimes import runtime_for, start
from flow2onnx.verify.models.target_file import TargetFile
from flow2onnx.verify.models.unrounded import start_unrounded
from flow2onnx.verify.replay import Replay
from flow2onnx.verify.sample_set import SampleSet
from flow2onnx.verify.samples.private_errors import withholding_values, without_values
from flow2onnx.verify.samples.sampler import Sampler
from flow2onnx.verify.samples.spec import Sample
from flow2onnx.verify.samples.user_inputs import UserFeeds
from flow2onnx.verify.verdict import Cause, CauseKind, Coverage, Status, Verdict

# What onnxruntime says of an op, a kernel, an opset or an IR version that it does not have. The file may
# still be right.
_LACKS_AN_OP = re.compile(
    "not a registered function/op|No Op registered|NOT_IMPLEMENTED"
    "|ValidateOpsetForDomain|Unsupported model IR"
)
_PROGRESS_SECONDS = 0.2


class Check:
    """Compares ONNX files with one source. Use it in a `with` block.

    On entry, a child process starts to load the source and to run samples, while the caller goes on with
    the conversion. A second child runs the files. On exit, no process is left.
    """

    def __init__(self, source: SourceModel, verification: Verification | None = None) -> None:
        verification = verification or Verification()
        self._source = source
        self.reference = describe_source(source, verification.op_libraries)
        self._user_feeds: UserFeeds | None = None
        if verification.sample_inputs is not None:
            self.reference.has_user_inputs = True
            self._user_feeds = UserFeeds(verification.sample_inputs, self.reference.specs)
        self._requests = source.original.recorded_requests()
        self.reference.is_private = bool(self._user_feeds or (self._requests and self._requests.feeds))
        self._tolerance = self.reference.tolerance.overridden(verification.rtol, verification.atol)
        self._source_runs = 0

    def __enter__(self) -> Self:
        """Start both children within one memory budget, and the thread that prepares the samples.

        Until those are ready, the budget spares the source's child, since the whole check waits for it.
        """
        reference = self.reference
        runtime = runtime_for(self._source)
        if reference.is_keras_file:
            release_library_pages()  # This process is done with TensorFlow.
        with ExitStack() as stack:
            # The thread is entered first, so it is joined last. By then the source's child has ended, and the
            # thread no longer waits for it.
            thread = stack.enter_context(ThreadPoolExecutor(1))
            self._budget = stack.enter_context(reference.memory_budget())
            environment = reference.environment(is_fast=reference.is_large)
            self._source_process = stack.enter_context(source_child(runtime.preload, environment))
            self._file_process = stack.enter_context(Child(library))
            self._budget.preferred = self._source_process
            self._preparation = thread.submit(self._prepare)
            self._stack = stack.pop_all()
        self._noise = RoundingNoise(
            reference, self._stack, partial(start_unrounded, reference, self._source, self._stack)
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def samples(self) -> list[Sample]:
        """Wait for the source's first samples, and return them. From then on `reference.run` works.

        Raises `RunError` if the source takes none.
        """
        return self.sample_set().first

    def sampler(self) -> Sampler | None:
        """Return what drew the generated samples, or None if all are real data. Waits as `samples` does."""
        return self.sample_set().sampler

    def open(self, model: SerializedModel, boundary: Boundary | None = None) -> Run:
        """Load a model in onnxruntime, in place of the last one, and return the function that runs it.

        That function takes and gives arrays with the source's names and layouts.
        """
        return self.load(model, boundary or Boundary()).run

    def release_file(self) -> None:
        """Free the memory of the file that was compared last. The source goes on running."""
        self._file_process.release()

    def run(
        self,
        model: SerializedModel,
        boundary: Boundary | None = None,
        replay: Replay | None = None,
        targets: Sequence[TargetFile] = (),
        more_feeds: Sequence[Arrays] = (),
        progress: Progress = no_progress,
    ) -> Verdict:
        """Compare a model with the source, in onnxruntime and then in each of `targets`.

        Each of `targets` is the same model in a further runtime. `more_feeds` are further inputs of the
        user's, which are compared after `Verification.sample_inputs`. `replay` runs stages of the conversion
        again. Without it, a difference cannot be traced to a handler, to a pass, or to a tie, where an op
        such as ArgMax may choose between equal values.
        """
        reference = self.reference
        reference.progress = progress
        boundary = boundary or Boundary()
        locate = partial(self._locate, model, boundary, replay)
        try:
            candidate = self.load(model, boundary)
        except RunError as error:
            return self._verdict_on_unloadable(error, locate)
        try:
            samples = self.sample_set()
        except RunError as error:
            return Verdict(Status.NOT_VERIFIED, str(error), notes=("the file loads in onnxruntime",))

        run = self._with_progress(candidate.run)
        comparison = Comparison(reference, self._tolerance, self._noise, run, locate)
        try:
            verdict = self._judge(comparison, samples, candidate, model, more_feeds)
        except RunError as error:
            reason = f"a runtime gave up during the check: {self._shareable(error)}"
            return Verdict(Status.NOT_VERIFIED, reason, reference.name)

        for target in targets:
            if verdict.status == Status.MISMATCH:
                break
            from flow2onnx.verify.locate.target_node import cause_in_target

            progress("verifying in the target's runtime")
            verdict = check_in_target(target, candidate, comparison, verdict, cause_in_target)
        return verdict

    def _verdict_on_unloadable(self, error: RunError, locate: Locate) -> Verdict:
        """Judge a file that could not be loaded.

        That is a mismatch, unless onnxruntime lacks one of its ops, or has run out of time or memory.
        """
        if isinstance(error, InterfaceMismatch):
            return Verdict(Status.MISMATCH, str(error))
        reason = f"onnxruntime cannot load the file: {error}"
        if isinstance(error, Stopped) or _LACKS_AN_OP.search(str(error)):
            return Verdict(Status.NOT_VERIFIED, reason)
        # The search for the cause needs a comparison to judge the stages by, but never runs this file.
        comparison = Comparison(self.reference, self._tolerance, self._noise, lambda _: {}, locate)
        cause = None
        with suppress(RunError):
            cause = comparison.cause_of_failure(self.samples()[0])
        return Verdict(Status.MISMATCH, reason, cause=cause)

    def load(self, model: SerializedModel, boundary: Boundary) -> Candidate:
        """Load a model in onnxruntime. If memory allows, the source still runs its samples meanwhile."""
        self.reference.progress("verifying: loading the file in onnxruntime")
        load = partial(Candidate, self._file_process, model, self.reference, boundary)
        if not self._preparation.done():
            with suppress(Stopped):  # The budget may end the child, to make room for the source.
                return load()
            self._wait_for_source()
        return load()

    def _with_progress(self, run: Run) -> Run:
        """Wrap `run` so that each call reports the number of its sample as progress."""
        numbers = itertools.count(1)

        def run_sample(feed: Arrays) -> Arrays:
            self.reference.progress(f"verifying: comparing sample {next(numbers)}")
            return run(feed)

        return run_sample

    def _judge(
        self,
        comparison: Comparison,
        samples: SampleSet,
        candidate: Candidate,
        model: SerializedModel,
        more_feeds: Sequence[Arrays],
    ) -> Verdict:
        """Compare the file with the source in onnxruntime, step by step until a mismatch is found.

        1. Compare the prepared samples, and `more_feeds`.
        2. Compare spare samples for as long as some output has not varied, since its match proves nothing.
        3. Compare samples that exercise the parts of the file which the earlier ones have missed.
        4. If the outputs still prove nothing, as when a detector finds no object in noise, move the score
           thresholds in both models so that something passes, and compare again.
        5. For a quantized model, whose outputs may differ widely, compare the ops one by one.
        """
        reference, child = self.reference, self._file_process
        more = (("", Sample(feed, reference.run(feed))) for feed in more_feeds)
        for name, sample in itertools.chain(samples.named(), more):
            if mismatch := comparison.first_mismatch([sample]):
                if name:
                    mismatch = replace(mismatch, notes=(*mismatch.notes, f"the sample was {name}"))
                return mismatch
        if mismatch := comparison.first_mismatch(comparison.while_lacking(samples.spares())):
            return mismatch

        coverage, covering_samples = self._raise_coverage(model, candidate, comparison, samples.sampler)
        if mismatch := comparison.first_mismatch(covering_samples):
            return mismatch

        if comparison.shows_nothing:
            reference.progress("verifying: looking behind the filters")
            if mismatch := check_behind_filters(comparison, candidate, child, model):
                return mismatch

        verdict = with_coverage(comparison.verdict(), coverage)
        if reference.quantized_tensors:
            reference.progress("verifying: comparing the quantized ops one by one")
            with suppress(RunError):  # The verdict then claims only the agreement of the outputs.
                return check_op_by_op(verdict, reference, samples.first[0].feed, candidate, child, model)
        return verdict

    def _raise_coverage(
        self, model: SerializedModel, candidate: Candidate, comparison: Comparison, sampler: Sampler | None
    ) -> tuple[Coverage | None, list[Sample]]:
        """Search for samples that exercise more of the file, and return the coverage along with them.

        The user's own samples are only measured. The verdict does not rest on coverage, so if measuring
        fails, the coverage is simply None.
        """
        coverage = None
        found: list[Sample] = []
        if is_worth_measuring(self.reference):
            self.reference.progress("verifying: measuring coverage")
            with suppress(RunError):
                search = CoverageSearch(self._file_process, model, candidate, self.reference)
                search.measure(comparison.compared)
                if sampler:
                    found = search.search(sampler)
                coverage = search.summary()
        return coverage, found

    def _prepare(self) -> SampleSet:
        """Load the source and run the first samples. This runs in the background thread."""
        reference = self.reference
        try:
            start(reference, self._source, self._source_process)
            release_pages()  # To send the weights to the child, we have read them from their files.
            run = with_real_outputs(reference.run)

            def run_as_file(feed: Arrays) -> Arrays:
                """Run the source on what the file takes, and return what the file should give."""
                self._source_runs += 1
                with withholding_values(feed, is_private=reference.is_private):
                    return reference.with_file_types(run(reference.source_feed(feed)))

            reference.run = run_as_file
            return SampleSet(reference, self._source, self._user_feeds, self._requests)
        finally:
            self._budget.preferred = None

    def _wait_for_source(self) -> None:
        """Wait for the background thread, and meanwhile report how far it is."""
        while wait([self._preparation], _PROGRESS_SECONDS).not_done:
            activity = f"running sample {self._source_runs} in" if self._source_runs else "loading"
            self.reference.progress(f"verifying: {activity} the source")

    def sample_set(self) -> SampleSet:
        """Wait for the samples and return them, or raise the error with which their preparation ended."""
        self._wait_for_source()
        return self._preparation.result()

    @cached_property
    def _spare_process(self) -> Child:
        """A third child, in which the cause of a difference is searched for.

        The file thus stays loaded in its own child, since the check goes on if the cause is only a tie.
        """
        return self._stack.enter_context(Child(library))

    def _locate(
        self, model: SerializedModel, boundary: Boundary, replay: Replay | None, failure: Failure
    ) -> Cause | Ambiguity | None:
        """Find what causes a difference, or return an `Ambiguity` if an op only broke a tie another way."""
        from flow2onnx.verify.locate.faulty_stage import StageSearch

        self.reference.progress("verifying: searching for the cause of a difference")
        try:
            reference = failure.reference or self.reference
            return StageSearch(reference, boundary, failure, self._spare_process).cause(model, replay)
        except Exception as error:  # The mismatch stands, whatever keeps us from its cause.
            why = self._shareable(as_run_error(error))
            return Cause(CauseKind.UNKNOWN, f"the search for the cause failed: {why}")

    def _shareable(self, error: RunError) -> RunError:
        """Return the error without anything that it may quote from the user's samples."""
        return without_values(error, self.samples()[0].feed) if self.reference.is_private else error


def compare_onnx(
    original: SerializedModel,
    result: SerializedModel,
    verification: Verification | None = None,
    boundary: Boundary | None = None,
    replay: Replay | None = None,
    targets: Sequence[TargetFile] = (),
    progress: Progress = no_progress,
) -> Verdict:
    """Check an optimized model against its ONNX `original`, which takes the place of the source."""
    from flow2onnx.verify.models.onnx_source import onnx_source

    try:
        with Check(onnx_source(original), verification) as check:
            check.reference.progress = progress
            check.samples()  # A file that fails to load is no mismatch if the original fails too.
            return check.run(result, boundary, replay, targets, progress=progress)
    except RunError as error:
        return Verdict(Status.NOT_VERIFIED, str(error))
