"""Writing a model with its configs and its tokenizer into a folder, which a runtime loads as a whole.

The *side files* are all but the model and its data. Their names are the same for every model, and a preset
has some of them too. So a hidden file, the *mark*, lists the SHA-256 of each side file that we have written,
and no other side file is ever replaced or removed. The model and its data have no checksum: they are replaced
in any folder that has a mark.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from flow2onnx.errors import UsageError
from flow2onnx.files import TOKENIZER_SETTINGS, sha256_of
from flow2onnx.ir import Model
from flow2onnx.onnx_file.encoder import encode
from flow2onnx.onnx_file.streams import ExternalData
from flow2onnx.options import Progress, no_progress
from flow2onnx.source.tokenizer import SPEC_FILE
from flow2onnx.writer import Draft, write_graph
from flow2onnx.writer.atomic_files import Staging, check_place, staging, writing
from flow2onnx.writer.data_files import check_no_other_reader

MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx_data"  # the only name that transformers.js fetches
CONFIG_FILES = ("genai_config.json", "config.json")
_MARK = ".flow2onnx"
_READ_BY_RUNTIMES = (*CONFIG_FILES, "generation_config.json", SPEC_FILE, *TOKENIZER_SETTINGS)


class ModelFolder:
    """Collects a model and its side files in a staging folder, and then moves them into the output folder.

    It implements the pipeline's `Destination`. `stage` is the `Staging` that has reserved `model.onnx`.
    """

    def __init__(self, stage: Staging) -> None:
        self.stage = stage
        self.path = stage.target.parent
        self._side_files: dict[str, str] = {}  # the SHA-256 of each, by its name

    @property
    def paths(self) -> Mapping[str, Path]:
        return {"": self.stage.target}

    @property
    def staged_path(self) -> Path:
        """The folder with all that was written so far, which a runtime can load until it is published."""
        return self.stage.folder

    def write_draft(self, name: str, model: Model, /) -> Draft:
        """Stage the model. Its data is written even if it is empty, since config.json announces it."""
        external = ExternalData(DATA_FILE)
        encoded = encode(model, external)
        path = write_graph(encoded, self.stage, MODEL_FILE)
        self.stage.write(DATA_FILE, external.content.chunks())
        size = external.content.size
        return Draft(model, self.stage, path, external if size else None, encoded.size + size)

    def add_files(self, contents: Mapping[str, bytes]) -> None:
        """Stage these side files by their names, before or after the model."""
        for name, content in contents.items():
            self.stage.write(name, [content])
            self._side_files[name] = hashlib.sha256(content).hexdigest()

    def publish(self, label: str = "") -> list[Path]:
        """Put all files in place, or none. Return the paths of the model and of its data.

        With a `label` such as "mismatch", they go into a subfolder of that name, and the earlier files stay.

        Several files cannot be renamed at once, and no runtime may meet a mix of two runs, even after a
        kill. So the earlier model, its configs and the side files that this run lacks are first replaced by
        empty files, which no runtime loads. The new model and its configs come last. Meanwhile the mark lists
        the files of both runs, so that the next run accepts whatever a kill leaves.
        """
        folder = self.path / label
        _check_folder(folder, self.stage.inputs, list(self._side_files))
        earlier = _marked(folder)
        stale = {name for name, _ in earlier if (folder / name).exists()} - self._side_files.keys()
        last = [MODEL_FILE, *(name for name in CONFIG_FILES if name in self._side_files)]
        first = [name for name in (DATA_FILE, *self._side_files) if name not in last]
        emptied = [name for name in (*last, *sorted(stale)) if (folder / name).exists()]
        stage = replace(self.stage, target=folder / MODEL_FILE)
        renames = [(self._staged_mark([*earlier, *self._side_files.items()]), _MARK)]
        renames += [(stage.write(stage.new_name(), []), name) for name in emptied]
        renames += [(stage.folder / name, name) for name in (*first, *last)]
        with writing(folder):
            folder.mkdir(exist_ok=True)
        try:
            stage.put_all_in_place(renames)
        finally:
            self.stage.is_in_use = stage.is_in_use
        with writing(folder):
            for name in stale:
                (folder / name).unlink()
        stage.put_in_place(self._staged_mark(list(self._side_files.items())), _MARK)
        self.stage.remove_abandoned()
        return [folder / MODEL_FILE, folder / DATA_FILE]

    def _staged_mark(self, files: Sequence[tuple[str, str]]) -> Path:
        lines = [f"{digest}  {name}\n".encode() for name, digest in files]  # as `sha256sum` writes them
        return self.stage.write(self.stage.new_name(), lines)


@contextmanager
def model_folder(
    path: Path, inputs: Sequence[Path] = (), progress: Progress = no_progress
) -> Iterator[ModelFolder]:
    """Reserve a folder, or refuse it before any work is done. Whatever is not published is removed.

    `inputs` are the files that must never be overwritten. A new folder is removed if it stays empty.
    """
    _check_not_linked(path)  # or else `staging` would follow the link
    with staging(path / MODEL_FILE, inputs, progress) as stage:
        _check_folder(path, inputs)
        yield ModelFolder(stage)


def _check_not_linked(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is no folder: name a folder to write")
    if os.path.islink(folder / MODEL_FILE):
        raise _not_ours(folder / MODEL_FILE)


def _check_folder(folder: Path, inputs: Sequence[Path], new_names: Sequence[str] = ()) -> None:
    """Refuse a folder with a file that is not ours, if we would replace it or a runtime would read it."""
    _check_not_linked(folder)
    marked = _marked(folder)
    side_files = dict.fromkeys([*_READ_BY_RUNTIMES, *new_names, *(name for name, _ in marked)])
    for name in (*side_files, MODEL_FILE, DATA_FILE, _MARK):
        file = folder / name
        if not os.path.lexists(file):
            continue
        check_place(file, inputs)
        if file.is_symlink() or not (folder / _MARK).exists():
            raise _not_ours(file)
        with writing(file):  # An empty side file is what a killed `publish` leaves.
            if name in side_files and file.stat().st_size and (name, sha256_of(file)) not in marked:
                raise _not_ours(file)
    if (folder / DATA_FILE).exists():
        check_no_other_reader(folder / DATA_FILE, [folder / MODEL_FILE])


def _not_ours(file: Path) -> UsageError:
    return UsageError(
        f"flow2onnx has not written {file}, or it was changed since: move it away, or choose another folder"
    )


def _marked(folder: Path) -> list[tuple[str, str]]:
    """Return the name and the SHA-256 of each side file that an earlier run has written."""
    lines = []
    with suppress(OSError):
        lines = (folder / _MARK).read_text("utf-8", "replace").splitlines()
    files = [(name, digest) for digest, _, name in (line.partition("  ") for line in lines)]
    return [(name, digest) for name, digest in files if name and name == Path(name).name]
