"""Writing a lowered model. At every moment the output is whole: the earlier model, or the new one.

It imports `onnx_file`, and `targets` to check that the file loads.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Model
from flow2onnx.onnx_file.encoder import External, Stream, encode
from flow2onnx.writer.atomic_files import Staging, check_place, writing

LARGEST_FILE = 2**31 - 2**20  # protobuf reads less than 2 GB
_NAME_IN_ARCHIVE = "__MODEL_PROTO.onnx"  # what programs written for tf2onnx unpack


@dataclass(frozen=True)
class Draft:
    """A model in the staging folder, ready to be run."""

    model: Model
    stage: Staging
    path: Path
    external: External | None  # None if the file holds all its weights
    size: int
    is_for_archive: bool = False

    def publish(self) -> list[Path]:
        """Put the model in place. Gives its file, and that of its external data if there is one."""
        stage = self.stage
        if self.external and not self.is_for_archive:
            return publish_with_data({stage.target.name: self}, self.external)
        stage.put_in_place(self._archive() if self.is_for_archive else self.path)
        return [stage.target]

    def _archive(self) -> Path:
        import zipfile

        path = self.stage.folder / "archive"
        members = {_NAME_IN_ARCHIVE: self.path}
        if self.external:
            members[self.external.location] = self.stage.folder / self.external.location
        with writing(self.stage.target), zipfile.ZipFile(path, "w") as archive:
            for name, member in members.items():
                # A bare ZipInfo has a fixed date, so the same model gives the same bytes.
                with (
                    member.open("rb") as file,
                    archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as entry,
                ):
                    shutil.copyfileobj(file, entry)
        return path


def publish_with_data(drafts: Mapping[str, Draft], external: External) -> list[Path]:
    """Put models in place under these names, with the data that they share: all of them, or none.

    Several files cannot be renamed at once, and no model may meet another's data, even after a kill. So an
    earlier model first gives way to an interim one, which reads the data from the staging folder.
    """
    stage = next(iter(drafts.values())).stage
    staged = replace(external, location=f"{stage.folder.name}/{external.location}")
    renames = [
        (stage.write(f"interim{index}", encode(draft.model, staged).chunks()), name)
        for index, (name, draft) in enumerate(drafts.items())
        if stage.target.with_name(name).exists()
    ]
    data = stage.folder / external.location
    if external.content.size:
        renames.append((stage.duplicate(data) if renames else data, data.name))
    stage.put_all_in_place(renames + [(draft.path, name) for name, draft in drafts.items()])
    names = [*drafts, data.name] if external.content.size else drafts
    return [stage.target.with_name(name) for name in names]


def is_archive(output: Path) -> bool:
    return output.suffix.lower() == ".zip"


def data_path(output: Path) -> Path:
    """Where a model's external data goes."""
    return Path(f"{os.path.realpath(output)}.data")


def write_draft(model: Model, stage: Staging, *, external_data: bool = False) -> Draft:
    """Weights go to a file of their own if `external_data`, or if one file cannot hold them.

    With `external_data`, a target that ends in .zip becomes an archive of both files.
    """
    external = External(data_path(stage.target).name)
    encoded = encode(model, external if external_data else None)
    if encoded.size > LARGEST_FILE and not external_data:
        encoded = encode(model, external)
    path = write_graph(encoded, stage, "model.onnx")
    if external.content.size:
        check_place(data_path(stage.target), stage.inputs)
        stage.write(external.location, external.content.chunks())
    size, is_for_archive = encoded.size + external.content.size, external_data and is_archive(stage.target)
    return Draft(model, stage, path, external if external.content.size else None, size, is_for_archive)


def write_graph(encoded: Stream, stage: Staging, name: str) -> Path:
    if encoded.size > LARGEST_FILE:
        raise UnsupportedError("the graph and its strings exceed the 2 GB that an ONNX file can hold")
    return stage.write(name, encoded.chunks())
