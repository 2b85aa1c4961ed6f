"""Having the finished folder write a few tokens, in onnxruntime-genai if that is installed."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flow2onnx.generation.decoding import Decoder
from flow2onnx.generation.figures import Continuation
from flow2onnx.generation.interface import Inputs
from flow2onnx.runtimes import genai
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import Missing, RunError
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME
from flow2onnx.source.language_model import LanguageModel

_PROMPT = "The capital of France is"
_NEW_TOKENS = 16
_NEAR_TIE = 0.02  # as a share of the standard deviation of the logits


def continue_a_prompt(file: Path, inputs: Inputs, model: LanguageModel, context_length: int) -> Continuation:
    """Return what the folder of `file` writes after a short prompt.

    Raises `RunError` if onnxruntime-genai is installed, and either does not run the folder or writes other
    tokens than the file gives in onnxruntime. That checks the configs, and the update of the cache in place.
    """
    tokenizer = model.working_tokenizer
    # onnxruntime-genai takes an end token for padding if it is the last of a prompt.
    ends: Sequence[int] = model.tokenizer.end_tokens if model.tokenizer else ()
    first_ids = [id for id in range(min(4, model.vocabulary_size)) if id not in ends]
    prompt = tokenizer.encode(_PROMPT) if tokenizer else first_ids
    prompt = prompt[: context_length // 2]
    count = min(_NEW_TOKENS, context_length - len(prompt))
    with Child() as child:
        if written := _in_genai(child, file.parent, prompt, count):
            runtime, (new, seconds, ends) = genai.NAME, written
            decoder = Decoder(ONNXRUNTIME.open(child, file).run, inputs, 1)
            if len(new) < count or not _are_likeliest(decoder, prompt, new, ends):
                raise RunError(f"{runtime} writes other tokens than the file's logits choose")
        else:
            decoder = Decoder(ONNXRUNTIME.open(child, file).run, inputs, 1)
            runtime, (new, seconds) = ONNXRUNTIME.name, _generate(decoder, prompt, count)
    rate = max(count - 1, 1) / seconds
    if tokenizer is None:
        return Continuation(None, None, rate, runtime)
    start = tokenizer.decode(prompt)  # a token's text may depend on those before it, as its space does
    return Continuation(start, tokenizer.decode(prompt + new).removeprefix(start), rate, runtime)


class _Written(NamedTuple):
    """What onnxruntime-genai has generated."""

    tokens: list[int]
    seconds: float  # for all but the first
    end_tokens: Sequence[int]  # which it was kept from choosing


def _in_genai(child: Child, folder: Path, prompt: list[int], count: int) -> _Written | None:
    """Generate in onnxruntime-genai. Return None if that is not installed, or the folder has no config."""
    if not (folder / genai.CONFIG_FILE).is_file():
        return None
    try:
        runner = child.open(genai.__name__, folder)
    except Missing:
        return None
    tokens, seconds = runner.call("generate", prompt, count)
    return _Written(tokens, seconds, runner.call("end_tokens"))


def _are_likeliest(decoder: Decoder, prompt: list[int], new: list[int], end_tokens: Sequence[int]) -> bool:
    """Tell whether each new token has the largest logit but for the end tokens, or nearly ties with that."""
    for token, before in zip(new, [prompt, *([each] for each in new)]):
        (logits,) = decoder.append(np.array([before]))
        if not logits[token] >= np.delete(logits, end_tokens).max() - _NEAR_TIE * logits.std():
            return False
    return True


def _generate(decoder: Decoder, prompt: list[int], count: int) -> tuple[list[int], float]:
    """Return the likeliest next tokens, and the seconds that all but the first took."""
    new = [int(decoder.append(np.array([prompt])).argmax())]
    start = time.perf_counter()
    while len(new) < count:
        new.append(int(decoder.append(np.array([new[-1:]])).argmax()))
    return new, time.perf_counter() - start
