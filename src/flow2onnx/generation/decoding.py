"""Running a step through its cache, as a program that generates text does."""

from collections.abc import Iterator, Sequence

import numpy as np

from flow2onnx.generation.interface import ATTENTION_MASK, POSITION_IDS, Inputs, present_name
from flow2onnx.runtimes import Array, Arrays, Run
from flow2onnx.source.language_model import INPUT_IDS, LOGITS


class Decoder:
    """A batch of texts, with the cache of the tokens that they have been given so far."""

    def __init__(self, run: Run, inputs: Inputs, texts: int) -> None:
        self._run, self._inputs = run, inputs
        self._cache = inputs.empty_cache(texts)
        self._mask = np.zeros((texts, 0), np.int64)

    def append(self, ids: Array, is_real: Array | None = None) -> Array:
        """Give each text more tokens, and return the logits [texts, vocabulary] of its last real one.

        `is_real` is false for padding. By default there is none.
        """
        is_real = np.ones(ids.shape, bool) if is_real is None else is_real
        self._mask = np.concatenate([self._mask, is_real], axis=1)
        outputs = self._run(feed_for(ids, self._mask, self._inputs) | self._cache)
        self._cache = {name: outputs[present_name(name)] for name in self._cache}
        logits = outputs[LOGITS]
        last = logits.shape[1] - 1 - is_real[:, ::-1].argmax(axis=1) if logits.shape[1] > 1 else 0
        return np.asarray(logits[np.arange(len(ids)), last])

    def follow(self, ids: Array) -> Iterator[Array]:
        """Append the columns of `ids` one at a time, and yield the logits after each."""
        return (self.append(ids[:, [column]]) for column in range(ids.shape[1]))


def feed_for(ids: Array, mask: Array, inputs: Inputs) -> Arrays:
    """Return all the inputs but the cache, for new tokens that stand at the end of `mask`."""
    feed = {INPUT_IDS: ids.astype(np.int64), ATTENTION_MASK: mask.astype(np.int64)}
    if inputs.takes_positions:
        feed[POSITION_IDS] = (mask.cumsum(axis=1, dtype=np.int64) - 1).clip(0)[:, -ids.shape[1] :]
    return feed


def padded(prompts: Sequence[Array], *, on_the_left: bool) -> tuple[Array, Array]:
    """Return prompts of different lengths as one batch of ids, and which of those are real."""
    longest = max(map(len, prompts))
    is_real = np.array([np.arange(longest) < len(prompt) for prompt in prompts])
    is_real = is_real[:, ::-1] if on_the_left else is_real
    ids = np.zeros(is_real.shape, np.int64)
    ids[is_real] = np.concatenate(prompts)
    return ids, is_real
