"""Verifying a step as it will be used: a prompt, and then one token at a time through the cache.

The source sees each text whole and alone, without a cache and without padding. The file sees the texts in
batches that are padded on the left and on the right, and one long text in pieces. That one goes past the
longest sliding window.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flow2onnx.generation.decoding import Decoder, padded
from flow2onnx.generation.interface import Inputs, Layers
from flow2onnx.options import Progress, Verification
from flow2onnx.precision.measurement import centred
from flow2onnx.runtimes import Array, Run
from flow2onnx.runtimes.errors import Missing, RunError, Stopped
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.language_model import INPUT_IDS, LOGITS
from flow2onnx.verify import Status, Verdict
from flow2onnx.verify.compare.agreement import Agreement
from flow2onnx.verify.compare.rounding_noise import RoundingNoise
from flow2onnx.verify.models.reference import Reference, describe_source
from flow2onnx.verify.models.target_file import Rejected, TargetFile
from flow2onnx.verify.models.unrounded import start_unrounded
from flow2onnx.verify.samples.private_errors import withholding_values
from flow2onnx.verify.samples.spec import Sample
from flow2onnx.verify.tolerances import BFLOAT16, compare
from flow2onnx.verify.verdict import Difference

_PROMPT_LENGTHS = (5, 9, 1)  # of the texts in a batch
_STEPS = 6
_SHORT_WINDOW = 32  # the texts in a batch go past a window of up to this size too
_LONG_TEXT = 48  # tokens, unless a window is longer
_PIECE = 256  # tokens of a prompt that are fed at once, which bounds the size of the logits
REFERENCE = "Keras"


class _Texts(NamedTuple):
    """Texts of one length, each of which is a prompt and the tokens that are then fed one at a time."""

    ids: Array  # [texts, length]. Behind a short prompt and its steps, some ids are left over.
    prompt_lengths: Sequence[int]
    steps: int

    @property
    def prompts(self) -> list[Array]:
        return [text[:length] for text, length in zip(self.ids, self.prompt_lengths)]

    @property
    def later_ids(self) -> Array:
        """The ids [texts, steps] that follow the prompts."""
        return np.array([text[length:][: self.steps] for text, length in zip(self.ids, self.prompt_lengths)])

    @property
    def wanted_count(self) -> int:
        """How many tokens at the end of the texts hold all those whose logits are compared."""
        return int(self.ids.shape[1]) - min(self.prompt_lengths) + 1

    def compared(self, logits: Array) -> Array:
        """Pick the logits of each prompt's last token and of the steps. Earlier ones may be left out."""
        left_out = self.ids.shape[1] - logits.shape[1]
        starts = [length - 1 - left_out for length in self.prompt_lengths]
        return np.stack([row[start:][: self.steps + 1] for row, start in zip(logits, starts)])


class _Case(NamedTuple):
    """One way of feeding texts to the file."""

    description: str
    texts: _Texts
    expected: Array  # [texts, steps + 1, vocabulary]
    feed_prompts: Callable[[Decoder], Array]  # gives the logits of the prompts' last tokens


class StepCheck:
    """Some texts and the source's logits for them, against which any number of files can be checked."""

    def __init__(
        self,
        source: SourceModel,
        layers: Layers,
        settings: Verification,
        tokens: Array | None,
        least_decibels: float | None = None,
    ) -> None:
        """The texts are made of `tokens`, or else of ids that are drawn at random.

        With `least_decibels`, the file is held to that ratio of signal to error, and not to the tolerances.
        """
        self._least_decibels = least_decibels
        assert source.language_model
        self._source, self._model, self._settings = source, source.language_model, settings
        self._window = window = layers.longest_window or 0
        most = layers.most_tokens or sys.maxsize
        random = np.random.default_rng(0)

        def ids_of_shape(*shape: int) -> Array:
            drawn = random.integers(self._model.vocabulary_size, size=shape)
            return drawn if tokens is None else np.resize(tokens, shape)

        lengths = [min(length, most - 2) for length in _PROMPT_LENGTHS]
        steps = min(_STEPS + (window if window <= _SHORT_WINDOW else 0), most - max(lengths))
        self._batch = _Texts(ids_of_shape(len(lengths), max(lengths) + steps), lengths, steps)
        self._long_length = length = min(max(_LONG_TEXT, window + _STEPS + 2), most)
        steps = min(_STEPS, length - 2)
        self._long_text = _Texts(ids_of_shape(1, length), [length - steps], steps)

    def verdict(
        self, file: Path, inputs: Inputs, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        """Compare a file with the source, in onnxruntime and in each target's runtime."""
        try:
            cases = self._cases
        except Exception as error:  # this runs the model's own code, which may raise anything
            return Verdict(Status.NOT_VERIFIED, f"{REFERENCE} fails on the texts: {type(error).__name__}")
        if not all(case.expected.std() > 0 for case in cases):
            return Verdict(Status.NOT_VERIFIED, "the logits are NaN or all alike, so a match shows nothing")
        text_count = len(self._batch.ids) + len(self._long_text.ids)
        runtimes, notes, differences = list[str](), list[str](), list[Difference]()
        for index, target in enumerate([TargetFile(ONNXRUNTIME, file), *targets]):
            name = target.runtime.name
            progress("verifying", index / (1 + len(targets)))
            try:
                found = self._logits_in(target, inputs)
            except (Missing, Rejected, Stopped) as error:
                if not index:
                    return Verdict(Status.NOT_VERIFIED, f"{name} has not run the file: {error}")
                notes.append(f"the file was not checked in {name}: {error}")
                continue
            except RunError as error:
                return Verdict(Status.MISMATCH, f"{name} fails on a text that {REFERENCE} takes: {error}")
            for case, actual in zip(cases, found):
                differences.append(difference := self._difference(actual, case))
                if not difference.matches:
                    reason = f"in {name}, {LOGITS} {difference.detail}, for {case.description}"
                    return Verdict(Status.MISMATCH, reason, REFERENCE, text_count, (difference,))
            runtimes += [name] if found else []
            notes += target.version_notes
        worst = max(differences, key=lambda each: each.largest or 0)
        past = f", past a window of {self._window}" if 0 < self._window < self._long_length else ""
        reason = (
            f"matches {REFERENCE} in {' and '.join(runtimes)} through the cache, with padding on either side"
            f" and for {self._long_length} tokens{past} (largest difference {worst.largest:.2g})"
        )
        return Verdict(Status.VERIFIED, reason, REFERENCE, text_count, (worst,), notes=tuple(notes))

    @cached_property
    def _cases(self) -> list[_Case]:
        batch, long_text = self._batch, self._long_text
        of_batch, of_long_text = (
            texts.compared(self._model.last_logits(texts.ids, texts.wanted_count))
            for texts in (batch, long_text)
        )

        def feed_padded(decoder: Decoder, *, on_the_left: bool) -> Array:
            return decoder.append(*padded(batch.prompts, on_the_left=on_the_left))

        def feed_in_pieces(decoder: Decoder) -> Array:
            (prompt,) = long_text.prompts
            for piece in np.array_split(prompt, 2 + len(prompt) // _PIECE):
                logits = decoder.append(piece[None])
            return logits

        return [
            _Case(
                "a batch with padding on the left", batch, of_batch, partial(feed_padded, on_the_left=True)
            ),
            _Case(
                "a batch with padding on the right", batch, of_batch, partial(feed_padded, on_the_left=False)
            ),
            _Case(f"a text of {self._long_length} tokens", long_text, of_long_text, feed_in_pieces),
        ]

    def _logits_in(self, target: TargetFile, inputs: Inputs) -> list[Array]:
        """Return the file's logits for each case, or none from a runtime that only builds the file."""
        with target.runtime.child() as child, withholding_values({INPUT_IDS: self._batch.ids}):
            run = target.open(child).run
            return [_logits_of(case, run, inputs) for case in self._cases if target.runtime.compares]

    def _difference(self, actual: Array, case: _Case) -> Difference:
        """Compare a case's logits with the source's. A mismatch is told as the plain tolerance shows it."""
        if self._least_decibels is not None:
            agreement = Agreement()
            agreement.add(centred(actual), centred(case.expected))
            decibels = agreement.decibels
            return Difference(
                LOGITS, decibels >= self._least_decibels, 0.0, f"has {decibels:.1f} dB", decibels
            )
        differences = []
        with ExitStack() as stack:
            for difference in self._comparisons(actual, case, stack):
                if difference.matches:
                    return difference
                differences.append(difference)
        return differences[0]

    def _comparisons(self, actual: Array, case: _Case, stack: ExitStack) -> Iterator[Difference]:
        """Yield ever more costly comparisons, which allow for the source's own rounding as any check does.

        First comes the plain tolerance. A source in bfloat16 is then replaced with one that computes in
        float32. Last, each logit may be off by what rounding errors in the weights move it in the source.
        """
        reference, expected = describe_source(self._source), case.expected
        feed = {INPUT_IDS: case.texts.ids}
        yield self._compared(actual, expected, reference)
        if self._settings.rtol is not None or self._settings.atol is not None:
            return
        if reference.tolerance == BFLOAT16 and (twin := start_unrounded(reference, self._source, stack)):
            reference, expected = twin, case.texts.compared(twin.run(feed)[LOGITS])
            yield self._compared(actual, expected, reference)
        for spreads in RoundingNoise(reference, stack).spreads(Sample(feed, {})):
            if (spread := spreads[LOGITS]) is not None:
                yield self._compared(actual, expected, reference, case.texts.compared(spread))

    def _compared(
        self, actual: Array, expected: Array, reference: Reference, spread: Array | None = None
    ) -> Difference:
        tolerance = reference.tolerance.overridden(self._settings.rtol, self._settings.atol)
        return compare(LOGITS, actual, expected, tolerance, spread)


def _logits_of(case: _Case, run: Run, inputs: Inputs) -> Array:
    """Run a case through the file's cache."""
    decoder = Decoder(run, inputs, len(case.texts.ids))
    return np.stack([case.feed_prompts(decoder), *decoder.follow(case.texts.later_ids)], axis=1)
