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
from flow2onnx.generation.decoding import feed_for
from flow2onnx.generation.figures import Generation
from flow2onnx.generation.folder_check import Budget, FolderCheck
from flow2onnx.generation.interface import KEPT_TOKENS, Inputs, Layers
from flow2onnx.generation.last_tokens import keep_last_tokens, pick_tokens
from flow2onnx.generation.step import derive_step
from flow2onnx.generation.texts import users_texts, written_texts
from flow2onnx.ir import Model
from flow2onnx.optimizer import FUSE_ROTATIONS, Pass
from flow2onnx.options import Options, Precision, Progress, Verification
from flow2onnx.pipeline.jobs import Conversion
from flow2onnx.pipeline.report import Report
from flow2onnx.precision.baseline import Baseline
from flow2onnx.precision.stage import Lowering
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.language_model import LOGITS
from flow2onnx.targets.onnxruntime.group_query_attention import GROUP_QUERY_ATTENTION
from flow2onnx.targets.target import StepForm
from flow2onnx.verify import Replay, Status, Verdict
from flow2onnx.writer.generation_configs import DecoderDescription, config_files

if TYPE_CHECKING:
    from flow2onnx.precision.one_scheme import Lowered
    from flow2onnx.verify.models.target_file import TargetFile

# What the configs state if neither the graph nor the model's files set a limit.
_USUAL_CONTEXT_LENGTH = 32768
_JUDGED_ONE_IN = 4  # of the sample texts, when a file is checked again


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
        self._texts_of_search: Array
        self._budget: Budget | None = None  # with None, the file is held to the tolerances
        self._float32_verdict: Verdict | None = None
        self._verdict_of_search: Verdict | None = None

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
        limits = [self._layers.most_tokens, self._model.trained_length]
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
            self._folder_check.continuation if self.verification else None,
            self._folder_check.quality if self.verification else None,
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
                    self._float32_verdict = self._folder_check.of_float32_step(file, texts, (), progress)
                texts = self._texts_for(file, progress)
        self._texts_of_search = texts
        feeds = [self._feed_of_all_logits(b, text[None]) for text in texts]
        one_token = self._feed_of_all_logits(b, texts[:1, :1])
        baseline = Baseline(None, self.boundary, replay, None, logits=LOGITS, timed_feed=one_token)
        return Lowering(b, self.target, replace(precision, sample_inputs=feeds), baseline)

    def settle_precision(self, lowered: Lowered) -> Lowered:
        super().settle_precision(lowered)
        self._verdict_of_search = lowered.verdict
        if lowered.evidence is None:
            return lowered
        assert self.options.precision
        are_generated = self._users_texts is None
        self._budget = Budget(
            self.options.precision, self._texts_of_search[list(lowered.judged)], are_generated
        )
        return lowered._replace(evidence=replace(lowered.evidence, samples_are_generated=are_generated))

    def choose_texts_for_budget(self, precision: Precision, file: Path, progress: Progress) -> None:
        """Have `verify` hold a file that was written earlier to its budget."""
        texts = self._texts_for(file, progress)[::_JUDGED_ONE_IN]
        self._budget = Budget(precision, texts, are_generated=self._users_texts is None)

    @cached_property
    def _users_texts(self) -> Array | None:
        asked = self.options.precision or self.verification
        given = asked.sample_inputs if asked else None
        return None if given is None else users_texts(given, self._model, self._layers.most_tokens)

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
    def _folder_check(self) -> FolderCheck:
        assert self.verification
        return FolderCheck(self.source, self._layers, self._inputs_of_step, self.verification)

    def verify(
        self, file: Path, replay: Replay | None, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        """Check the step through its cache, and then the rest of its folder."""
        check = self._folder_check
        if self._budget is None:
            verdict = check.of_float32_step(file, self._users_texts, targets, progress)
        else:
            for earlier in (self._float32_verdict, self._verdict_of_search):
                if earlier and earlier.status != Status.VERIFIED:
                    return earlier
            verdict = check.of_lowered_step(file, self._budget, targets, progress)
            if self._float32_verdict:
                verdict = replace(
                    verdict, reason=f"{verdict.reason}; in float32, {self._float32_verdict.reason}"
                )
        return check.with_the_rest(verdict, file, self.context_length, progress)
