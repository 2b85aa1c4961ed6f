"""The user's own inputs, from `--sample-inputs`."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.errors import UsageError
from flow2onnx.readers.source import spellings_of
from flow2onnx.verify.runners import Array, Arrays, decoded, has_shape
from flow2onnx.verify.samples.values import Spec

_UNNAMED = "arr_0"  # what `numpy.savez` calls an array without a name


def user_feed(given: Path | Mapping[str, Any], specs: Sequence[Spec]) -> Arrays:
    """The arrays of `--sample-inputs`, checked against the model's inputs."""
    arrays = dict(given) if isinstance(given, Mapping) else read_arrays(Path(given))
    if len(specs) == 1 and list(arrays) == [_UNNAMED]:
        arrays = {specs[0].name: arrays[_UNNAMED]}
    feed: dict[str, Any] = {}
    for spec in specs:
        spellings = [name for name in spellings_of(spec.name) if name in arrays]
        if not spellings:
            raise UsageError(
                f"the sample inputs have no array {spec.name!r}: the model's inputs are"
                f" {', '.join(repr(spec.name) for spec in specs)}, so save them with"
                " numpy.savez(file, name=array)"
            )
        value = arrays.pop(spellings[0])
        feed[spec.name] = list(value) if spec.is_sequence else _fitted(np.asarray(value), spec)
    if arrays:
        raise UsageError(
            f"the sample inputs have an array {next(iter(arrays))!r}, which is no input: leave it out"
        )
    return feed


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file by name. That of an .npy file counts as unnamed."""
    try:
        with path.open("rb") as file:
            content = np.load(file)
            return {_UNNAMED: content} if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"cannot read the sample inputs {path} ({error}): save arrays with numpy.savez(file, name=array)"
        ) from error


def _fitted(array: Array, spec: Spec) -> Array:
    dims = array.shape if spec.shape is None else spec.shape
    fits = has_shape(array, dims)
    if fits and spec.dtype.hasobject and array.dtype.kind in "OSU":
        return decoded(array) if array.dtype.kind == "S" else array.astype(object)
    if fits and not spec.dtype.hasobject and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if spec.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    wanted = ", ".join(str(dim) if isinstance(dim, int) else "any" for dim in dims)
    raise UsageError(
        f"the sample input {spec.name!r} is {array.dtype}{list(array.shape)}, but the source takes"
        f" {'string' if spec.dtype.hasobject else spec.dtype}[{wanted}]: save it in that form"
    )
