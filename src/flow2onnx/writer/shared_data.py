"""Several models that share one file of weights, such as `model.a.onnx`, `model.b.onnx` and `model.data`."""

import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from flow2onnx.errors import UsageError
from flow2onnx.files import map_file
from flow2onnx.ir import Model
from flow2onnx.onnx_file.encoder import External, Stream, digest, encode
from flow2onnx.onnx_file.fields import StringStringEntryProto
from flow2onnx.writer import Draft, is_archive, publish_with_data, write_graph
from flow2onnx.writer.atomic_files import Staging, check_place, writing


def shared_paths(output: Path, labels: Collection[str]) -> tuple[dict[str, Path], Path]:
    """The file of each model by its label, and the file of their data."""
    if is_archive(output):
        raise UsageError("several models cannot share a .zip: name an output that ends in .onnx")
    output = Path(os.path.realpath(output))
    infixes = {label: re.sub(r"[^\w-]", "_", label) for label in labels}  # a label may hold a slash
    if len({infix.casefold() for infix in infixes.values()}) < len(labels):
        raise UsageError(f"{', '.join(labels)} would not each get a file name of its own: convert them apart")
    stem = output.name.removesuffix(".onnx")
    models = {label: output.with_name(f"{stem}.{infix}.onnx") for label, infix in infixes.items()}
    return models, output.with_name(f"{stem}.data")


class SharedData:
    """Writes the drafts of the models, each equal weight once, and then publishes them together."""

    def __init__(self, stage: Staging, labels: Collection[str]) -> None:
        self.stage = stage
        self.paths, data = shared_paths(stage.target, labels)
        for path in [*self.paths.values(), data]:
            check_place(path, stage.inputs)
        _refuse_other_readers(data, self.paths.values())
        self.external = External(data.name, identify=cache(digest))
        self.drafts: dict[str, Draft] = {}

    def write_draft(self, label: str, model: Model) -> Draft:
        content, name = self.external.content, self.paths[label].name
        parts_before, size_before = len(content.parts), content.size
        encoded = encode(model, self.external)
        path = write_graph(encoded, self.stage, name)
        with writing(self.stage.target), (self.stage.folder / self.external.location).open("ab") as file:
            file.writelines(Stream(content.parts[parts_before:]).chunks())
        size = encoded.size + content.size - size_before
        self.drafts[name] = Draft(model, self.stage, path, self.external, size)
        return self.drafts[name]

    def publish(self) -> list[Path]:
        return publish_with_data(self.drafts, self.external)


def _refuse_other_readers(data: Path, replaced: Collection[Path]) -> None:
    """A model of an earlier run would read the new data at its old offsets, and be silently wrong."""
    reference = StringStringEntryProto.key("location") + StringStringEntryProto.value(data.name)
    for path in data.parent.glob("*.onnx") if data.exists() else ():
        is_other = path not in replaced and path.is_file() and path.stat().st_size
        if is_other and map_file(path).find(reference) >= 0:
            raise UsageError(
                f"{path} reads its weights from {data.name}, which this run would replace:"
                " convert it in this run too, remove it, or choose another --output"
            )
