"""`--precision int8-dynamic`: int8 weights, and activations that are quantized as the model runs.

    x @ W  ->  q, scale, zero = DynamicQuantizeLinear(x)
               Cast(MatMulInteger(q, int8 W, zero)) * (scale * scales of W)

onnxruntime fuses these nodes into one kernel. No range is calibrated, so no input can be clipped. Samples
serve to find outlier channels (`smoothing.py`), for which generated ones will do. If the user gives enough
samples, the rounding of the weights is fitted to them too.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.growth import NO_GROWTH, Growth
from flow2onnx.precision.int8_parameters import clip_pairs, row_limits, weight_pairs
from flow2onnx.precision.product_inputs import ProductInput, watch_inputs
from flow2onnx.precision.smoothing import Smoothing, absorb_constants, choose_smoothing
from flow2onnx.precision.weight_uses import SchemeByWeight, Weight, picks_rows, with_bias
from flow2onnx.precision.weights import NONE_SHARED, Int8Weights, SharedForm, scale_for
from flow2onnx.runtimes import Arrays
from flow2onnx.targets import Target

_LONGEST_ROW = 2**16  # a sum of this many products of a uint8 and an int8 still fits int32


class _Matrix(NamedTuple):
    """A weight in 8 bits: `steps`, laid out as the weight is, times a `scale` for each row."""

    steps: Array
    scale: Array
    smoothing: Smoothing | None  # whose factors have been divided out of each row
    offset: Array | None  # `center @ W`, to add to the product, since smoothing subtracts the center from x


class Int8Dynamic(SchemeByWeight):
    """Lowers the matrix products. Other weights, such as those of convolutions, are only stored in 8 bits.

    `feeds` are samples. With `fits_rounding`, they are the user's, and the weights are rounded so that their
    errors cancel on them. A weight in `shared` is used in the form that it has there.
    """

    def __init__(
        self,
        b: Builder,
        target: Target,
        feeds: Iterable[Arrays],
        growth: Growth = NO_GROWTH,
        shared: Mapping[Value, SharedForm] = NONE_SHARED,
        *,
        fits_rounding: bool = False,
    ) -> None:
        super().__init__(b, growth)
        self._weights_only = Int8Weights(b, target, growth, shared)
        self._shared = shared
        self._matrices: dict[Weight, _Matrix] = {}
        self._on_integers = {
            node: weight
            for node in self.nodes_of(self.layers)
            if (weight := self.products.get(node))
            and node not in growth.nodes
            and self._suits_integers(weight)
        }
        self._inputs_of: dict[Weight, set[Value]] = defaultdict(set)
        for node, weight in self._on_integers.items():
            self._inputs_of[weight].add(node[0])
        self._seen = watch_inputs(b, list(self._on_integers), feeds, for_rounding=fits_rounding)
        self._smoothings = {x: self._smoothing_of(x, seen) for x, seen in self._seen.items()}

    def _suits_integers(self, weight: Weight) -> bool:
        """Tell whether an integer kernel can take the weight. A shared one must have been made for that."""
        form = self._shared.get(weight.constant)
        is_fit = form is None or (form.weight.axis, form.groups) == (weight.axis, 1)
        return is_fit and weight.rows().shape[1] <= _LONGEST_ROW

    def _smoothing_of(self, x: Value, seen: ProductInput) -> Smoothing | None:
        """Choose one smoothing for all the products of a tensor, so that it is quantized only once."""
        weights = [self._on_integers[node] for node in x.consumers if node in self._on_integers]
        if not all(map(self._may_be_fitted, weights)):
            return None
        has_no_other_reader = len(weights) == len(x.consumers)
        return choose_smoothing(
            x, seen, [weight.rows() for weight in weights], has_no_other_reader=has_no_other_reader
        )

    def _may_be_fitted(self, weight: Weight) -> bool:
        """Tell whether a weight can be fitted to its input: it has only one, and is in no other signature."""
        return len(self._inputs_of[weight]) == 1 and weight.constant not in self._shared

    def rewrite(self, b: Builder, node: Node, layer: Node) -> Sequence[Value]:
        if layer in self._on_integers:
            return [with_bias(self._integer_product(b, node[0], self._on_integers[layer]), node)]
        if picks_rows(layer) and (table := self.weights[layer].get(0)) in self._inputs_of:
            return [self._rows_of_a_tied_weight(b, node[1], table)]
        if weight := self.products.get(layer):  # which may read its weight through a Transpose
            return [with_bias(node[0] @ self._weights_only.as_matrix(b, weight.constant, weight.axis), node)]
        return self._weights_only.rewrite(b, node, layer)

    def _integer_product(self, b: Builder, x: Value, weight: Weight) -> Value:
        matrix = self._matrix(weight)
        if weight.axis == 0 and self._is_tied(weight):  # it keeps its layout, and runtimes fold the Transpose
            steps = b.transpose(b.const(matrix.steps, name=weight.constant.name), [1, 0])
        else:
            steps = b.const(matrix.steps if weight.axis else matrix.steps.T, name=weight.constant.name)
        x = matrix.smoothing.applied(x) if matrix.smoothing else x
        integers, scale, zero_point = b.ops("DynamicQuantizeLinear", 3, x)
        product = b.cast(b.op("MatMulInteger", integers, steps, zero_point), FLOAT32) * (scale * matrix.scale)
        return product if matrix.offset is None else product + matrix.offset

    def _is_tied(self, weight: Weight) -> bool:
        return len(weight.constant.consumers) > 1 or weight.constant in self._shared

    def _rows_of_a_tied_weight(self, b: Builder, indices: Value, weight: Weight) -> Value:
        """Look up rows in the int8 constant that the product reads, and undo the product's smoothing."""
        matrix = self._matrix(weight)
        rows = b.cast(b.gather(b.const(matrix.steps, name=weight.constant.name), indices), FLOAT32)
        rows = rows * b.gather(matrix.scale[:, None], indices)
        return rows * matrix.smoothing.factors if matrix.smoothing else rows

    def _matrix(self, weight: Weight) -> _Matrix:
        if form := self._shared.get(weight.constant):
            return _Matrix(form.weight.steps, form.weight.scale, None, None)
        if weight not in self._matrices:
            x = next(iter(self._inputs_of[weight])) if self._may_be_fitted(weight) else None
            seen = self._seen.get(x) if x else None
            # Rounding for a product's input would add error to an embedding that shares the weight.
            seen = None if self._is_tied(weight) else seen
            self._matrices[weight] = _quantized(weight, self._smoothings.get(x) if x else None, seen)
        return self._matrices[weight]

    def tidy(self, b: Builder) -> None:
        absorb_constants(b)


def _quantized(weight: Weight, smoothing: Smoothing | None, seen: ProductInput | None) -> _Matrix:
    """Divide a weight by the smoothing factors, and round it to int8.

    The scales are such that no pair of neighbours saturates on a CPU without VNNI (`int8_parameters.py`).
    """
    rows = weight.rows().astype(FLOAT32, copy=False)
    factors = smoothing.factors if smoothing else np.ones(rows.shape[1], FLOAT32)
    steps, pairs = rows / factors, weight_pairs(rows.shape[1])
    scale = scale_for(row_limits(steps, pairs))
    if seen and seen.moments and seen.moments.count:
        steps = seen.moments.rounded(rows[None], (scale[:, None] * factors)[None])[0]
    else:
        steps = np.rint(np.divide(steps, scale[:, None], out=steps), out=steps)
    clip_pairs(steps, pairs)
    offset = None if smoothing is None or smoothing.center is None else rows @ smoothing.center
    return _Matrix(np.moveaxis(steps, 0, weight.axis).astype(np.int8, order="C"), scale, smoothing, offset)
