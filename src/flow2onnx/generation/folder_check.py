"""Checking a folder for text generation: first its step, then its tokenizer, and then what it generates.

The *step* is the folder's ONNX file. It takes new tokens and the cache of the earlier ones, and gives logits.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from flow2onnx.errors import ModelError
from flow2onnx.generation.check import REFERENCE, StepCheck
from flow2onnx.generation.continuation import continue_a_prompt
from flow2onnx.generation.figures import Continuation, Quality
from flow2onnx.generation.interface import Inputs, Layers
from flow2onnx.generation.quality import measure_quality
from flow2onnx.options import Precision, Progress, Verification
from flow2onnx.readers.tokenizers.check import AWKWARD_TEXTS, PLAIN_TEXTS, other_ids
from flow2onnx.runtimes import Array, genai
from flow2onnx.runtimes.errors import RunError, Stopped
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.language_model import LOGITS
from flow2onnx.source.tokenizer import SPEC_FILE, Tokenizer
from flow2onnx.verify import Status, Verdict
from flow2onnx.verify.models.target_file import TargetFile
from flow2onnx.verify.verdict import Difference

# `StepCheck` runs cases such as a padded batch and a long text, and compares only a few logits in each. The
# error of so few varies more than that of whole texts, so those cases may lie this many dB below the budget.
_ROOM_FOR_FEW_LOGITS = 6


class Budget(NamedTuple):
    """What a file of lower precision is held to, and on which texts."""

    precision: Precision
    texts: Array  # [texts, length]
    are_generated: bool  # whether the texts are our own, since the user gave none


class FolderCheck:
    """Checks the folders that were written for one model.

    `quality` and `continuation` hold what the last check has measured and generated, for the report.
    """

    def __init__(self, source: SourceModel, layers: Layers, inputs: Inputs, settings: Verification) -> None:
        assert source.language_model
        self._source, self._model = source, source.language_model
        self._layers, self._inputs, self._settings = layers, inputs, settings
        self.quality: Quality | None = None
        self.continuation: Continuation | None = None

    def of_float32_step(
        self, file: Path, tokens: Array | None, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        """Hold a step to the tolerances, on the user's `tokens` or else on random ones."""
        check = StepCheck(self._source, self._layers, self._settings, tokens)
        return check.verdict(file, self._inputs, targets, progress)

    def of_lowered_step(
        self, file: Path, budget: Budget, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        """Hold a step of lower precision to its budget, first on whole texts and then in `StepCheck`."""
        precision, texts, are_generated = budget
        try:
            with ONNXRUNTIME.child() as child:
                run = ONNXRUNTIME.open(child, file).run
                quality = measure_quality(run, self._inputs, self._model, texts, are_generated, progress)
        except RunError as error:
            status = Status.NOT_VERIFIED if isinstance(error, Stopped) else Status.MISMATCH
            return Verdict(status, f"onnxruntime has not run the file through its cache: {error}")
        self.quality = quality
        is_met, figure = quality.decibels >= precision.budget, f"{quality.decibels:.1f} dB"
        differences = (Difference(LOGITS, is_met, None, figure, quality.decibels, quality.top1),)
        outcome = f"--min-snr {precision.budget:g} against {REFERENCE}, with {figure} through the cache"
        if not is_met:
            reason = f"{precision.name} misses {outcome}"
            return Verdict(Status.MISMATCH, reason, REFERENCE, len(texts), differences)
        least = precision.budget - _ROOM_FOR_FEW_LOGITS
        check = StepCheck(self._source, self._layers, self._settings, texts, least_decibels=least)
        verdict = check.verdict(file, self._inputs, targets, progress)
        if verdict.status != Status.VERIFIED:
            return verdict
        reason = f"{precision.name} meets {outcome}"
        return replace(verdict, reason=reason, samples=len(texts), differences=differences)

    def with_the_rest(self, of_step: Verdict, file: Path, context_length: int, progress: Progress) -> Verdict:
        """Extend the verdict on a step to the tokenizer beside it, and to what its folder generates."""
        verdict = of_step
        if verdict.status != Status.VERIFIED:
            return verdict
        if not (file.parent / genai.CONFIG_FILE).is_file():
            note = f"no {genai.CONFIG_FILE} lies beside the file, so only the file itself was checked"
            verdict = replace(verdict, notes=(*verdict.notes, note))
        elif tokenizer := self._model.working_tokenizer:
            if fault := tokenizer.difference or _fault_of_copy(tokenizer, file.parent / SPEC_FILE):
                return replace(verdict, status=Status.MISMATCH, reason=fault)
            reason = f"{verdict.reason}; the tokenizer agrees on {tokenizer.checked_texts} awkward texts"
            verdict = replace(verdict, reason=reason)
        progress("generating")
        try:
            self.continuation = continue_a_prompt(file, self._inputs, self._model, context_length)
        except Stopped as error:
            return replace(verdict, notes=(*verdict.notes, f"no text was generated: {error}"))
        except RunError as error:
            return replace(verdict, status=Status.MISMATCH, reason=f"the folder does not generate: {error}")
        return verdict


def _fault_of_copy(tokenizer: Tokenizer, copy: Path) -> str | None:
    """Say how the tokenizer in the folder differs from the one that was compared with the source's, if so."""
    try:
        found = Tokenizer({SPEC_FILE: copy.read_bytes()})
        if found.files[SPEC_FILE] == tokenizer.files[SPEC_FILE]:
            return None
        texts = (*PLAIN_TEXTS, *AWKWARD_TEXTS)
        faults = [other_ids(str(copy), text, found.encode(text), tokenizer.encode(text)) for text in texts]
    except (OSError, ModelError):
        return f"the source has a tokenizer, and {copy} is missing or damaged"
    return next(filter(None, faults), None)
