"""onnxruntime-genai's tokenizer. It reads Hugging Face's files, but has an implementation of its own."""

import json
from collections.abc import Sequence
from pathlib import Path

from flow2onnx.runtimes.genai import CONFIG_FILE, library

# The library loads a tokenizer only from a folder with this file. This is the smallest that it accepts.
LEAST_CONFIG = {CONFIG_FILE: json.dumps({"model": {"type": "decoder", "context_length": 1}}).encode()}


class Runner:
    """The tokenizer in a folder that has a `genai_config.json`. The folder needs no model."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = library().Tokenizer(str(folder))
        self._tokenizer.update_options(add_special_tokens="true")  # without this, it has no start token

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[int(id) for id in self._tokenizer.encode(text)] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids))
