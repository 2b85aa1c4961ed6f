"""Writing the files of a source's tokenizer into a folder beside the model: `bert.tokenizer` for `bert.onnx`.

They get a folder of their own, since every tokenizer has the same few names for its files. Only files with
such names are ever replaced or removed there, and only if a mark shows that an earlier run has written them.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from flow2onnx.errors import UsageError
from flow2onnx.files import TOKENIZER_FILES, TOKENIZER_SETTINGS, files_matching
from flow2onnx.writer.atomic_files import Staging, check_place, writing

_MARK = ".flow2onnx"  # an empty file


class TokenizerFolder:
    """A tokenizer's files, which wait under temporary names until `publish` moves them into their folder.

    The constructor refuses a folder that cannot take them, so that the run fails before the conversion.
    """

    def __init__(self, stage: Staging, contents: Mapping[str, bytes]) -> None:
        self.path = stage.target.with_suffix(".tokenizer")
        if self.path == stage.target or (os.path.lexists(self.path) and not self.path.is_dir()):
            raise UsageError(
                f"the tokenizer needs the folder {self.path}: choose another name for the output"
            )
        if self._earlier_files() and not (self.path / _MARK).exists():
            raise UsageError(
                f"{self.path} holds a tokenizer that flow2onnx has not written: move it away, or choose"
                " another name for the output"
            )
        contents = {_MARK: b"", **contents}
        for file in [*self._earlier_files(), *(self.path / name for name in contents)]:
            check_place(file, stage.inputs)
        self._staged = {
            self.path / name: stage.write(stage.new_name(), [content]) for name, content in contents.items()
        }

    def publish(self) -> None:
        """Put the files in place. Remove an earlier tokenizer's, which a library might load instead."""
        with writing(self.path):
            for place, staged in self._staged.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                os.replace(staged, place)
            for file in set(self._earlier_files()) - self._staged.keys():
                file.unlink()

    def _earlier_files(self) -> list[Path]:
        return files_matching(self.path, TOKENIZER_FILES + TOKENIZER_SETTINGS)
