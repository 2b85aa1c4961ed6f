"""`--precision int8`: static QDQ, in the forms that runtimes fuse into integer kernels.

A *product* is a Conv, Gemm or MatMul with constant weights. A *layer* is a node together with the Relu or
Clip that follows it, if any (int8_layers.py). A tensor's *factors* stretch each of its channels before it is
quantized, so that a narrow channel uses more of the 8-bit range (equalization.py).
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import cycle

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.calibration import (
    OnOutputs,
    Quantization,
    Ranges,
    Seen,
    quantization_for,
    run_watching,
)
from flow2onnx.precision.equalization import before_pools, channel_factors
from flow2onnx.precision.growth import NO_GROWTH, Growth
from flow2onnx.precision.int8_layers import (
    WEIGHTED,
    activations_of,
    before_moves,
    integer_layers,
    main_node,
    rectified_with,
    rounds_its_result,
)
from flow2onnx.precision.int8_parameters import Surroundings, bias_fits, parameters, parameters_with
from flow2onnx.precision.int8_remedies import cheapest_first
from flow2onnx.precision.measurement import MOST_GROUPS
from flow2onnx.precision.scheme import Remedy, Scheme, rewritten, stored
from flow2onnx.precision.search import Ranked
from flow2onnx.precision.weight_rounding import InputStatistics
from flow2onnx.precision.weights import NONE_SHARED, Int8Weights, Quantized, SharedForm, channel_axis
from flow2onnx.rewrite import Rules
from flow2onnx.runtimes import Arrays
from flow2onnx.targets import Target


class Int8(Scheme):
    """Lowers products and the ops between them to integer kernels.

    Weights that no such kernel takes are only stored in 8 bits. Those are embeddings, for example, and the
    weights of a layer whose input can grow beyond any calibrated range (growth.py).

    `feeds` are the calibration batches. One run on each gives the ranges of the tensors, the statistics by
    which the weights are rounded, and the outputs for `on_outputs`. `groups` puts each batch into a numbered
    group, since the extremes of the groups tell how far new inputs will exceed a range (tails.py). A weight
    in `shared` is used in the form that it has there.
    """

    def __init__(
        self,
        b: Builder,
        target: Target,
        feeds: Iterable[Arrays],
        growth: Growth = NO_GROWTH,
        groups: Sequence[int] = range(MOST_GROUPS),
        shared: Mapping[Value, SharedForm] = NONE_SHARED,
        on_outputs: OnOutputs = lambda *_: None,
    ) -> None:
        super().__init__(b)
        self._is_symmetric = target.symmetric_int8
        self._weights_only = Int8Weights(b, target, growth, shared)
        self._sizes: dict[Value, int] = {}  # each calibrated tensor's number of elements in the first batch
        self._parameters: dict[Node, tuple[Quantized, Array | None]] = {}

        # `_given` holds the products whose weights are shared between signatures, and so quantized already.
        self._given, unfit = _shared_products(b, shared)
        candidates = integer_layers(b.model.graph, excluded={*growth.nodes, *unfit})
        products = (node for node in growth.nodes if node.op in WEIGHTED)
        self.out_of_range = {node: growth.nodes[node] for node in products} | self._weights_only.out_of_range
        # These results are quantized. Those of Gemm and MatMul are not, as their kernels can give floats.
        self._results = {layer.output for layer in candidates if rounds_its_result(layer)}

        # Calibrate. A layer with a tensor whose range cannot be covered does not run on integers.
        tensors = list(dict.fromkeys(value for layer in candidates for value in self._tensors(layer)))
        self._inputs = {
            node: InputStatistics(node) for node in map(main_node, candidates) if node.op in WEIGHTED
        }
        seen = self._calibrate(tensors, feeds, groups, on_outputs) if tensors else {}
        ranges = {value: each.range for value, each in seen.items()}
        integer = [layer for layer in candidates if all(value in ranges for value in self._tensors(layer))]
        factors = channel_factors(
            integer, ranges, {layer for layer in integer if main_node(layer) in self._given}
        )
        self._quantizations = {
            value: quantization_for(value, each, factors.get(value), is_symmetric=self._is_symmetric)
            for value, each in seen.items()
        }
        integer = [layer for layer in integer if self._has_room_for_its_bias(main_node(layer))]
        for node in self._inputs.keys() & map(main_node, integer):
            if (of_the_input := self._quantization(node[0]).factors) is not None:
                self._inputs[node].stretch(of_the_input)

        self._integer = set(integer)
        storing = set(self._weights_only.layers) - set(map(main_node, integer))
        self.layers = [node for node in b.model.graph.walk() if node in self._integer or node in storing]

    def _has_room_for_its_bias(self, node: Node) -> bool:
        """Tell whether the bias fits int32. It does unless the weights are shared, and so cannot adapt."""
        if node not in self._given:
            return True
        return bias_fits(node, self._given[node], self._quantization(node[0]).scale)

    def _calibrate(
        self, tensors: Sequence[Value], feeds: Iterable[Arrays], groups: Sequence[int], on_outputs: OnOutputs
    ) -> dict[Value, Seen]:
        """Return the ranges of these tensors, and collect the statistics of each product's input."""
        ranges = Ranges(tensors)
        # A summand in Relu(x + other) needs no range for the negative values that the Relu hides.
        partners = {x: rectified_with(x) for x in tensors if x in self._results}
        summands = {
            x: other for x, other in partners.items() if other and before_moves(other) in self._results
        }
        inputs = (product[0] for product in self._inputs)
        watched = list(dict.fromkeys([*tensors, *inputs, *summands.values()]))
        for arrays, group in zip(run_watching(self.original, watched, feeds, on_outputs), cycle(groups)):
            raised = {x: _as_far_as_it_counts(arrays[x], arrays[other]) for x, other in summands.items()}
            ranges.add(arrays | raised, group)
            self._sizes = self._sizes or {value: array.size for value, array in arrays.items()}
            for product, statistics in self._inputs.items():
                statistics.add(arrays[product[0]])
        return ranges.seen()

    def main_node(self, layer: Node) -> Node:
        return main_node(layer)

    def remedies(self, ranking: Sequence[Ranked[Node]]) -> list[Remedy]:
        tensors = {layer: self._tensors(layer) for layer in self._integer}
        return cheapest_first(ranking, tensors, self._sizes)

    def _tensors(self, layer: Node) -> list[Value]:
        """Return the tensors that have to be calibrated for this layer."""
        return [*map(self._calibrated_as, activations_of(layer)), *self._results.intersection(layer.outputs)]

    def _calibrated_as(self, value: Value) -> Value:
        """Return the tensor whose quantization parameters `value` uses.

        A layer's result that was only reshaped, sliced or pooled keeps its parameters, so that it is not
        rounded twice.
        """
        source = before_moves(value)
        return source if source in self._results else value

    def _quantization(self, value: Value) -> Quantization:
        return self._quantizations[self._calibrated_as(value)]

    def rewrite(self, b: Builder, node: Node, layer: Node) -> Sequence[Value]:
        """Return the layer in QDQ form. `node` is the copy of `layer` in the graph that `b` builds.

            op(x, w)  ->  DQ(Q(op(DQ(Q(x * input_factors)), DQ(int8_w)))) / result_factors

        A tensor without factors needs no multiplication, and a result that stays float no outer DQ(Q(...)).
        """
        if layer not in self._integer:
            return self._weights_only.rewrite(b, node, layer)
        main = node if main_node(layer) is layer else node[0].node
        assert main is not None
        inputs = []
        for value, original in zip(main.operands, activations_of(layer)):
            quantization = self._quantization(original)
            inputs.append(_rounded(b, _with_factors(b, value, quantization.factors), quantization))
        if main.op in WEIGHTED:
            inputs += self._weight_and_bias(b, layer)
        result = b.op(main.op, *inputs, **main.attrs)
        if main is not node:  # the layer ends in a Relu or a Clip
            result = b.op(node.op, result, *node.inputs[1:])
        if layer.output not in self._results:
            return [result]
        quantization = self._quantizations[layer.output]
        result = _rounded(b, result, quantization)
        return [result if quantization.factors is None else result * (1 / quantization.factors)]

    def _weight_and_bias(self, b: Builder, layer: Node) -> list[Value]:
        """Return the product's weights and its bias, if it has one, each behind a DequantizeLinear."""
        product = main_node(layer)
        of_the_input = self._quantization(product[0])
        if layer not in self._parameters:
            self._parameters[layer] = self._fit_parameters(layer)
        weight, bias = self._parameters[layer]
        steps, zeros = b.const(weight.steps, name=product[1].name), np.zeros_like(weight.scale, np.int8)
        weights = b.op("DequantizeLinear", steps, weight.scale, zeros, axis=weight.axis)
        if bias is None:
            return [weights]
        if self._is_symmetric:  # such a target rounds the bias itself
            return [weights, b.const(bias)]
        scale = of_the_input.scale * weight.scale
        return [weights, b.op("DequantizeLinear", np.rint(bias / scale).astype(np.int32), scale, axis=0)]

    def _fit_parameters(self, layer: Node) -> tuple[Quantized, Array | None]:
        """Return the layer's int8 weights and its corrected bias. Only a Conv's result can have factors."""
        product = main_node(layer)
        if product in self._given:
            return parameters_with(product, self._given[product], self._inputs[product])
        of_the_input = self._quantization(product[0])
        factors = self._quantizations[layer.output].factors if product.op == "Conv" else None
        around = Surroundings(of_the_input.scale, self._inputs[product], of_the_input.factors, factors)
        return parameters(product, around)

    def clipping(self, layers: Collection[Node], watched: Sequence[Value]) -> Builder | None:
        """Return a float32 model that simulates how these layers will clip new inputs. None if none clips.

        The calibration samples lie within the quantized ranges, so they show no clipping by themselves. This
        model shrinks their extremes by as much as new inputs are expected to lose. See tails.py.
        """
        integer = self._integer.intersection(layers)
        if not integer:
            return None
        mains = set(map(main_node, integer))
        results = self._results & {layer.output for layer in integer}

        def clip_tensors(b: Builder, node: Node, original: Node) -> Sequence[Value]:
            inputs = list(node.inputs)
            if original in mains:
                for index, value in enumerate(activations_of(original)):
                    if self._calibrated_as(value) not in results:  # a result is cut where it is made
                        inputs[index] = _with_extremes_cut(b, node[index], self._quantization(value))
            result = b.op(node.op, *inputs, **node.attrs)
            if original.output in results:
                result = _with_extremes_cut(b, result, self._quantizations[original.output])
            return [result]

        return rewritten(self.original, integer | mains, clip_tensors, watched)

    def tidy(self, b: Builder) -> None:
        _shield_float32_layers(b)


def _shared_products(
    b: Builder, shared: Mapping[Value, SharedForm]
) -> tuple[dict[Node, Quantized], list[Node]]:
    """Sort the products with a shared weight by whether an integer kernel can take its form.

    Return those for which it can, each with its weights, and the others. The form is unfit if it was made
    for a product that reads the weight along another axis, as an encoder is for its tied decoder.
    """
    fit, unfit = {}, []
    for node in b.model.graph.nodes:
        constant = stored(node.optional(1)) if node.op in WEIGHTED else None
        if constant is None or constant not in shared:
            continue
        weight, groups = shared[constant]
        if (weight.axis, groups) == (channel_axis(node, 1), node.attrs.get("group", 1)):
            fit[node] = weight
        else:
            unfit.append(node)
    return fit, unfit


def _as_far_as_it_counts(x: Array, other: Array) -> Array:
    """Raise the negative values of `x` as far as Relu(x + other) stays the same.

    If `other` is 3, the result is 0 whether x is -3 or -70. So the quantized range need only reach -3.
    """
    return np.asarray(np.maximum(x, np.minimum(-other, 0)))


def _with_extremes_cut(b: Builder, value: Value, quantization: Quantization) -> Value:
    """Shrink a tensor's extreme values by as much as quantization is expected to clip off new inputs.

    At each end of the range, the part of a value beyond the `threshold` loses the share `excess`. With a
    threshold of 4 and an excess of 0.25, the value 6 becomes 5.5.
    """
    factors = np.ones((), FLOAT32) if quantization.factors is None else quantization.factors
    low, high = quantization.tails
    # A calibration sample lies below the range only where a later Relu hides that (`_as_far_as_it_counts`).
    # The Max keeps such a value from being changed by more than one at the end of the range is.
    below = b.op("Relu", -low.threshold / factors - b.op("Max", value, -low.end / factors))
    above = b.op("Relu", value - high.threshold / factors)
    return value + below * low.excess - above * high.excess


def _with_factors(b: Builder, value: Value, factors: Array | None) -> Value:
    """Return the tensor with each channel multiplied by its factor.

    If the layer in front is lowered too, it ends in a Mul that takes the same factors out. The two cancel,
    even with MaxPool nodes in between, so that Mul is skipped and no node is added.
    """
    if factors is None:
        return value
    undoing = before_pools(value).made_by("Mul")
    if undoing is None or undoing[1] is not b.const(1 / factors):
        return value * factors
    pool = value.made_by("MaxPool")
    return b.op("MaxPool", _with_factors(b, pool[0], factors), **pool.attrs) if pool else undoing[0]


def _rounded(b: Builder, value: Value, quantization: Quantization) -> Value:
    """Return DequantizeLinear(QuantizeLinear(value)), or `value` if it has been rounded that way already."""
    constants = [b.const(quantization.scale), b.const(quantization.zero_point)]
    source = value.made_by("DequantizeLinear")
    if source and source.inputs[1:] == constants:
        return value
    return b.op("DequantizeLinear", b.op("QuantizeLinear", value, *constants), *constants)


_shield_float32_layers = Rules()


@_shield_float32_layers.rule("Conv", "ConvTranspose", "Gemm")
def _hide_the_dequantization(b: Builder, node: Node) -> Value | None:
    """Conv(DequantizeLinear(q), float weights)  ->  Conv(Max(DequantizeLinear(q), lowest), float weights)

    As it loads a file, onnxruntime quantizes the weights of a layer that stands between DequantizeLinear and
    QuantizeLinear. The Max changes no value, and keeps a layer that is meant to stay in float32 out of that
    pattern.
    """
    source = before_moves(node[0]).made_by("DequantizeLinear")
    if source is None or node[1].made_by("DequantizeLinear"):
        return None
    below_every_value = -256 * source[1].array()  # no 8-bit value is 256 steps below its zero point
    return b.op(node.op, b.op("Max", node[0], below_every_value), *node.inputs[1:], **node.attrs)
