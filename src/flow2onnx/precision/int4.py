"""`--precision int4-weights`: weights are stored in blocks of 4 bits, or of 8 where the budget needs more."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.constants import element_count
from flow2onnx.files import release_pages
from flow2onnx.formulas.blocks import BlockForms, Blocks, DequantizedBlocks
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.block_rounding import in_blocks
from flow2onnx.precision.common_rows import common_part
from flow2onnx.precision.growth import NO_GROWTH, Growth
from flow2onnx.precision.product_inputs import watch_inputs
from flow2onnx.precision.scheme import Remedy, rewritten
from flow2onnx.precision.search import Ranked
from flow2onnx.precision.weight_uses import SchemeByWeight, Weight, picks_rows, with_bias
from flow2onnx.runtimes import Arrays
from flow2onnx.targets import Target

_ERROR_IN_8_BITS = 1 / 256  # the power of a layer's error in 8 bits, as a share of that in 4 bits


def block_forms_of(target: Target) -> BlockForms:
    """Return the ops in which the target takes weights in blocks."""
    return target.block_forms or (DequantizedBlocks() if target.symmetric_int8 else BlockForms())


class _Simulated(BlockForms):
    """Computes with float32 weights that have the values of the blocks.

    These weights are computed when they are read. So only the `Probe` that runs the model holds their arrays,
    and they are freed together with it.
    """

    def product(self, b: Builder, x: Value, blocks: Blocks, *, is_tied: bool) -> Value:
        return x @ b.transpose(self.matrix(b, blocks), [1, 0])

    def rows(self, b: Builder, indices: Value, blocks: Blocks) -> Value:
        return b.gather(self.matrix(b, blocks), indices)

    def matrix(self, b: Builder, blocks: Blocks) -> Value:
        parts = [b.const(blocks.steps), b.const(blocks.scales)]
        return b.computed(
            _floats, parts, FLOAT32, (len(blocks.steps), blocks.length), blocks.bits, blocks.length
        )


def _floats(steps: Array, scales: Array, bits: int, length: int) -> Array:
    return np.ascontiguousarray(Blocks(steps, scales, bits, length).floats())


class Int4Weights(SchemeByWeight):
    """Lowers each matrix and kernel of weights.

    `feeds` are samples. With `fits_rounding`, they are the user's, and the weights are rounded so that their
    errors cancel on them. The constants in `shared` belong to other signatures too, so they are rounded from
    their own values alone, and come out the same in each signature that gives them the same number of bits.
    """

    def __init__(
        self,
        b: Builder,
        target: Target,
        feeds: Iterable[Arrays],
        growth: Growth = NO_GROWTH,
        shared: Collection[Value] = (),
        *,
        fits_rounding: bool = False,
    ) -> None:
        super().__init__(b, growth)
        self._forms = block_forms_of(target)
        self._has_signed_scales = not target.symmetric_int8
        self._blocks: dict[tuple[Weight, int], Blocks] = {}
        uses = [
            (node, weight) for node in self.nodes_of(self.layers) for weight in self.weights[node].values()
        ]
        # A weight is *tied* if an op other than a matrix product reads it, such as an embedding's Gather.
        self._tied = {weight for node, weight in uses if node not in self.products}
        tables = {weight for node, weight in uses if picks_rows(node)}
        self._common = {weight: part for weight in tables if (part := common_part(weight.rows()))}
        readers = Counter(weight for node, weight in uses if not picks_rows(node))
        # Only a weight that one product alone reads is rounded to suit that product's input. The lookup of a
        # tied embedding does not count, as most of that weight's error comes from the logits.
        sole_reader = {
            w: node
            for node, w in uses
            if node in self.products and readers[w] == 1 and w.constant not in shared
        }
        seen = watch_inputs(b, list(sole_reader.values()), feeds, for_rounding=fits_rounding)
        self._seen = {weight: seen.get(node[0]) for weight, node in sole_reader.items()}

    def round_weights(self, on_layer: Callable[[float], object]) -> None:
        weights = [weight for node in self.nodes_of(self.layers) for weight in self.weights[node].values()]
        for index, weight in enumerate(weights):
            on_layer(index / len(weights))
            self._in_blocks(weight, 4)
            release_pages()

    def remedies(self, ranking: Sequence[Ranked[Node]]) -> list[Remedy]:
        """Give each layer 8 bits and then float32, in the order of the error that each added byte removes."""
        by_worth = []
        for layer, error in ranking:
            weights = {weight for node in self.nodes_of([layer]) for weight in self.weights[node].values()}
            size = sum(element_count(weight.constant) for weight in weights)
            # Going from 4 bits to 8 adds half a byte for each element, and going on to float32 adds three.
            left = error * _ERROR_IN_8_BITS
            by_worth.append(((error - left) / (size / 2), Remedy(layer, error - left, widens=True)))
            by_worth.append((left / (3 * size), Remedy(layer, left)))
        return [remedy for _, remedy in sorted(by_worth, key=lambda entry: -entry[0])]

    def variant(
        self, layers: Collection[Node], watched: Sequence[Value] = (), widened: Collection[Node] = ()
    ) -> Builder:
        return rewritten(self.original, self.nodes_of(layers), self._rewriter(self._forms, widened), watched)

    def simulation(
        self, layers: Collection[Node], watched: Sequence[Value] = (), widened: Collection[Node] = ()
    ) -> Builder:
        return rewritten(self.original, self.nodes_of(layers), self._rewriter(_Simulated(), widened), watched)

    def _rewriter(
        self, forms: BlockForms, widened: Collection[Node]
    ) -> Callable[[Builder, Node, Node], Sequence[Value]]:
        return partial(self.rewrite, forms=forms, in_8_bits=set(self.nodes_of(widened)))

    def rewrite(
        self,
        b: Builder,
        node: Node,
        layer: Node,
        forms: BlockForms | None = None,
        in_8_bits: Collection[Node] = (),
    ) -> Sequence[Value]:
        forms = forms or self._forms
        weights = self.weights[layer]
        blocks = {
            index: self._in_blocks(each, 8 if layer in in_8_bits else 4) for index, each in weights.items()
        }
        common = {index: self._common[each] for index, each in weights.items() if each in self._common}
        if layer in self.products:
            y = forms.product(b, node[0], blocks[1], is_tied=weights[1] in self._tied)
            return [with_bias(y + common[1].product(b, node[0]) if 1 in common else y, node)]
        if picks_rows(layer) and node[1].known_shape is not None:
            rows = forms.rows(b, node[1], blocks[0])
            return [rows + common[0].rows(b, node[1]) if 0 in common else rows]
        inputs = list(node.inputs)
        for index, weight in weights.items():
            matrix = forms.matrix(b, blocks[index])
            if index in common:
                matrix += common[index].rows(b, b.const(np.arange(len(blocks[index].steps))))
            inputs[index] = _in_the_shape_of(b, matrix, weight)
        return b.ops(node.op, len(node.outputs), *inputs, **node.attrs)

    def _in_blocks(self, weight: Weight, bits: int) -> Blocks:
        if (weight, bits) not in self._blocks:
            common = self._common.get(weight)
            self._blocks[weight, bits] = in_blocks(
                common.taken_from(weight.rows()) if common else weight.rows(),
                bits,
                self._seen.get(weight),
                has_signed_scales=self._has_signed_scales,
                name=weight.constant.name,
            )
        return self._blocks[weight, bits]


def _in_the_shape_of(b: Builder, rows: Value, weight: Weight) -> Value:
    """Bring a matrix with a row for each channel back to the weight's shape. This undoes `Weight.rows`."""
    shape = weight.constant.shape
    order = [weight.axis, *(axis for axis in range(len(shape)) if axis != weight.axis)]
    moved = b.op("Reshape", rows, np.array([shape[axis] for axis in order]))
    return b.transpose(moved, np.argsort(order).tolist())
