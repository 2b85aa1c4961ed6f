"""onnxruntime-genai, which runs the loop that generates text for a folder with a `genai_config.json`."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.runtimes.errors import import_runtime

NAME = "onnxruntime-genai"
CONFIG_FILE = "genai_config.json"


def library() -> Any:
    """Import onnxruntime-genai, or raise `Missing`."""
    return import_runtime("onnxruntime_genai", NAME, NAME)


class Runner:
    """The model in a folder."""

    def __init__(self, folder: Path) -> None:
        self._model = library().Model(str(folder))
        self._config = json.loads((folder / CONFIG_FILE).read_bytes())

    def end_tokens(self) -> list[int]:
        """Return the ids at which the folder's config has generation stop."""
        return list(np.ravel(self._config["model"]["eos_token_id"]).tolist())

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], float]:
        """Return the `count` likeliest next tokens, and the seconds that all but the first took.

        The library chooses no end token before that count is reached.
        """
        settings, length = library().GeneratorParams(self._model), len(prompt) + count
        settings.set_search_options(min_length=length, max_length=length, do_sample=False)
        generator = library().Generator(self._model, settings)
        generator.append_tokens(np.array(prompt, np.int32))
        start = time.perf_counter()
        while not generator.is_done():
            generator.generate_next_token()
        seconds = time.perf_counter() - start
        return generator.get_sequence(0)[len(prompt) :].tolist(), seconds
