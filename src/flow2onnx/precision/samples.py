"""The samples of a run, in the file's names and layout: which calibrate, which judge, and against what."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flow2onnx.errors import UsageError
from flow2onnx.options import Precision
from flow2onnx.precision.sample_files import Batch, SampleFiles
from flow2onnx.readers.source import SourceModel
from flow2onnx.verify import Boundary, Check, Recipe, Settings, Status, Verdict
from flow2onnx.verify.models.candidate import laid_out
from flow2onnx.verify.models.onnx_source import onnx_source
from flow2onnx.verify.models.reference import describe_source
from flow2onnx.verify.runners import Arrays, Run
from flow2onnx.verify.runners.child_process import RunError

_HELD_OUT = 4  # one batch in so many
_MOST_JUDGED = 128  # batches


@dataclass(frozen=True)
class Original:
    """What the model was made from, and how it is to be verified: not at all, without `settings`."""

    source: SourceModel | Path | bytes  # the last two are an ONNX model
    boundary: Boundary
    recipe: Recipe
    settings: Settings | None


class Feeds:
    """Some of the batches. They can be gone through again and again."""

    def __init__(self, read: Callable[[Sequence[int]], Iterator[Arrays]], numbers: Sequence[int]) -> None:
        self._read, self._numbers = read, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Arrays]:
        return self._read(self._numbers)

    def some(self, count: int) -> list[Arrays]:
        """At most so many, evenly spread."""
        return list(self._read(self._numbers[:: -(-len(self) // count)]))


class Samples:
    """Verifies the float32 file on the way, as the source's runtime has to be started for both."""

    def __init__(
        self, original: Original, precision: Precision, plain: Path, run_plain: Run, runners: Sequence[str]
    ) -> None:
        self._original, self._precision, self._plain, self._run_plain = original, precision, plain, run_plain
        self._runners, self._stack = runners, ExitStack()
        self._files: SampleFiles | None = None
        self._generated: list[Batch] = []
        self._run_source: Run | None = None
        self._boundary = original.boundary  # between the batches and the file
        self.verdict: Verdict | None = None
        self.calibration: Sequence[int] = ()  # the numbers of batches
        self.judged: Sequence[int] = ()
        self.reference = "the float32 file"
        self._counts: dict[int, int] = {}  # the samples in each batch that was read

    def __enter__(self) -> "Samples":
        with ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self, stack: ExitStack) -> None:
        original, given = self._original, self._precision.sample_inputs
        source = original.source if isinstance(original.source, SourceModel) else onnx_source(original.source)
        first = None
        if given is not None:
            self._files = SampleFiles(given, describe_source(source).specs, self._keeps_rows_apart)
            self._divide(len(self._files))
            first = next(self._files.batches([0])).feed
        if original.settings:
            check = stack.enter_context(Check(source, replace(original.settings, sample_inputs=first)))
            self.verdict = check.run(self._plain, original.boundary, original.recipe, self._runners)
            # A source with state is run several times for each sample, so its outputs are not those of one.
            if self.verdict.status == Status.VERIFIED and not source.provenance.options.get("state"):
                self._run_source, self.reference = check.reference.run, check.reference.name
                if given is None:
                    self._generated = [Batch(sample.feed, 1) for sample in check.samples()]
        if given is None and not (self.verdict and self.verdict.status == Status.MISMATCH):
            if not self._generated:
                with Check(onnx_source(self._plain)) as check:
                    self._generated = [Batch(sample.feed, 1) for sample in check.samples()]
                self._boundary = Boundary()
            self._divide(len(self._generated))

    def _divide(self, count: int) -> None:
        numbers = range(count)
        if self._precision.name != "int8":  # nothing is fitted to the samples
            self.calibration, self.judged = numbers, numbers[:: -(-count // _MOST_JUDGED)]
            return
        if count < 2:
            raise UsageError(
                "--precision int8 needs several samples, to calibrate on some and to judge on the others:"
                " stack them along a new first axis, or name a folder with an .npz file for each"
            )
        self.judged = numbers[:: -max(_HELD_OUT, -(-count // _MOST_JUDGED))][::-1]
        self.calibration = [number for number in numbers if number not in self.judged]

    def _keeps_rows_apart(self, one: Arrays, two: Arrays) -> bool:
        """Whether the outputs for one row are the beginning of those for two."""
        try:
            short, long = (self._run_plain(self._for_the_file(feed)) for feed in (one, two))
        except RunError:
            return False
        for name, array in short.items():
            start = long[name].ravel()[: array.size]
            if array.dtype.kind == "f":
                slack = 1e-3 * np.abs(array[np.isfinite(array)]).max(initial=0)
                if start.size < array.size or not np.allclose(start, array.ravel(), 0, slack, equal_nan=True):
                    return False
        return any(long[name].size > array.size for name, array in short.items())

    def _batches(self, numbers: Sequence[int]) -> Iterator[Arrays]:
        batches = self._files.batches(numbers) if self._files else (self._generated[n] for n in numbers)
        for number, batch in zip(numbers, batches):
            self._counts[number] = batch.samples
            yield batch.feed

    def _for_the_file(self, feed: Arrays) -> Arrays:
        renamed = self._boundary.renamed_inputs
        return {renamed.get(name, name): array for name, array in laid_out(feed, self._boundary).items()}

    def feeds(self, numbers: Sequence[int], on_batch: Callable[[float], object] = float) -> Feeds:
        """`on_batch` is told the share that has been read."""

        def read(wanted: Sequence[int]) -> Iterator[Arrays]:
            for index, feed in enumerate(self._batches(wanted)):
                on_batch(index / len(wanted))
                yield self._for_the_file(feed)

        return Feeds(read, numbers)

    def count(self, numbers: Sequence[int]) -> int:
        """How many samples these batches were seen to hold."""
        return sum(self._counts.get(number, 0) for number in numbers)

    def with_expected_outputs(self) -> Iterator[tuple[Arrays, Arrays]]:
        """The judged batches. The source gives the outputs that it has, and the float32 file any others."""
        boundary = self._boundary
        as_outputs = Boundary(inputs_as_nchw=boundary.outputs_as_nchw)
        for feed in self._batches(self.judged):
            sent = self._for_the_file(feed)
            try:
                theirs = laid_out(self._run_source(feed), as_outputs) if self._run_source else {}
                expected = {boundary.renamed_outputs.get(name, name): x for name, x in theirs.items()}
                if not any(array.dtype.kind == "f" for array in expected.values()):
                    expected = self._run_plain(sent) | expected
            except RunError as error:
                raise UsageError(f"the model fails on a sample ({error}): leave that one out") from error
            yield sent, expected
