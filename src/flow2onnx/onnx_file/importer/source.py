"""An ONNX file: its proto, and its tensors, with external data mapped and not read."""

import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from flow2onnx.errors import ModelError, UsageError
from flow2onnx.files import damaged, map_file, path_inside
from flow2onnx.ir.dtypes import STRING, Array, DType, from_onnx_code
from flow2onnx.onnx_file.encoder import is_packed

Source: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]
_Proto = TypeVar("_Proto", bound=Message)


class OnnxSource:
    def __init__(self, model: Source) -> None:
        self.path = None if isinstance(model, onnx.ModelProto | bytes) else Path(model)
        self.label = self.path or "the ONNX model"
        self._maps: dict[Path, mmap.mmap] = {}
        if isinstance(model, onnx.ModelProto):
            self.proto = model
        else:
            self.proto = self._parse(model if isinstance(model, bytes) else memoryview(map_file(Path(model))))
        if not self.proto.graph.output:
            raise self._no_model()

    @property
    def files(self) -> list[Path]:
        return [self.path, *self._maps] if self.path else []

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            dtype = element_type(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a dim is negative")
            if dtype == STRING:
                return np.array([text(item) for item in tensor.string_data], STRING).reshape(tensor.dims)
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            data = self._external_bytes(tensor)
            if not is_packed(dtype):
                return np.frombuffer(data, dtype, math.prod(tensor.dims)).reshape(tensor.dims)
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
            return onnx.numpy_helper.to_array(packed)
        except (ValueError, TypeError, OverflowError) as error:
            raise damaged(self.label, f"the tensor {tensor.name!r} cannot be read: {error}") from error

    def embed_external_data(self, message: Message) -> None:
        """What is only carried must not refer to a file that may not stand beside the result."""
        if isinstance(message, onnx.TensorProto):
            if message.data_location == onnx.TensorProto.EXTERNAL:
                message.raw_data = onnx.numpy_helper.from_array(self.array(message)).raw_data
                message.ClearField("external_data")
                message.ClearField("data_location")
            return
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in [value] if isinstance(value, Message) else value:
                    self.embed_external_data(item)

    def _parse(self, data: Any) -> onnx.ModelProto:
        try:
            return onnx.ModelProto.FromString(data)
        except DecodeError as error:
            raise self._no_model() from error

    def _no_model(self) -> ModelError:
        return ModelError(
            f"{self.label} is no ONNX model, or is damaged or only partly downloaded: download or export it"
            " again; a TensorFlow model is converted by `flow2onnx MODEL`"
        )

    def _external_bytes(self, tensor: onnx.TensorProto) -> memoryview:
        if self.path is None:
            raise UsageError(
                f"the data of {tensor.name!r} is in another file: give the model's path, or load it with its"
                " external data"
            )
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = path_inside(self.path, text(entries.get("location", "")))
        if path not in self._maps:
            self._maps[path] = map_file(path, "the external data")
        data, start = memoryview(self._maps[path]), int(entries.get("offset", 0))
        end = start + int(entries["length"]) if "length" in entries else len(data)
        if not 0 <= start <= end <= len(data):
            raise damaged(path, f"it ends before the tensor {tensor.name!r} does")
        return data[start:end]


def element_type(code: int) -> DType:
    if code not in onnx.TensorProto.DataType.values():
        raise ModelError(
            f"the element type {code} is unknown: run `pip install -U onnx`, or export the model again"
        )
    return from_onnx_code(code)


def text(value: str | bytes) -> str:
    """Bytes that are no UTF-8 are written back as they came."""
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def fields(message: _Proto, names: str) -> _Proto:
    """A copy with these fields only."""
    copy = type(message)()
    for field, value in message.ListFields():
        if field.name in names.split():
            copy.MergeFrom(type(message)(**{field.name: _valid(value)}))
    return copy


def _valid(value: Any) -> Any:
    """Protobuf reads text that is no UTF-8 as bytes, and does not take it back."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_used(node: onnx.NodeProto) -> set[str]:
    """The tensors that `node` needs, with those that its subgraphs take from around them."""
    return set(node.input).union(*map(captured_names, subgraphs(node))) - {""}


def captured_names(graph: onnx.GraphProto) -> set[str]:
    return {output.name for output in graph.output}.union(*map(names_used, graph.node)) - defined_names(graph)


def defined_names(graph: onnx.GraphProto) -> set[str]:
    given = [*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return {item.name for item in given} | {name for node in graph.node for name in node.output}  # type: ignore[attr-defined]
