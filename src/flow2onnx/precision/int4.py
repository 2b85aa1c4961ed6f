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
from flow2onnx.precision.growth import NO_GROWTH, Growth
from flow2onnx.precision.product_inputs import watch_inputs
from flow2onnx.precision.scheme import Remedy, rewritten
from flow2onnx.precision.search import Ranked
from flow2onnx.precision.weight_uses import SchemeByWeight, Weight, picks_rows, with_bias
from flow2onnx.runtimes import Arrays
from flow2onnx.targets import Target

_ERROR_IN_8_BITS = 1 / 256  # the power of a layer's error in 8 bits, as a share of that in 4 bits
# An embedding's mean row is stored apart if it has this share of a row's power, and there are so many rows.
_LEAST_SHARE_OF_MEAN, _FEWEST_ROWS = 0.1, 64


def block_forms_of(target: Target) -> BlockForms:
    """Return the ops in which the target takes weights in blocks."""
    return target.block_forms or (DequantizedBlocks() if target.symmetric_int8 else BlockForms())


class _Simulated(BlockForms):
    """Computes with float32 weights that have the values of the blocks.

    They are lazy, so only the `Probe` that runs them holds them, and they are freed as soon as that is.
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
        self._tied = {weight for node, weight in uses if node not in self.products}
        tables = {weight for node, weight in uses if picks_rows(node)}
        self._mean_rows = {weight: row for weight in tables if (row := _mean_row(weight.rows())) is not None}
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
        means = {index: self._mean_rows.get(weight) for index, weight in weights.items()}
        if layer in self.products:
            y = forms.product(b, node[0], blocks[1], is_tied=weights[1] in self._tied)
            return [with_bias(y if means[1] is None else y + node[0] @ means[1][:, None], node)]
        if picks_rows(layer) and node[1].known_shape is not None:
            return [_plus(forms.rows(b, node[1], blocks[0]), means[0])]
        inputs = list(node.inputs)
        for index, weight in weights.items():
            inputs[index] = _in_the_shape_of(b, _plus(forms.matrix(b, blocks[index]), means[index]), weight)
        return b.ops(node.op, len(node.outputs), *inputs, **node.attrs)

    def _in_blocks(self, weight: Weight, bits: int) -> Blocks:
        if (weight, bits) not in self._blocks:
            mean = self._mean_rows.get(weight)
            self._blocks[weight, bits] = in_blocks(
                weight.rows() if mean is None else weight.rows() - mean,
                bits,
                self._seen.get(weight),
                has_signed_scales=self._has_signed_scales,
                name=weight.constant.name,
            )
        return self._blocks[weight, bits]


def _mean_row(table: Array) -> Array | None:
    """Return the mean of an embedding's rows, if it is worth storing apart from the blocks.

    In a trained language model the rows have much in common, and a few columns are large in all of them.
    Those would take up the range of each block. Without the mean, SmolLM2's embedding has 4 dB less error.
    """
    mean: Array = table.mean(axis=0, dtype=np.float64).astype(FLOAT32)
    power = np.einsum("ij,ij->", table, table) / len(table)
    return mean if len(table) >= _FEWEST_ROWS and mean @ mean > _LEAST_SHARE_OF_MEAN * power else None


def _plus(rows: Value, mean: Array | None) -> Value:
    return rows if mean is None else rows + mean


def _in_the_shape_of(b: Builder, rows: Value, weight: Weight) -> Value:
    """Undo `Weight.rows`."""
    shape = weight.constant.shape
    order = [weight.axis, *(axis for axis in range(len(shape)) if axis != weight.axis)]
    moved = b.op("Reshape", rows, np.array([shape[axis] for axis in order]))
    return b.transpose(moved, np.argsort(order).tolist())
