"""Declaring the inputs of the ONNX graph."""

from collections.abc import Sequence

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.formulas.rounding import widened
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import wide_type
from flow2onnx.source.graph import Ref, SourceInput
from flow2onnx.translate.boundary_casts import cast_at_boundary
from flow2onnx.translate.dim_names import shapes_with_names
from flow2onnx.translate.narrow_types import as_narrow_input


def declare_inputs(b: Builder, inputs: Sequence[SourceInput]) -> dict[Ref, Value]:
    """Add the graph's inputs, and a constant for each input that the user has fixed.

    Return them by tensor.
    """
    values = {given.ref: widened(b, b.const(given.value)) for given in inputs if given.value is not None}
    fed = [given for given in inputs if given.value is None]
    for given, shape in zip(fed, shapes_with_names(fed)):
        _refuse_unfit_dtype(given)
        declared = b.input(given.file_dtype or wide_type(given.dtype), shape, given.name)
        value = cast_at_boundary(b, declared, wide_type(given.dtype), f"the input {given.name}")
        values[given.ref] = as_narrow_input(b, value, given.dtype)
    return values


def _refuse_unfit_dtype(given: SourceInput) -> None:
    """Refuse an input that is complex, a resource or a variant. The last two are structured NumPy types."""
    if given.dtype.kind == "c" or given.dtype.names:
        kind = "complex" if given.dtype.kind == "c" else "no plain tensor"
        raise UnsupportedError(
            f"the input {given.name!r} is {kind}, which an ONNX model cannot take;"
            " export the model with real tensors as its inputs"
        )
