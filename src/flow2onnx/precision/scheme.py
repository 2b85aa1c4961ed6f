"""The base class for the lower precisions, such as float16 and int8, and helpers that they share.

A *layer* is the unit that is either *lowered*, which means rewritten to use the lower precision, or left in
float32. It is usually one node. A layer of two, such as a Conv and its Relu, is represented by the last one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.builder.clone import Clone
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.precision.search import Ranked
from flow2onnx.rewrite import ANY_OP, Rules

PRODUCTS = frozenset("Attention Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN".split())


class Remedy(NamedTuple):
    """A step against the error: keeping a layer in float32, or with `widens` giving it more bits."""

    layer: Node
    error: float  # the power of the error that it takes away
    widens: bool = False


class Scheme(ABC):
    """One precision, for one model. The model stays as it is: each variant is made from a copy."""

    def __init__(self, b: Builder) -> None:
        self.original = b
        self.layers: list[Node] = []  # the layers that may be lowered, in the order in which they run
        self.out_of_range: dict[Node, str] = {}  # the layers that must compute in float32, and why

    @abstractmethod
    def rewrite(self, b: Builder, node: Node, layer: Node) -> Sequence[Value]:
        """Return the outputs of `node`, which is the copy of `layer`, computed in the lower precision."""

    def tidy(self, b: Builder) -> None:  # noqa: B027
        """Clean up where layers meet once all are rewritten, as by removing needless Casts between them."""

    def main_node(self, layer: Node) -> Node:
        """Return the node that does the layer's main work, such as the Conv of a Conv and its Relu."""
        return layer

    def nodes_of(self, layers: Collection[Node]) -> Collection[Node]:
        """Return the nodes that `rewrite` is called for, to lower these layers."""
        return layers

    def round_weights(self, on_layer: Callable[[float], object]) -> None:  # noqa: B027
        """Round the weights ahead of the variants, if that is slow. `on_layer` is told the share done."""

    def kinds(self) -> list[list[Node]]:
        """Sort the layers into kinds whose errors are likely to be alike, each in running order."""
        return [self.layers]

    def remedies(self, ranking: Sequence[Ranked[Node]]) -> list[Remedy]:
        """Return the steps that take error away, in the order in which the search takes them.

        `ranking` has each layer with the error that it causes alone, the largest first.
        """
        return [Remedy(layer, error) for layer, error in ranking]

    def worth_lowering(self, layers: Collection[Node]) -> Collection[Node]:
        """Return those of `layers` that gain from being lowered, given that all others stay in float32."""
        return layers

    def leave_in_float32(self, is_affected: Callable[[Node], bool], reason: str) -> None:
        """Take the layers whose main node is affected out of those that may be lowered."""
        affected = [layer for layer in self.layers if is_affected(self.main_node(layer))]
        if affected:
            self.out_of_range |= dict.fromkeys(affected, reason)
            self.layers = list(self.worth_lowering([each for each in self.layers if each not in affected]))

    def clipping(self, layers: Collection[Node], watched: Sequence[Value]) -> Builder | None:
        """Return a float32 model that simulates the clipping in these layers, or None if they clip nothing.

        A quantized layer clips values outside its calibrated range, which only new inputs reach. So this
        model cuts the most extreme values of the calibration samples instead. Its error on those samples is
        the error that clipping is expected to cause on new inputs.
        """
        return None

    def variant(
        self, layers: Collection[Node], watched: Sequence[Value] = (), widened: Collection[Node] = ()
    ) -> Builder:
        """Return a copy of the model with just these layers lowered. `watched` become further outputs.

        Those among them in `widened` get the scheme's wider type, if it has one.
        """
        b = rewritten(self.original, self.nodes_of(layers), self.rewrite, watched)
        if layers:
            self.tidy(b)
        return b

    def simulation(
        self, layers: Collection[Node], watched: Sequence[Value] = (), widened: Collection[Node] = ()
    ) -> Builder:
        """Return a model that computes what `variant` does, in ops and types that a `Probe` can run."""
        return self.variant(layers, watched, widened)


def rewritten(
    b: Builder,
    nodes: Collection[Node],
    rewrite: Callable[[Builder, Node, Node], Sequence[Value]],
    watched: Sequence[Value] = (),
) -> Builder:
    """Copy the model, with `rewrite(builder, copy, node)` in place of each of `nodes`."""
    clone = watching(b, watched)
    originals = {clone.nodes[node]: node for node in nodes}
    rules = Rules()

    @rules.rule(ANY_OP)
    def rewrite_node(b: Builder, node: Node) -> Sequence[Value] | None:
        return rewrite(b, node, originals[node]) if node in originals else None

    if originals:
        rules(clone.builder)
    return clone.builder


def watching(b: Builder, values: Sequence[Value]) -> Clone:
    """Return a copy of the model that has these values as further outputs, named by `watch_name`."""
    clone = Clone(b)
    for index, value in enumerate(values):
        clone.builder.output(clone.values[value], watch_name(index))
    return clone


def watch_name(index: int) -> str:
    return f"flow2onnx watches {index}"


def stored(value: Value | None) -> Value | None:
    """Return the constant behind a float32 tensor, or None. The source may have stored it in float16."""
    if value is None or value.dtype != FLOAT32:
        return None
    if (cast := value.made_by("Cast")) and cast[0].dtype == FLOAT16:
        value = cast[0]
    return value if value.is_const else None


def is_heavy(node: Node) -> bool:
    """Tell whether lowering the node saves space or arithmetic by itself: it is a product or has weights."""
    constants = filter(None, map(stored, node.inputs))
    return node.op in PRODUCTS or any(map(Builder.is_weight, constants))
