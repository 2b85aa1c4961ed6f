"""Measuring what a lower precision costs a language model, in the figures that its users know."""

import numpy as np

from flow2onnx.generation.decoding import Decoder
from flow2onnx.generation.figures import Quality
from flow2onnx.generation.interface import Inputs
from flow2onnx.options import Progress
from flow2onnx.precision.measurement import centred
from flow2onnx.runtimes import Array, Run
from flow2onnx.source.language_model import LanguageModel
from flow2onnx.verify.compare.agreement import Agreement

_TEXTS_AT_A_TIME = 4  # the source gives all their logits at once


def measure_quality(
    run: Run, inputs: Inputs, model: LanguageModel, texts: Array, are_generated: bool, progress: Progress
) -> Quality:
    """Feed the texts to the step one token at a time, and compare its logits with the source's."""
    agreement = Agreement()
    surprises = np.zeros(2)  # the sums over all next tokens, of the file and of the source
    for start in range(0, len(texts), _TEXTS_AT_A_TIME):
        progress("measuring perplexity", start / len(texts))
        batch = texts[start : start + _TEXTS_AT_A_TIME]
        expected = model.last_logits(batch, batch.shape[1])
        for place, actual in enumerate(Decoder(run, inputs, len(batch)).follow(batch)):
            agreement.add(centred(actual), centred(expected[:, place]))
            if place + 1 < batch.shape[1]:
                surprises += [_surprise(each, batch[:, place + 1]) for each in (actual, expected[:, place])]
    perplexity, source_perplexity = np.exp(surprises / texts[:, 1:].size).tolist()
    return Quality(
        agreement.decibels, agreement.top1 or 0.0, perplexity, source_perplexity, texts.size, are_generated
    )


def _surprise(logits: Array, tokens: Array) -> float:
    """Return the sum of the negative log-probabilities that rows of logits give to one token each."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return float((np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(tokens)), tokens]).sum())
