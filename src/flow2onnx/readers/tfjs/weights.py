"""The weights of a TensorFlow.js model. Those of a group lie end to end, across the borders of its shards."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.files import damaged, map_file, path_inside, read_head
from flow2onnx.readers.protobuf.values import read_only, stored_shape, string_array

_DTYPES = ("float32", "int32", "bool", "complex64")
_QUANTIZED_DTYPES = ("uint8", "uint16", "float16")
# Each mapping holds a file descriptor, and the converter's shards of 4 MB make many of a large model.
_MAX_MAPPED_SHARDS = 200


class _Shards:
    """The files of a group as one run of bytes."""

    def __init__(self, paths: Sequence[Path], mapped: bool) -> None:
        self._paths = paths
        self._data = [memoryview(_content(path, mapped)) for path in paths]
        self._ends = [0, *itertools.accumulate(map(len, self._data))]
        self._position = 0

    def take(self, size: int) -> bytes | memoryview:
        start, end = self._position, self._position + size
        if end > self._ends[-1]:
            raise self._misfit(f"they hold {self._ends[-1]:,} bytes, fewer than the model lists")
        self._position = end
        touched = range(bisect.bisect_right(self._ends, start) - 1, bisect.bisect_left(self._ends, end))
        pieces = [self._data[n][max(start - self._ends[n], 0) : end - self._ends[n]] for n in touched]
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def check_end(self) -> None:
        if self._position != self._ends[-1]:
            raise self._misfit(f"they hold {self._ends[-1]:,} bytes, but the model lists {self._position:,}")

    def _misfit(self, detail: str) -> ModelError:
        if not self._paths:
            return ModelError("the model lists weights but no file for them: export it again")
        sizes = [len(data) for data in self._data]
        # All shards but the last have one size.
        odd = [path for path, size in zip(self._paths[:-1], sizes) if size < max(sizes)]
        return damaged(
            f"the weight shard {(odd or self._paths[-1:])[0]}", f"with the others of its group, {detail}"
        )


def _content(path: Path, mapped: bool) -> Any:
    return map_file(path) if read_head(path, "the weight shard") and mapped else path.read_bytes()


class Weights(NamedTuple):
    arrays: dict[str, np.ndarray]  # by name, in the manifest's order
    files: list[Path]


def read_weights(model_file: Path, manifest: Any) -> Weights:
    """Quantized weights come out as TensorFlow.js uses them."""
    weights = Weights({}, [])
    try:
        for group in manifest:
            paths = [path_inside(model_file, name) for name in group["paths"]]
            weights.files.extend(paths)
            shards = _Shards(paths, mapped=len(weights.files) <= _MAX_MAPPED_SHARDS)
            for spec in group["weights"]:
                array = _decode(spec, shards)
                if spec.get("group") != "optimizer":
                    weights.arrays[str(spec["name"])] = read_only(array)
            shards.check_end()
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise damaged(model_file, f"its weightsManifest is malformed: {error!r}") from error
    return weights


def _decode(spec: Mapping[str, Any], shards: _Shards) -> np.ndarray:
    shape = stored_shape(map(int, spec["shape"]))
    count, dtype, quantization = math.prod(shape), spec["dtype"], spec.get("quantization")
    if dtype == "string":
        texts = (bytes(shards.take(int.from_bytes(shards.take(4), "little"))) for _ in range(count))
        return string_array(texts).reshape(shape)
    stored = quantization["dtype"] if quantization else dtype
    if dtype not in _DTYPES or (quantization and stored not in _QUANTIZED_DTYPES):
        raise UnsupportedError(
            f"the weight {spec['name']!r} is {dtype} stored as {stored}, unknown to TensorFlow.js"
        )
    values = np.frombuffer(shards.take(count * np.dtype(stored).itemsize), stored)
    if quantization and stored != "float16":
        values = values * float(quantization["scale"]) + float(quantization["min"])
        values = np.floor(values + 0.5) if dtype == "int32" else values
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False).reshape(shape)
