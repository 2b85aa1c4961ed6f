"""StableHLO's select_and_scatter, which JAX writes for the gradient of a max pool or a min pool."""

import itertools
from collections.abc import Sequence

from flow2onnx.builder import Builder
from flow2onnx.formulas.indices import places_like
from flow2onnx.formulas.matrices import repeat
from flow2onnx.handlers.stablehlo.bodies import apply_body
from flow2onnx.handlers.stablehlo.common import constants
from flow2onnx.handlers.stablehlo.scatters import scatter_rows
from flow2onnx.handlers.stablehlo.slides import pad_pairs, slides_from, with_pads
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT64
from flow2onnx.translate.registry import tf_op
from flow2onnx.translate.values import Function


@tf_op("stablehlo.select_and_scatter")
def select_and_scatter(
    b: Builder,
    x: Value,
    updates: Value,
    initial: Value,
    *,
    branches: Sequence[Function],
    window_dimensions: Sequence[int] = (),
    window_strides: Sequence[int] = (),
    padding: Sequence[Sequence[int]] = (),
) -> Value:
    """Select one element in each window of `x`, and combine the window's update into that place.

    `branches` holds two bodies. The first compares the element that is selected so far with the next one, and
    is true if the selection stays. The second combines an update with the result, which starts as `initial`.
    With >= and +, windows of two and a stride of 1, x = [1, 5, 2] and the updates [10, 20] give [0, 30, 0].

    Each window's elements are visited one by one in XLA's order, so that ties and NaNs select the same one.
    All windows do that at once. An element's *place* is its index in the flattened `x`. The padding has the
    place one past the last. Only a window without any element of `x` selects it, and its update is dropped.
    """
    stays, combine = branches
    sizes = constants(b, window_dimensions)
    slides = slides_from(sizes, window_strides, pad_pairs(b, padding, x.rank), (), ())
    nowhere = b.op("Size", x)
    padded = with_pads(b, x, slides, initial), with_pads(b, places_like(b, x), slides, nowhere)
    offsets = b.const(list(itertools.product(*map(range, window_dimensions))), INT64)

    def elements_at(offset: Value) -> list[Value]:
        """Return the element that each window has at this offset, and its place in `x`."""
        found = list(padded)
        for axis, slide in enumerate(slides):
            if not slide.is_trivial:
                indices = b.range(b.dim(updates, axis)) * slide.stride + b.gather(offset, axis)
                found = [b.gather(each, indices, axis) for each in found]
        return [b.assume(each, updates.shape) for each in found]

    def step(i: Value, selected: Value, place: Value) -> list[Value]:
        element, its_place = elements_at(b.gather(offsets, i + 1))
        is_taken = ~apply_body(b, stays, [selected, element])[0]
        if any(slide.has_padding for slide in slides):
            is_taken = (its_place < nowhere) & (is_taken | (place >= nowhere))
        return [b.where(is_taken, element, selected), b.where(is_taken, its_place, place)]

    _, places = repeat(b, b.dim(offsets, 0) - 1, step, *elements_at(b.gather(offsets, 0)))
    table = b.expand(initial, [nowhere + 1])
    (table,) = scatter_rows(b, [table], b.reshape(places, [-1]), [b.reshape(updates, [-1])], combine, False)
    return b.reshape(b.slice(table, [0], [nowhere]), b.dims(x))
