"""Writing a lowered model. At every moment the output is whole: the earlier model, or the new one.

It imports `onnx_file`, and `targets` to check that the file loads.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Model
from flow2onnx.onnx_file.encoder import External, encode
from flow2onnx.writer.atomic_files import Staging, check_place, writing

LARGEST_FILE = 2**31 - 2**20  # protobuf reads less than 2 GB
_NAME_IN_ARCHIVE = "__MODEL_PROTO.onnx"  # what programs written for tf2onnx unpack


@dataclass(frozen=True)
class Draft:
    """A model in the staging folder, ready to be run."""

    model: Model
    stage: Staging
    path: Path
    data: Path | None
    size: int
    is_for_archive: bool = False

    def publish(self) -> list[Path]:
        """Put the model in place. Gives its file, and that of its external data if there is one."""
        stage = self.stage
        if self.is_for_archive:
            stage.put_in_place(self._archive())
            return [stage.target]
        if self.data is None:
            stage.put_in_place(self.path)
            return [stage.target]
        place = data_path(stage.target)
        if os.path.lexists(place) and stage.target.exists():
            self._replace_both(self.data)
        else:
            stage.put_in_place(self.data, place.name)
            stage.put_in_place(self.path)
        return [stage.target, place]

    def _replace_both(self, data: Path) -> None:
        """Two files cannot be renamed at once. In between stands a model that reads the staged data."""
        stage = self.stage
        interim = stage.write(
            "interim", encode(self.model, External(f"{stage.folder.name}/{data.name}")).chunks()
        )
        copy = stage.folder / "copy"
        with writing(stage.target):
            try:
                os.link(data, copy)
            except OSError:
                shutil.copyfile(data, copy)  # the file system has no links
        stage.is_in_use = True
        stage.put_in_place(interim)
        stage.put_in_place(copy, data.name)
        stage.put_in_place(self.path)
        stage.is_in_use = False

    def _archive(self) -> Path:
        import zipfile

        path = self.stage.folder / "archive"
        members = {_NAME_IN_ARCHIVE: self.path} | ({self.data.name: self.data} if self.data else {})
        with writing(self.stage.target), zipfile.ZipFile(path, "w") as archive:
            for name, member in members.items():
                # A bare ZipInfo has a fixed date, so the same model gives the same bytes.
                with (
                    member.open("rb") as file,
                    archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as entry,
                ):
                    shutil.copyfileobj(file, entry)
        return path


def data_path(output: Path) -> Path:
    """Where a model's external data goes."""
    return Path(f"{os.path.realpath(output)}.data")


def write_draft(model: Model, stage: Staging, *, external_data: bool = False) -> Draft:
    """Weights go to a file of their own if `external_data`, or if one file cannot hold them.

    With `external_data`, a target that ends in .zip becomes an archive of both files.
    """
    data_name = data_path(stage.target).name
    is_for_archive = external_data and stage.target.suffix == ".zip"
    encoded = encode(model, External(data_name) if external_data else None)
    if encoded.size > LARGEST_FILE and not external_data:
        encoded = encode(model, External(data_name))
    if encoded.size > LARGEST_FILE:
        raise UnsupportedError("the graph and its strings exceed the 2 GB that an ONNX file can hold")
    data = None
    if encoded.external.size:
        check_place(data_path(stage.target), stage.inputs)
        data = stage.write(data_name, encoded.external.chunks())
    path = stage.write("model.onnx", encoded.chunks())
    return Draft(model, stage, path, data, encoded.size + encoded.external.size, is_for_archive)
