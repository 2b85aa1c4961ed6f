"""The tokenizer of a language model, as the files that go into the folder for text generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flow2onnx.errors import ModelError, UsageError

SPEC_FILE = "tokenizer.json"  # the vocabulary and all steps, in the format of the `tokenizers` library
SETTINGS_FILE = "tokenizer_config.json"


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer in Hugging Face's format, and how it compared with the source's."""

    files: Mapping[str, bytes]  # by name; empty if the format cannot express it, and then a note says why
    start_token: int | None = None  # the id that is put before each prompt, if there is one
    end_tokens: tuple[int, ...] = ()  # the ids at which generation stops
    notes: tuple[str, ...] = ()
    checked_texts: int = 0  # on how many texts its ids were compared with the source's
    difference: str | None = None  # a sentence that shows the first text with wrong ids, if there is one

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt, with the start token if there is one."""
        return list(self._loaded.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without special tokens."""
        return str(self._loaded.decode([int(id) for id in ids]))

    @cached_property
    def _loaded(self) -> Any:
        library = tokenizers_library()
        try:
            loaded = library.Tokenizer.from_buffer(self.files[SPEC_FILE])
        except Exception as error:  # the library has no class of its own for errors
            raise ModelError(
                f"the tokenizers library cannot read {SPEC_FILE} ({error}): download it again"
            ) from error
        loaded.no_padding()
        loaded.no_truncation()
        return loaded


def tokenizers_library() -> Any:
    """Import Hugging Face's `tokenizers`. Its version 1 has another API, with which KerasHub fails too."""
    try:
        import tokenizers
    except ImportError as error:
        raise UsageError('this model needs tokenizers: pip install "flow2onnx[hub]"') from error
    if not tokenizers.__version__.startswith("0."):
        raise UsageError(f'tokenizers {tokenizers.__version__} is too new: pip install "tokenizers<1"')
    return tokenizers
