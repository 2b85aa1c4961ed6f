"""Reading a language model's tokenizer, and giving it in Hugging Face's format, which the runtimes read.

    original          keeps the tokenizer.json of a Hugging Face folder
    hub_tokenizers    loads one of KerasHub's tokenizers, and makes that file of it, with these two:
    byte_pairs        the steps for a vocabulary and its merges
    sentence_pieces   the steps for a SentencePiece model
    spec              what the files of all kinds have in common
    check             compares the ids with the source's

`files` only collects a tokenizer's files as they are, for a model that is converted without a task.
"""

from pathlib import Path
from typing import Any

from flow2onnx.readers.tokenizers.files import read_tokenizer_files
from flow2onnx.readers.tokenizers.hub_tokenizers import from_hub_tokenizer, load_foreign, load_own
from flow2onnx.readers.tokenizers.original import SourceFolder
from flow2onnx.source.tokenizer import SPEC_FILE, Tokenizer


def tokenizer_of_preset(folder: Path) -> Tokenizer | None:
    """Return the checked tokenizer of a KerasHub preset or a Hugging Face folder, or None if it has none."""
    files = read_tokenizer_files(folder)
    if not files:
        return None
    source = SourceFolder.of(folder, files)
    if "registered_name" not in source.json("config.json"):
        return source.kept() if SPEC_FILE in files else load_foreign(source)
    if SPEC_FILE not in files:  # which in KerasHub's own preset is a config of Keras
        return None
    return load_own(source)


def tokenizer_of_model(model: Any) -> Tokenizer | None:
    """Return the checked tokenizer of a KerasHub task, or None if its preprocessor has none."""
    preprocessor = getattr(model, "preprocessor", None)
    tokenizer = getattr(preprocessor, "tokenizer", None)
    if tokenizer is None:
        return None
    return from_hub_tokenizer(tokenizer, adds_start=getattr(preprocessor, "add_start_token", True))
