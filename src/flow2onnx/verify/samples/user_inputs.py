"""Checking the user's own samples, from `--sample-inputs`, against the model's inputs.

A mistake in them is reported before anything runs, with a message that says how to save them. Left to the
source's runtime, it would only end in "not verified".
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.errors import UsageError
from flow2onnx.ir.dtypes import narrow_type, wide_array
from flow2onnx.options import SampleInputs
from flow2onnx.runtimes import Array, Arrays, decode_texts, has_shape
from flow2onnx.source.graph import spellings_of
from flow2onnx.verify.samples.sample_files import UNNAMED, list_files, read_arrays
from flow2onnx.verify.samples.spec import InputSpec

_SAVED_BFLOAT16 = np.dtype("V2")  # NumPy saves an array of bfloat16 as pairs of bytes


class UserFeeds:
    """A feed for each file of the user's. Raises `UsageError` at once if any of them does not fit the model.

    A feed is read anew whenever it is needed, so that only one is in memory at a time.
    """

    def __init__(self, given: SampleInputs, specs: Sequence[InputSpec]) -> None:
        self._files = list_files(given)
        self._specs = specs
        for index in range(len(self)):
            self.feed(index)

    def __len__(self) -> int:
        return len(self._files)

    def feed(self, index: int) -> Arrays:
        arrays = read_arrays(self._files[index])
        try:
            return user_feed(arrays, self._specs)
        except UsageError as error:
            if len(self) == 1:
                raise
            raise UsageError(f"in {self.name(index)}, {error}") from error

    def name(self, index: int) -> str:
        """Return what messages call a feed. The only one needs no name, and has an empty one."""
        if len(self) == 1:
            return ""
        content = self._files[index].content
        return str(content) if isinstance(content, Path) else f"sample {index + 1} of {len(self)}"


def user_feed(given: Mapping[str, Any], specs: Sequence[InputSpec]) -> Arrays:
    """Return the user's arrays as a feed, with the names and the element types of the model's inputs.

    A name may lack its `:0`, and the only input of a model needs no name. Raises `UsageError` if an array is
    missing, is left over, or does not fit its input.
    """
    arrays = dict(given)
    if len(specs) == 1 and list(arrays) == [UNNAMED]:
        arrays = {specs[0].name: arrays[UNNAMED]}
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


def _fitted(array: Array, spec: InputSpec) -> Array:
    """Convert an array to the input's element type, or raise `UsageError` if its shape or values do not fit.

    NumPy makes float64 and int64 by default, so floats may be rounded, and integers narrowed if no value
    changes.
    """
    dims = array.shape if spec.shape is None else spec.shape
    fits = has_shape(array, dims)
    if array.dtype == _SAVED_BFLOAT16:
        array = array.view(narrow_type("bfloat16"))
    array = wide_array(array)
    if fits and spec.dtype.hasobject and array.dtype.kind in "OSU":
        return decode_texts(array) if array.dtype.kind == "S" else array.astype(object)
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
