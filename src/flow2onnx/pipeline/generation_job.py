"""The job of `--task text-generation`: from a language model to its step, in a folder with configs.

It is a conversion with one more pass, which derives the step, and with a check of its own. The package
`generation/` has both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.clone import Clone
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.attention import HEADS, SIZE
from flow2onnx.generation.check import REFERENCE, StepCheck
from flow2onnx.generation.continuation import continue_a_prompt
from flow2onnx.generation.decoding import feed_for
from flow2onnx.generation.figures import Continuation, Generation, Quality
from flow2onnx.generation.interface import KEPT_TOKENS, Inputs, Layers
from flow2onnx.generation.last_tokens import keep_last_tokens, pick_tokens
from flow2onnx.generation.quality import measure_quality
from flow2onnx.generation.step import derive_step
from flow2onnx.generation.texts import users_texts, written_texts
from flow2onnx.ir import Model
from flow2onnx.optimizer import FUSE_ROTATIONS, Pass
from flow2onnx.options import Options, Progress, Verification
from flow2onnx.pipeline.jobs import Conversion
from flow2onnx.pipeline.report import Report
from flow2onnx.precision.baseline import Baseline
from flow2onnx.precision.stage import Lowering
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.errors import RunError, Stopped
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.language_model import LOGITS
from flow2onnx.targets.onnxruntime.group_query_attention import GROUP_QUERY_ATTENTION
from flow2onnx.targets.target import StepForm
from flow2onnx.verify import Replay, Status, Verdict
from flow2onnx.verify.verdict import Difference
from flow2onnx.writer.generation_configs import DecoderDescription, config_files

if TYPE_CHECKING:
    from flow2onnx.precision.one_scheme import Lowered
    from flow2onnx.verify.models.target_file import TargetFile

# What the configs state if neither the graph nor the model's files set a limit.
_USUAL_CONTEXT_LENGTH = 32768


class TextGeneration(Conversion):
    """From a language model of Keras to the step that onnxruntime-genai runs."""

    def __init__(self, source: SourceModel, options: Options, verification: Verification | None) -> None:
        super().__init__(source, options, verification)
        assert source.language_model
        self._model = source.language_model
        if FUSE_ROTATIONS not in self.passes:
            raise UnsupportedError(
                "the step of a language model needs the optimizer: leave out --no-optimize"
            )
        after = self.passes.index(FUSE_ROTATIONS) + 1
        self.passes = [*self.passes[:after], Pass("derive the step", self._derive), *self.passes[after:]]
        self._layers: Layers
        self._inputs_of_step: Inputs
        self._is_cache_in_place: bool | None = None
        # These are set on the way if the precision is lowered.
        self._judged_texts: Array | None = None
        self._float32_verdict: Verdict | None = None
        self._verdict_of_search: Verdict | None = None
        # These are set by the check.
        self._continuation: Continuation | None = None
        self._quality: Quality | None = None

    def _derive(self, b: Builder) -> None:
        self._layers = derive_step(b)
        self._inputs_of_step = Inputs.of(b.model)
        if not (self.target.step_form or StepForm()).gives_all_logits:
            pick_tokens(b)
        if self._model.tokenizer:
            b.model.notes += self._model.tokenizer.notes

    @property
    def context_length(self) -> int:
        """The most tokens that the configs allow a text to have."""
        limits = [self._layers.context_length, self._model.context_length]
        return min(filter(None, limits), default=_USUAL_CONTEXT_LENGTH)

    @property
    def verifies_draft(self) -> bool:
        return self.verification is not None

    def start_source(self) -> None:
        """Start nothing: the source runs in this process, which holds its weights anyway."""

    def apply_names(self, model: Model) -> None:
        """Name only the graph. The inputs and outputs have the names that the runtimes expect."""
        model.name = self.options.graph_name or model.name

    def finish(self, b: Builder) -> None:
        keep_last_tokens(b)

    def side_files(self, model: Model) -> dict[str, bytes]:
        """Return the files that go beside the finished step: the configs, and the tokenizer's."""
        caches = list(self._inputs_of_step.empty_caches.values())
        self._is_cache_in_place = any(node.op == GROUP_QUERY_ATTENTION for node in model.graph.nodes)
        description = DecoderDescription(
            layers=len(caches) // 2,
            query_heads=self._layers.query_heads,
            kv_heads=caches[0].shape[HEADS],
            head_size=caches[0].shape[SIZE],
            hidden_size=self._layers.hidden_size,
            vocabulary_size=self._model.vocabulary_size,
            context_length=self.context_length,
            takes_positions=self._inputs_of_step.takes_positions,
            shares_cache_buffer=self._is_cache_in_place,
            family=self._model.family,
        )
        tokenizer = self._model.tokenizer
        return {**(tokenizer.files if tokenizer else {}), **config_files(description, tokenizer)}

    def report(self, verdict: Verdict | None) -> Report:
        generation = Generation(
            self._model.family,
            len(self._inputs_of_step.empty_caches) // 2,
            self.context_length,
            self._is_cache_in_place,
            self._continuation,
            self._quality,
        )
        return replace(super().report(verdict), generation=generation)

    def lowering(self, b: Builder, replay: Replay, progress: Progress) -> Lowering:
        """Verify the float32 step, and return it with the texts on which the search measures it."""
        precision = self.options.precision
        assert precision
        texts = self._users_texts
        if texts is None or self.verification:
            with TemporaryDirectory(prefix="flow2onnx-") as folder:
                plain = Clone(b).builder
                self.finish(plain)
                file = replay.write_trial(plain, Path(folder), self.target).path
                if self.verification:
                    self._float32_verdict = self._check.verdict(file, self._inputs_of_step, (), progress)
                texts = self._texts_for(file, progress)
        self._judged_texts = texts
        feeds = [self._feed_of_all_logits(b, text[None]) for text in texts]
        one_token = self._feed_of_all_logits(b, texts[:1, :1])
        baseline = Baseline(None, self.boundary, replay, None, logits=LOGITS, timed_feed=one_token)
        return Lowering(b, self.target, replace(precision, sample_inputs=feeds), baseline)

    def settle_precision(self, lowered: Lowered) -> Lowered:
        super().settle_precision(lowered)
        self._verdict_of_search = lowered.verdict
        if lowered.evidence is None:
            self._judged_texts = None
            return lowered
        assert self._judged_texts is not None
        self._judged_texts = self._judged_texts[list(lowered.judged)]
        are_generated = self._users_texts is None
        return lowered._replace(evidence=replace(lowered.evidence, samples_are_generated=are_generated))

    def hold_to_budget(self, file: Path, progress: Progress) -> None:
        """Have `verify` hold a file that was written earlier to the budget, and not to the tolerances."""
        self._judged_texts = self._texts_for(file, progress)[::4]

    @cached_property
    def _users_texts(self) -> Array | None:
        asked = self.options.precision or self.verification
        given = asked.sample_inputs if asked else None
        return None if given is None else users_texts(given, self._model, self._layers.context_length)

    def _texts_for(self, file: Path, progress: Progress) -> Array:
        """Return the user's texts, or else texts that this file writes."""
        if self._users_texts is not None:
            return self._users_texts
        try:
            with ONNXRUNTIME.child() as child:
                run = ONNXRUNTIME.open(child, file).run
                return written_texts(run, self._inputs_of_step, self._model, self.context_length, progress)
        except RunError as error:
            raise UnsupportedError(f"the model cannot write sample texts in onnxruntime: {error}") from error

    def _feed_of_all_logits(self, b: Builder, ids: Array) -> Arrays:
        """Return the feed on which the unfinished step `b` gives the logits of all tokens of one text."""
        feed = feed_for(ids, np.ones_like(ids), self._inputs_of_step) | self._inputs_of_step.empty_cache(1)
        if any(value.name == KEPT_TOKENS for value in b.model.graph.inputs):
            feed[KEPT_TOKENS] = np.arange(ids.shape[1])[None]
        return feed

    @cached_property
    def _check(self) -> StepCheck:
        assert self.verification
        return StepCheck(self.source, self._layers, self.verification, self._users_texts)

    def verify(
        self, file: Path, replay: Replay | None, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        """Check the file through its cache, then its tokenizer, and then the folder in onnxruntime-genai."""
        if self._judged_texts is None:
            verdict = self._check.verdict(file, self._inputs_of_step, targets, progress)
        else:
            verdict = self._verdict_on_budget(file, self._judged_texts, progress)
        if verdict.status != Status.VERIFIED:
            return verdict
        if tokenizer := self._model.tokenizer:
            if tokenizer.difference:
                return replace(verdict, status=Status.MISMATCH, reason=tokenizer.difference)
            reason = f"{verdict.reason}; the tokenizer agrees on {tokenizer.checked_texts} awkward texts"
            verdict = replace(verdict, reason=reason) if tokenizer.checked_texts else verdict
        progress("generating")
        try:
            self._continuation = continue_a_prompt(
                file, self._inputs_of_step, self._model, self.context_length
            )
        except Stopped as error:
            return replace(verdict, notes=(*verdict.notes, f"no text was generated: {error}"))
        except RunError as error:
            return replace(verdict, status=Status.MISMATCH, reason=f"the folder does not generate: {error}")
        return verdict

    def _verdict_on_budget(self, file: Path, texts: Array, progress: Progress) -> Verdict:
        """Measure a file of lower precision through its cache, and hold it to the budget."""
        precision = self.options.precision
        assert precision
        for earlier in (self._float32_verdict, self._verdict_of_search):
            if earlier and earlier.status != Status.VERIFIED:
                return earlier
        try:
            with ONNXRUNTIME.child() as child:
                run = ONNXRUNTIME.open(child, file).run
                are_generated = self._users_texts is None
                quality = measure_quality(
                    run, self._inputs_of_step, self._model, texts, are_generated, progress
                )
        except RunError as error:
            status = Status.NOT_VERIFIED if isinstance(error, Stopped) else Status.MISMATCH
            return Verdict(status, f"onnxruntime has not run the file through its cache: {error}")
        self._quality = quality
        is_met = quality.decibels >= precision.budget
        figure = f"{quality.decibels:.1f} dB"
        reason = (
            f"{precision.name} {'meets' if is_met else 'misses'} --min-snr {precision.budget:g} against"
            f" {REFERENCE}, with {figure} through the cache"
        )
        if self._float32_verdict:
            reason += f"; in float32, {self._float32_verdict.reason}"
        difference = Difference(LOGITS, is_met, None, figure, quality.decibels, quality.top1)
        return Verdict(
            Status.VERIFIED if is_met else Status.MISMATCH, reason, REFERENCE, len(texts), (difference,)
        )
