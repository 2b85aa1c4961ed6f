"""Giving KerasHub the JSON files of a preset in plain UTF-8, which is all that it reads.

Users edit these files, as to name their labels, and an editor on Windows may then save them with a byte order
mark, or in UTF-16.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.preset.folder import Preset
from flow2onnx.readers.sniffing import text_of

PRESET_UTILS = "keras_hub.src.utils.preset_utils"  # the module through which KerasHub opens every preset
# These take `get_file` from that module as they are imported. Inside the block they would keep ours for good.
_IMPORTED_ON_USE = (
    "keras_hub.src.utils.transformers.preset_loader",
    "keras_hub.src.utils.timm.preset_loader",
)


@contextmanager
def json_in_utf8(preset: Preset) -> Iterator[None]:
    """While the block runs, KerasHub is given a copy in UTF-8 of each JSON file that it asks for."""
    preset_utils = import_framework(PRESET_UTILS)
    for name in _IMPORTED_ON_USE:
        import_framework(name)
    get_file = preset_utils.get_file
    with tempfile.TemporaryDirectory(prefix="flow2onnx-") as scratch:

        def get_file_or_copy(location: str, name: str) -> str:
            path: str = get_file(location, name)  # which raises the error that KerasHub expects for no file
            # Keras's index of shards is not copied, since Keras looks for the shards in the same folder.
            if not name.endswith(".json") or name.endswith(".weights.json"):
                return path
            copy = Path(scratch, Path(name).name)
            copy.write_text(text_of(preset.file(name).read_bytes()), encoding="utf-8")
            return str(copy)

        with patch.object(preset_utils, "get_file", get_file_or_copy):
            yield
