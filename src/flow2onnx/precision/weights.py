"""`--precision int8-weights`: weights are stored in 8 bits, with a scale per channel, and used as floats."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.growth import NO_GROWTH, Growth
from flow2onnx.precision.scheme import PRODUCTS, Scheme, stored
from flow2onnx.targets import Target

LARGEST_STEP = 127
_READERS = PRODUCTS | op_kinds.RESHAPES | {"Gather", "Transpose"}


class Quantized(NamedTuple):
    """A weight in 8 bits: the int8 array `steps`, times a `scale` for each index along `axis`."""

    steps: Array
    scale: Array
    axis: int

    @property
    def broadcast_scale(self) -> Array:
        return self.scale.reshape(-1, *[1] * (self.steps.ndim - self.axis - 1))


class SharedForm(NamedTuple):
    """The one form in 8 bits of a weight that several signatures share. See shared_weights.py."""

    weight: Quantized
    groups: int | None  # of the integer product that it was made for. None if it is fit for no such product


NONE_SHARED: Mapping[Value, SharedForm] = {}


def scale_for(limits: Array) -> Array:
    """Return the scale of each channel whose range is from `-limit` to `limit`."""
    scale = limits.astype(FLOAT32) / LARGEST_STEP
    return np.where(scale < np.finfo(FLOAT32).smallest_normal, np.float32(1), scale)


def quantize(weight: Array, axis: int) -> Quantized:
    """Round each weight to the nearest step, with a scale for each channel along `axis`."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scale = scale_for(np.maximum(weight.max(others), -weight.min(others)))
    steps = weight / Quantized(weight, scale, axis).broadcast_scale
    return Quantized(np.rint(steps, out=steps).astype(np.int8), scale, axis)


def channel_axis(node: Node, index: int) -> int:
    """Return the axis of the node's input `index`, a weight, along which each entry gets its own scale.

    That is the axis of the output channels, or that of the rows which a Gather picks.
    """
    rank = node[index].rank
    if node.op == "Gemm":
        is_transposed = node.attrs.get("transB" if index else "transA", 0)
        return 1 - index if is_transposed else index
    if node.op == "MatMul":
        return rank - 1 if index else rank - 2
    if node.op == "Gather":
        return int(node.attrs["axis"])
    if node.op == "Einsum":
        return rank - 1
    return 1 if node.op in ("ConvTranspose", "GRU", "LSTM", "RNN") else 0


def is_quantizable(value: Value | None) -> bool:
    """Tell whether this is a matrix or a kernel of finite weights."""
    constant = stored(value)
    if constant is None or constant.rank < 2 or 0 in constant.shape:
        return False
    return bool(np.isfinite([constant.array().min(), constant.array().max()]).all())


def is_plain_product(node: Node) -> bool:
    """Tell whether a product's first input is computed and not transposed, and its alpha and beta are 1."""
    if node.domain or stored(node[0]) or node.attrs.get("transA"):
        return False
    return bool(node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1)


def weight_inputs(node: Node) -> list[int]:
    """Return the positions of the inputs worth storing in 8 bits. Biases and initial states are not."""
    if node.domain or node.op not in _READERS:
        return []
    positions = []
    for index, value in enumerate(node.inputs[: 3 if node.op in ("GRU", "LSTM", "RNN") else 2]):
        constant = stored(value)
        if constant is None or not Builder.is_weight(constant) or not is_quantizable(value):
            continue
        if _has_long_channels(constant, channel_axis(node, index)):
            positions.append(index)
    return positions


def _has_long_channels(weight: Value, axis: int) -> bool:
    """Tell whether each channel has several weights. With one, its scale alone would take the four bytes."""
    return any(dim != 1 for other, dim in enumerate(weight.shape) if other != axis)


def _in_floats(b: Builder, steps: Value, weight: Quantized) -> Value:
    """Return the weight as a Cast of its steps and a Mul, which runtimes fold as they load.

    They would run a DequantizeLinear on every call, or fuse it into a kernel that rounds the activations too.
    """
    return b.cast(steps, FLOAT32) * weight.broadcast_scale


class Int8Weights(Scheme):
    """Lowers each node that reads a matrix or a kernel of weights. Its arithmetic stays in float32."""

    def __init__(
        self,
        b: Builder,
        target: Target,
        growth: Growth = NO_GROWTH,
        shared: Mapping[Value, SharedForm] = NONE_SHARED,
    ) -> None:
        super().__init__(b)
        self._shared = shared
        self.is_symmetric = target.symmetric_int8
        able = [node for node in b.model.graph.walk() if weight_inputs(node)]
        # An exact node's weights must not be rounded, as with `rates` in Sin(position * rates).
        self.layers = [node for node in able if node not in growth.exact]
        self.out_of_range = {node: growth.nodes[node] for node in able if node in growth.exact}
        self._stored: dict[tuple[Callable[[], Array] | None, int], Quantized] = {}

    def rewrite(self, b: Builder, node: Node, layer: Node) -> Sequence[Value]:
        inputs = list(node.inputs)
        for index in weight_inputs(layer):
            constant, axis = stored(layer[index]), channel_axis(layer, index)
            assert constant is not None
            weight = self._quantized(constant, axis)
            steps = b.const(weight.steps, name=constant.name)
            if self.is_symmetric:  # such a target takes 8-bit constants only through this op
                b.require(13, "int8 with a scale per channel")
                inputs[index] = b.op("DequantizeLinear", steps, weight.scale, axis=axis)
            elif node.op == "Gather" and weight.axis == axis:
                # Pick the rows first, so that the table stays small in memory too.
                rows = b.cast(b.gather(steps, node[1], axis), FLOAT32)
                return [rows * b.gather(weight.broadcast_scale, node[1])]
            else:
                inputs[index] = _in_floats(b, steps, weight)
        return b.ops(node.op, len(node.outputs), *inputs, **node.attrs)

    def as_matrix(self, b: Builder, constant: Value, axis: int) -> Value:
        """Return the right side of a MatMul, from 8 bits. The constant's output channels lie along `axis`."""
        weight = self._quantized(constant, axis)
        floats = _in_floats(b, b.const(weight.steps, name=constant.name), weight)
        return floats if axis else b.transpose(floats, [1, 0])

    def _quantized(self, constant: Value, axis: int) -> Quantized:
        """Return the weight in 8 bits, with its scales along `axis` unless its shared form has another.

        A target with symmetric int8 folds the scales into its kernel, and so needs them along `axis`.
        """
        form = self._shared.get(constant)
        if form and (form.weight.axis == axis or not self.is_symmetric):
            return form.weight
        key = constant.load, axis
        if key not in self._stored:
            self._stored[key] = quantize(constant.array(), axis)
        return self._stored[key]
