"""Fetching the model that `hf://OWNER/NAME` names. No other source makes flow2onnx use the network."""

from collections.abc import Sequence
from pathlib import Path

from flow2onnx.errors import ModelError, UsageError
from flow2onnx.files import TOKENIZER_FILES, TOKENIZER_SETTINGS
from flow2onnx.readers.frameworks import import_framework, quiet, reason_of
from flow2onnx.readers.sniffing import is_hub_address

# A repository may hold the same weights for several frameworks, so we fetch only what KerasHub reads.
DESCRIPTIONS = ("*.json", *TOKENIZER_FILES, *TOKENIZER_SETTINGS)
WEIGHTS = ("model*.safetensors", "*.weights.h5")


def local_folder(path: Path, patterns: Sequence[str]) -> Path:
    """Return the folder of a preset. For an address, first fetch its files that match these glob patterns.

    They go into Hugging Face's own cache, and its library's settings apply, such as a token or a mirror.
    """
    if not is_hub_address(path):
        return path
    repository, _, revision = "/".join(path.parts[1:]).partition("@")
    address = f"hf://{'/'.join(path.parts[1:])}"
    if repository.count("/") != 1:
        raise UsageError(f"{address} names no model: write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION")
    hub = import_framework("huggingface_hub")
    try:
        with quiet():
            return Path(hub.snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        raise ModelError(
            f"{address} cannot be downloaded ({reason_of(error)}): check its name and the connection, and"
            " set HF_TOKEN if the model is private or gated"
        ) from error
