"""Reading a language model's tokenizer, and giving it in Hugging Face's format, which the runtimes read.

    original          keeps the tokenizer.json of a Hugging Face folder
    hub_tokenizers    loads one of KerasHub's tokenizers, and makes that file of it, with these two:
    byte_pairs        the steps for a vocabulary and its merges
    sentence_pieces   the steps for a SentencePiece model
    spec              what the files of all kinds have in common
    check             compares the ids with the source's

`files` collects a tokenizer's files as they are. A model that is converted without a task gets just those.

The *source* is the tokenizer that the user gave. A *spec* is the content of Hugging Face's tokenizer.json.
Its *steps* are the normalizer, the pre-tokenizer, the model and so on, which a text passes in turn.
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
    is_saved_by_keras_hub = "registered_name" in source.json("config.json")
    if not is_saved_by_keras_hub:
        return source.kept() if SPEC_FILE in files else load_foreign(source)
    # KerasHub also calls its file tokenizer.json. But that is the Keras config of a layer, and not a spec.
    return load_own(source) if SPEC_FILE in files else None


def tokenizer_of_model(model: Any) -> Tokenizer | None:
    """Return the checked tokenizer of a KerasHub task, or None if its preprocessor has none."""
    preprocessor = getattr(model, "preprocessor", None)
    tokenizer = getattr(preprocessor, "tokenizer", None)
    if tokenizer is None:
        return None
    return from_hub_tokenizer(tokenizer, adds_start=getattr(preprocessor, "add_start_token", True))
