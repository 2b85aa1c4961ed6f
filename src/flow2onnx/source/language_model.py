"""What a reader knows of a language model that is read for `--task text-generation`, beside its graph.

The graph of such a model is its *whole call*: from the ids of a whole text, without padding and without a
cache, to the logits of each token. `generation/` derives the step from that.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flow2onnx.source.tokenizer import Tokenizer

INPUT_IDS, LOGITS = "input_ids", "logits"  # the input and the output of the whole call
WITHOUT_THE_TASK = "without --task, it converts as a model of whole texts"  # the way out of a refusal
DIMS_OF_IDS = ("batch_size", "sequence_length")  # transformers.js knows the first by this name


@dataclass(frozen=True)
class LanguageModel:
    """A model that predicts the next token of a text."""

    family: str  # such as "Llama"
    vocabulary_size: int
    # Runs the whole call in the model's own framework. It takes ids [texts, length] and a count, and gives
    # the float32 logits of that many tokens at the end of each text.
    last_logits: Callable[[np.ndarray, int], np.ndarray]
    tokenizer: Tokenizer | None = None
    trained_length: int | None = None  # the most tokens that it was trained on, if its files say so

    @property
    def working_tokenizer(self) -> Tokenizer | None:
        """The tokenizer if it can encode. One that the format cannot express has only its end tokens."""
        return self.tokenizer if self.tokenizer and self.tokenizer.files else None
