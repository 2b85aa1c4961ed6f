"""Giving the file's inputs and outputs other element types than the source has, by `--input-types`.

A tokenizer in C# gives int64 where the model takes int32, and a camera uint8 where it takes float32. The
source graph stays as it is, and only records the types. The translator casts at the file's boundary, and the
verifier does the same to what it feeds the source and gets back.

A cast keeps the number: the pixel 255 becomes 255.0, and is not scaled.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from flow2onnx.errors import UsageError
from flow2onnx.source.graph import DType, SourceModel

_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()


def with_boundary_types(
    source: SourceModel, inputs: Mapping[str, object], outputs: Mapping[str, object]
) -> SourceModel:
    """Return the source with the file's types recorded. The keys are names in the source."""
    if not inputs and not outputs:
        return source
    for state in source.states:
        if state.name in inputs or state.next_name in outputs:
            raise UsageError(f"{state.name!r} is state, which is fed back as it is: leave its type alone")
    changed = []
    for given in source.inputs:
        dtype = _parse(inputs[given.name], given.name) if given.name in inputs else given.dtype
        if dtype != given.dtype:
            refuse_lossy_cast(dtype, given.dtype, f"the input {given.name!r}")
            given = replace(given, file_dtype=dtype)
        changed.append(given)
    output_dtypes = {name: _parse(spelling, name) for name, spelling in outputs.items()}
    return replace(source, inputs=changed, output_dtypes=output_dtypes)


def refuse_lossy_cast(before: DType, after: DType, tensor: str) -> None:
    """Refuse a cast from a float to an integer or a bool, and one from or to a type that is not in `_TYPES`.

    Whether a float should be rounded, truncated or clipped depends on the model, so we do not guess. `tensor`
    names the tensor in the error.
    """
    after = np.dtype(np.float32) if after.name == "bfloat16" else after  # as the file computes it
    if before.name not in _TYPES or after.name not in _TYPES:
        raise UsageError(f"{tensor} holds no plain numbers, so its type cannot be changed: leave it out")
    if before.kind == "f" and after.kind != "f":
        raise UsageError(
            f"{tensor} would be cast from {before} to {after}, which loses its fractions: round and cast it"
            " in the model itself"
        )


def _parse(spelling: Any, name: str) -> DType:
    """Return the element type that the user means: its name, or a type of NumPy or of a framework."""
    text = getattr(spelling, "__name__", None) or getattr(spelling, "name", spelling)
    if text not in _TYPES:
        raise UsageError(f"{text!r} is no type for {name!r}: choose from {', '.join(_TYPES)}")
    return np.dtype(str(text))
