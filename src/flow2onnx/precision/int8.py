"""`--precision int8`: static QDQ. Each layer reads its inputs through QuantizeLinear and DequantizeLinear,
in the forms that runtimes fuse into integer kernels.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Graph, Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.calibration import Grid, calibrate
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.scheme import Scheme, stored
from flow2onnx.precision.weights import (
    LARGEST_STEP,
    Int8Weights,
    Quantized,
    by_channel,
    channel_axis,
    is_quantizable,
    quantize,
)
from flow2onnx.rewrite import Rules
from flow2onnx.targets import Target
from flow2onnx.verify.runners import Arrays

_PRODUCTS = ("Conv", "Gemm", "MatMul")
# These have integer kernels too, and spare the products around them a way through float32.
_LINKS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
_MOVES = op_kinds.RESHAPES | {"MaxPool", "Slice", "Transpose"}  # these keep their input's grid
_LARGEST_BIAS = 2**30  # in steps; the other half of an int32 is for the sum of products


class Int8(Scheme):
    """A layer is a product or a link, and is named by its last node: the Relu or Clip, if one follows.

    Weights that no integer kernel takes, such as embeddings, are only stored in 8 bits.
    """

    def __init__(self, b: Builder, target: Target, feeds: Iterable[Arrays]) -> None:
        super().__init__(b)
        self._is_symmetric = target.symmetric_int8
        self._weights_only = Int8Weights(b, target)
        self._parameters: dict[Node, tuple[Quantized, Array | None]] = {}

        candidates = _integer_layers(b.model.graph)
        self._results = {layer.output for layer in candidates if _rounds_its_result(layer)}
        averaged = {node[0]: None for node in map(_main_node, candidates) if node.op in ("Conv", "Gemm")}
        tensors = list({value: None for layer in candidates for value in self._tensors(layer)} | averaged)
        found = []
        if tensors:
            probe, has_channels = Probe(self.variant((), tensors)), [x in averaged for x in tensors]
            found = calibrate(probe, has_channels, feeds, is_symmetric=self._is_symmetric)
        self._activations = {value: activation for value, activation in zip(tensors, found) if activation}

        self._integer = {x for x in candidates if all(v in self._activations for v in self._tensors(x))}
        storing = set(self._weights_only.layers) - set(map(_main_node, self._integer))
        self.layers = [node for node in b.model.graph.walk() if node in self._integer or node in storing]

    def main_node(self, layer: Node) -> Node:
        return _main_node(layer)

    def _tensors(self, layer: Node) -> list[Value]:
        """Those whose grids the layer needs."""
        inputs = [self._grid_source(value) for value in _activations_of(_main_node(layer))]
        return [*inputs, layer.output] if layer.output in self._results else inputs

    def _grid_source(self, value: Value) -> Value:
        source = _before_moves(value)
        return source if source in self._results else value

    def _grid(self, value: Value) -> Grid:
        return self._activations[self._grid_source(value)].grid

    def rewrite(self, b: Builder, node: Node, layer: Node) -> Sequence[Value]:
        if layer not in self._integer:
            return self._weights_only.rewrite(b, node, layer)
        old = _main_node(layer)
        op = node if old is layer else node[0].node
        assert op is not None
        inputs: list[Value] = [
            _rounded(b, value, self._grid(original))
            for value, original in zip(op.operands, _activations_of(old))
        ]
        if op.op in _PRODUCTS:
            inputs += self._weight_and_bias(b, old)
        result = b.op(op.op, *inputs, **op.attrs)
        if op is not node:
            result = b.op(node.op, result, *node.inputs[1:])
        return [_rounded(b, result, self._grid(layer.output)) if layer.output in self._results else result]

    def _weight_and_bias(self, b: Builder, product: Node) -> list[Value]:
        input_scale = self._grid(product[0]).scale
        if product not in self._parameters:
            seen = self._activations.get(product[0]) if product.op != "MatMul" else None
            means = seen.channel_means if seen else None
            self._parameters[product] = _parameters(product, input_scale, means)
        weight, bias = self._parameters[product]
        zeros = np.zeros_like(weight.scale, np.int8)
        steps = b.const(weight.steps, name=product[1].name)
        weights = b.op("DequantizeLinear", steps, weight.scale, zeros, axis=weight.axis)
        if bias is None:
            return [weights]
        if self._is_symmetric:  # such a target dequantizes no int32, and rounds the bias itself
            return [weights, b.const(bias)]
        scale = input_scale * weight.scale
        return [weights, b.op("DequantizeLinear", np.rint(bias / scale).astype(np.int32), scale, axis=0)]

    def tidy(self, b: Builder) -> None:
        _shield_kept_layers(b)


def _main_node(layer: Node) -> Node:
    """A Relu or a Clip belongs to the node in front of it, with which runtimes fuse it."""
    source = layer[0].node if layer.op in ("Relu", "Clip") else None
    return source if source and source.graph is layer.graph and len(layer[0].consumers) == 1 else layer


def _rounded(b: Builder, value: Value, grid: Grid) -> Value:
    source = value.made_by("DequantizeLinear")
    if source and source.inputs[1:] == [b.const(array) for array in grid]:
        return value
    return b.op("DequantizeLinear", b.op("QuantizeLinear", value, *grid), *grid)


def _before_moves(value: Value) -> Value:
    while (move := value.made_by(*_MOVES)) and value is move.output:
        value = move[0]
    return value


def _activations_of(op: Node) -> list[Value]:
    return [op[0]] if op.op in _PRODUCTS else op.operands


def _rounds_its_result(layer: Node) -> bool:
    """Integer products of matrices can give floats, which spares the logits a rounding."""
    return _main_node(layer).op not in ("Gemm", "MatMul")


def _integer_layers(graph: Graph) -> list[Node]:
    """The products with stored weights, and the links that lie between such products."""
    layers: list[Node] = []
    rounded: set[Value] = set()
    for node in graph.nodes:
        if node.domain or not node.outputs or node.output.dtype != FLOAT32:
            continue
        is_link = node.op in _LINKS and all(_before_moves(value) in rounded for value in node.operands)
        if is_link or _is_integer_product(node):
            layers.append(_last_node(node))
            if _rounds_its_result(layers[-1]):
                rounded.add(layers[-1].output)
    wanted: set[Value] = set()
    useful = []
    for layer in reversed(layers):
        if _main_node(layer).op in _PRODUCTS or layer.output in wanted:
            useful.append(layer)
            wanted.update(map(_before_moves, _activations_of(_main_node(layer))))
    return useful[::-1]


def _is_integer_product(node: Node) -> bool:
    if node.op not in _PRODUCTS or stored(node[0]) or not is_quantizable(node[1]):
        return False
    if node.op != "Conv" and node[1].rank != 2:
        return False
    if node.attrs.get("transA") or {node.attrs.get("alpha", 1), node.attrs.get("beta", 1)} != {1}:
        return False
    bias, channels = node.optional(2), node[1].shape[channel_axis(node, 1)]
    return bias is None or (stored(bias) is not None and bias.known_shape == (channels,))


def _last_node(node: Node) -> Node:
    """The Relu or the constant Clip that alone reads the node's result, or else the node."""
    for user in node.output.consumers[:1]:
        if user.is_known and _main_node(user) is node and all(v.is_const for v in user.operands[1:]):
            return user
    return node


def _parameters(product: Node, input_scale: Array, means: Array | None) -> tuple[Quantized, Array | None]:
    """The weights in 8 bits, and a bias that makes up for their mean error on the calibration samples."""
    weight, bias = _floats(product[1]), _floats(product[2]) if product.optional(2) else None
    axis, groups = channel_axis(product, 1), product.attrs.get("group", 1)
    is_depthwise = product.op == "Conv" and weight.shape[:2] == (groups, 1) and groups > 1
    limit = 0 if is_depthwise else _largest_pair(np.moveaxis(weight, axis, 0))
    if bias is not None:
        limit = np.maximum(limit, np.abs(bias) / input_scale * LARGEST_STEP / _LARGEST_BIAS)
    quantized = quantize(weight, axis, limit)
    if means is None or not means.ndim:
        return quantized, bias
    error = by_channel(quantized.steps * quantized.broadcast_scale - weight, axis)
    error = error.reshape(groups, len(error) // groups, means.size // groups, -1).sum(axis=3)
    shift = (error @ means.reshape(groups, -1, 1)).reshape(-1).astype(FLOAT32)
    return quantized, -shift if bias is None else bias - shift


def _floats(value: Value) -> Array:
    return (stored(value) or value).array().astype(FLOAT32, copy=False)


def _largest_pair(weight: Array) -> Array:
    """Per output channel of [outputs, inputs, ...]: the largest sum of two weights that are added first.

    On x86 without VNNI, products of uint8 and int8 are added in pairs, in 16 bits that saturate. The pairs
    are neighbours along the input channels. If no two of them add up to more than 128 steps, nothing
    saturates, as 255 * 128 < 2**15. That costs about half a bit, where the usual 7-bit weights cost one.
    """
    rows = np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
    stride = 1 if weight.shape[1] % 2 else 2  # with an odd count, a kernel may or may not pad each pixel
    return np.asarray(np.abs(rows[:, :-1:stride] + rows[:, 1::stride]).max(axis=1, initial=0))


_shield_kept_layers = Rules()


@_shield_kept_layers.rule("Conv", "ConvTranspose", "Gemm")
def _hide_the_grid(b: Builder, node: Node) -> Value | None:
    """Conv(DequantizeLinear(q), float weights)  ->  Conv(Max(DequantizeLinear(q), lowest), float weights)

    Between DequantizeLinear and QuantizeLinear, onnxruntime would quantize the weights as it loads.
    """
    source = _before_moves(node[0]).made_by("DequantizeLinear")
    if source is None or node[1].made_by("DequantizeLinear"):
        return None
    below_the_grid = -256 * source[1].array()
    return b.op(node.op, b.op("Max", node[0], below_the_grid), *node.inputs[1:], **node.attrs)
