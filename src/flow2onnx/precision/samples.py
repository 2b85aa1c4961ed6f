"""The samples on which a lower precision is calibrated and judged, and what the model should give for them.

*Calibration* samples give the ranges of the tensors. *Judged* samples are those on which the error of the
result is measured and held against `--min-snr`.

Samples come in batches, which are known by their numbers. For a model with state, the batches are calls in a
row, and each call is fed the state that the one before it gave.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, Self

from flow2onnx.builder import Builder
from flow2onnx.errors import UsageError
from flow2onnx.files import release_pages
from flow2onnx.options import Precision, Progress
from flow2onnx.precision.baseline import Baseline, inputs_for_the_file, outputs_for_the_file
from flow2onnx.precision.calls import Call, Interface
from flow2onnx.precision.float32_check import verify_on_all_batches
from flow2onnx.precision.generated_samples import Generated, generate_samples
from flow2onnx.precision.kept_outputs import KeptOutputs
from flow2onnx.precision.masks import Masks
from flow2onnx.precision.measurement import FEWEST_SAMPLES, MOST_GROUPS
from flow2onnx.precision.sample_files import Batch, SampleFiles
from flow2onnx.precision.texts import find_vocabulary, texts_like
from flow2onnx.runtimes import Arrays, Run
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.file_runtime import FileRuntime
from flow2onnx.source.graph import SourceModel
from flow2onnx.verify import Boundary, Check, Status, Verdict
from flow2onnx.verify.models.onnx_source import onnx_source
from flow2onnx.verify.models.reference import describe_source
from flow2onnx.verify.models.target_file import target_files
from flow2onnx.verify.tolerances import BFLOAT16

_HELD_OUT = 4  # one batch in so many
_MOST_JUDGED = 128  # batches
# This higher limit applies in three cases. An output holds labels, and it takes hundreds to tell that 98% are
# equal. The model has state, in which an error builds up slowly. Or the samples are generated, so that there
# are no more of them than the measurement needs.
_MOST_JUDGED_IF_NEEDED = 1024
_FEWEST_CALLS_IN_A_ROW = 128  # fewer batches are repeated until there are so many calls


class Float32File(NamedTuple):
    """The model before its precision is lowered."""

    path: Path
    run: Run  # also gives the inner tensors that are measured like outputs: see `scheme.watching`
    interface: Interface
    has_labels: bool


class _Step(NamedTuple):
    """A batch that the float32 file has been run on."""

    feed: Arrays  # in the names and the layout of the samples
    state: Arrays  # empty if the call starts from the initial state that the file holds
    outputs: Arrays
    group: int | None  # see `Samples.groups`; None for a call that is only checked for flaws, such as a NaN


class Samples:
    """The user's samples, or generated ones, as a context manager that keeps the source's runtime open.

    Entering it also verifies the float32 file and sets `verdict`, since both jobs need the source running.
    """

    def __init__(
        self,
        baseline: Baseline,
        precision: Precision,
        plain: Float32File,
        runtimes: Sequence[FileRuntime],
        progress: Progress,
    ) -> None:
        self._baseline, self._precision, self._plain = baseline, precision, plain
        self._runtimes, self._progress, self._stack = runtimes, progress, ExitStack()
        self._files: SampleFiles | None = None
        self._generated = Generated([], [])
        self._run_source: Run | None = None
        self._boundary = baseline.boundary  # how the file renames and transposes inputs and outputs
        self._counts: dict[int, int] = {}  # the samples in each batch that was read
        self._of_the_source, self._of_the_file = KeptOutputs(), KeptOutputs()
        self.has_state = bool(plain.interface.states)
        self.verdict: Verdict | None = None
        self.reference = "the float32 file"
        self.calibration: Sequence[int] = ()
        self.judged: Sequence[int] = ()
        self.holds_out = False  # whether the judged batches are others than those that calibrate

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __len__(self) -> int:
        """Return the number of batches."""
        return len(self._files) if self._files else len(self._generated.ordinary)

    def _start(self, stack: ExitStack) -> None:
        """Open the user's samples, verify the float32 file, and generate samples if the user gave none."""
        baseline, given, path = self._baseline, self._precision.sample_inputs, self._plain.path
        source = baseline.source or path
        if not isinstance(source, SourceModel):
            source = onnx_source(source)
        if given is not None:
            run = lambda feed: self._plain.run(self._for_the_file(feed))
            states = self._plain.interface.states.values()
            self._files = SampleFiles(given, describe_source(source).specs, run, states)
        release_pages()  # to free memory for the child processes that verify
        if baseline.settings:
            first = next(self._files.batches([0])).feed if self._files else None
            check = stack.enter_context(Check(source, replace(baseline.settings, sample_inputs=first)))
            targets = target_files(self._runtimes, path)
            if self._files:
                self.verdict = verify_on_all_batches(
                    check, path, baseline, targets, self._files, self._of_the_source, self._progress
                )
            else:
                self.verdict = check.run(
                    path, baseline.boundary, baseline.replay, targets, progress=self._progress
                )
            check.release_file()
            if self.verdict.status == Status.MISMATCH:
                return
            if self.verdict.status == Status.VERIFIED:
                # Verification starts the source from its saved state for each sample. So calls in a row are
                # compared with the float32 file, which has just been seen to match it. So is a source in
                # bfloat16, whose own rounding could use up the whole budget.
                if not self.has_state and check.reference.tolerance != BFLOAT16:
                    self._run_source, self.reference = check.reference.run, check.reference.name
                if not self._files:
                    self._generated = generate_samples(check, has_state=self.has_state)
        if not len(self):  # the source cannot be run, so the float32 file has to accept the samples
            with Check(onnx_source(path)) as check:
                self._generated = generate_samples(check, has_state=self.has_state)
            self._boundary = Boundary()

    def make_ids_like_text(self, b: Builder) -> None:
        """Give generated samples of a text model the kinds of token that real text has. See texts.py."""
        vocabulary = None if self._files else find_vocabulary(b)
        if vocabulary is None:
            return
        feeds = list(self.feeds(range(len(self))))
        with suppress(
            RunError
        ):  # a model that demands more of its ids keeps the samples that it has accepted
            texts = list(texts_like(b, vocabulary, feeds))
            self._plain.run(feeds[0] | {vocabulary.input: texts[0]})
            in_source = {new: old for old, new in self._boundary.renamed_inputs.items()}
            name = in_source.get(vocabulary.input, vocabulary.input)
            self._generated.ordinary[:] = [
                feed | {name: ids} for feed, ids in zip(self._generated.ordinary, texts)
            ]

    def divide(self, fewest_to_hold_out: float) -> None:
        """Decide which batches calibrate and which judge.

        If the user has given at least `fewest_to_hold_out` batches, some are held out to judge. Otherwise
        the same ones do both.
        """
        numbers, count = range(len(self)), len(self)
        self.holds_out = self._files is not None and count >= fewest_to_hold_out
        needs_many = self._plain.has_labels or self.has_state or not self._files
        most = _MOST_JUDGED_IF_NEEDED if needs_many else _MOST_JUDGED
        if not self.holds_out:
            self.calibration = numbers
            self.judged = numbers[:most] if self.has_state else numbers[:: math.ceil(count / most)]
            return
        if count < 2:
            raise UsageError(
                "--precision int8 needs several samples, to calibrate on some and to judge on the others, and"
                " got one: stack them along a new first axis, or name a folder with an .npz file for each"
            )
        stride = max(_HELD_OUT, math.ceil(count / most))
        stride = max(min(stride, count // FEWEST_SAMPLES), 2)  # of few batches, up to half are held out
        self.judged = numbers[::-stride][::-1]  # one in every `stride`, ending with the last batch
        if self.has_state:  # calls in a row have to stay together
            self.judged = numbers[-len(self.judged) :]
        self.calibration = [number for number in numbers if number not in self.judged]

    def count(self, numbers: Sequence[int]) -> int:
        """Return how many samples these batches were seen to hold."""
        return sum(self._counts.get(number, 0) for number in numbers)

    def feeds(self, numbers: Sequence[int]) -> Iterator[Arrays]:
        """Yield these batches as the file takes them, without any state."""
        return map(self._for_the_file, self._batches(numbers))

    def groups(self, numbers: Sequence[int]) -> list[int]:
        """Return the number of a group for each call that is made for these batches.

        `measurement.py` tells from the differences between groups how far an error figure can be trusted, so
        the groups should be independent. Without state, the batches are dealt out to the groups in turn. With
        state, calls in a row are alike, so neighbours share a group, and so does a batch with its repeats.
        """
        count = len(numbers)
        if not self.has_state:
            return [index % MOST_GROUPS for index in range(count)]
        groups = min(count, MOST_GROUPS // 2)
        one_pass = [index * groups // count for index in range(count)]
        return one_pass * math.ceil(_FEWEST_CALLS_IN_A_ROW / count)

    def calibration_feeds(
        self, on_batch: Callable[[float], object], *, with_extremes: bool = True
    ) -> Iterator[Arrays]:
        """Yield the feeds from which ranges are taken. `on_batch` is told the share that is done.

        They are the calibration batches, each with the state that the float32 file has reached by then. With
        `with_extremes`, the generated samples with very large or very small values follow.
        """
        if self.has_state:
            feeds = (self._for_the_file(step.feed) | step.state for step in self._steps(self.calibration))
            yield from _counted(feeds, len(self.groups(self.calibration)), on_batch)
        else:
            yield from _counted(self.feeds(self.calibration), len(self.calibration), on_batch)
        if with_extremes:
            yield from map(self._for_the_file, self._generated.extreme)

    def keep_outputs(self, position: int, outputs: Arrays) -> None:
        """Take the float32 file's outputs for one of `calibration_feeds`, which saves running it again.

        They are of no use if inner tensors are measured beside them, as those behind labels are.
        """
        if position < len(self.calibration) and not (self.has_state or self._plain.has_labels):
            self._of_the_file.keep(self.calibration[position], outputs)

    def calibration_calls(self, masks: Masks, most: int | None = None) -> Iterator[Call]:
        """Yield calls for the calibration batches, which expect the outputs of the float32 file.

        `most` limits their number. They are then spread evenly, or are the first ones if the model has state.
        """
        numbers = self.calibration
        if most and not self.has_state:
            numbers = numbers[:: math.ceil(len(numbers) / most)]
        return (self._call(step, masks) for step in islice(self._steps(numbers), most))

    def judged_calls(self, masks: Masks) -> Iterator[Call]:
        """Yield calls for the judged batches, and then for the generated samples with extreme values.

        A judged batch expects the source's outputs, if the source was verified and has no state. The float32
        file gives all other expected values, among them the inner tensors, which the source does not return.
        """
        steps = self._steps_of_the_source(self._run_source) if self._run_source else self._steps(self.judged)
        for step in steps:
            yield self._call(step, masks)
        for feed in self._generated.extreme:
            yield self._call(self._step(feed, {}, None), masks)

    def _steps_of_the_source(self, run_source: Run) -> Iterator[_Step]:
        """Yield the judged batches with the source's outputs.

        The float32 file runs on the first batch, which shows the names of its outputs. It runs on the other
        batches only if it has outputs that the source lacks, such as inner tensors.
        """
        ours: Arrays = {}
        for number, feed, group in zip(self.judged, self._batches(self.judged), self.groups(self.judged)):
            theirs = outputs_for_the_file(self._of_the_source.get(number) or run_source(feed), self._boundary)
            if not ours or ours.keys() - theirs.keys():
                ours = next(self._steps([number])).outputs
            yield _Step(feed, {}, {name: theirs.get(name, array) for name, array in ours.items()}, group)

    def _call(self, step: _Step, masks: Masks) -> Call:
        feed = self._for_the_file(step.feed)
        masked = masks.find(feed | step.state, step.outputs)
        return Call(feed, step.outputs, masked, step.group, continues=bool(step.state))

    def _steps(self, numbers: Sequence[int]) -> Iterator[_Step]:
        """Run the float32 file on these batches in a row, and repeat them if `groups` asks for more calls."""
        groups, state = self.groups(numbers), Arrays()
        feeds = (feed for _ in range(len(groups) // len(numbers)) for feed in self._batches(numbers))
        for feed, group, number in zip(feeds, groups, cycle(numbers)):
            kept = self._of_the_file.get(number)
            try:
                step = _Step(feed, state, kept, group) if kept else self._step(feed, state, group)
            except RunError as error:
                raise UsageError(
                    f"the model fails on batch {number + 1} of {len(self)} of the samples ({error}):"
                    " leave that one out"
                ) from error
            if not self.has_state:
                self._of_the_file.keep(number, step.outputs)
            state = self._plain.interface.next_state(step.outputs)
            yield step

    def _step(self, feed: Arrays, state: Arrays, group: int | None) -> _Step:
        try:
            return _Step(feed, state, self._plain.run(self._for_the_file(feed) | state), group)
        except RunError:
            if not state:
                raise
            # A cache may be full, or be for batches of another size: start again from the saved state.
            return self._step(feed, {}, group)

    def _batches(self, numbers: Sequence[int]) -> Iterator[Arrays]:
        generated = (Batch(self._generated.ordinary[number], 1) for number in numbers)
        for number, batch in zip(numbers, self._files.batches(numbers) if self._files else generated):
            self._counts[number] = batch.samples
            yield batch.feed

    def _for_the_file(self, feed: Arrays) -> Arrays:
        return inputs_for_the_file(feed, self._boundary)


def _counted(feeds: Iterator[Arrays], count: int, on_batch: Callable[[float], object]) -> Iterator[Arrays]:
    for index, feed in enumerate(feeds):
        on_batch(index / count)
        yield feed
