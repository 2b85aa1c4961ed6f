"""The inputs and outputs of a step, under the names that onnxruntime-genai and transformers.js expect."""

from dataclasses import dataclass

import numpy as np

from flow2onnx.ir import Model
from flow2onnx.ir.dims import symbol, typical
from flow2onnx.runtimes import Arrays
from flow2onnx.source.language_model import DIMS_OF_IDS

ATTENTION_MASK, POSITION_IDS = "attention_mask", "position_ids"
PAST, PRESENT = "past_key_values", "present"  # each is followed by ".N.key" or ".N.value"
KEPT_TOKENS = "kept_tokens"  # an input that only an unfinished step has: see last_tokens.py

BATCH, SEQUENCE = map(symbol, DIMS_OF_IDS)  # the numbers of texts, and of new tokens in each
PAST_SEQUENCE = symbol("past_sequence_length")
# This is no sum of the other two, since a runtime that updates the cache in place passes a longer one.
TOTAL_SEQUENCE = symbol("total_sequence_length")


@dataclass(frozen=True)
class Layers:
    """What deriving the step has found out about the model."""

    query_heads: int
    hidden_size: int
    longest_window: int | None  # the most tokens that a layer with a sliding window sees, itself included
    most_tokens: int | None  # the most tokens for which the step is right, or None if there is no limit


@dataclass(frozen=True)
class Inputs:
    """What a step must be fed beside its ids and its mask."""

    takes_positions: bool
    empty_caches: Arrays  # by name, each of the shape [0, heads, 0, size]

    @classmethod
    def of(cls, model: Model) -> "Inputs":
        """Read the inputs of a step's graph."""
        caches = {
            value.name: np.zeros((0, typical(value.shape[1]), 0, typical(value.shape[3])), value.dtype)
            for value in model.graph.inputs
            if value.name.startswith(f"{PAST}.")
        }
        return cls(any(value.name == POSITION_IDS for value in model.graph.inputs), caches)

    def empty_cache(self, texts: int) -> Arrays:
        """Return the cache of so many texts that have no tokens yet."""
        return {name: x.reshape(texts, *x.shape[1:]) for name, x in self.empty_caches.items()}


def present_name(past_name: str) -> str:
    """Return the output that holds the next value of a cache's input."""
    return PRESENT + past_name.removeprefix(PAST)
