"""Computing length-dependent tensors, such as masks and tables of positions, for one text of another length.

Each family writes them in its own way. So we do not match patterns. We run the model's own nodes, and look at
the numbers that they give.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.builder.subgraphs import copy_node
from flow2onnx.generation.interface import BATCH, SEQUENCE
from flow2onnx.generation.token_flow import TokenFlow, no_step
from flow2onnx.ir import Model, Node, Value
from flow2onnx.ir.dims import Dim, divide_exactly, substituted, symbols_in
from flow2onnx.ir.dtypes import INT64, Array
from flow2onnx.ir.edits import dependencies
from flow2onnx.optimizer.fusions.attention.masks import HIDES
from flow2onnx.precision.probe import Probe
from flow2onnx.runtimes.errors import RunError
from flow2onnx.targets import ONNXRUNTIME

SHORT = 4  # a length that every model takes
_PAST_A_THRESHOLD = 8  # tokens
_TOO_LARGE_FOR_A_LENGTH = 2**24  # a constant this large stands for the end of a slice, or for infinity
_LARGEST_LIST_OF_SETTINGS = 8  # a constant with more elements is a table


class ByLength:
    """Some length-dependent tensors, with the nodes that compute them from shapes."""

    def __init__(self, model: Model, flow: TokenFlow, tensors: Sequence[Value]) -> None:
        self._model, self._flow, self._tensors = model, flow, tensors
        self._nodes = _nodes_behind(tensors, flow)
        self._constants = [
            x for x in (*tensors, *(x for node in self._nodes for x in dependencies(node))) if x.is_const
        ]
        self._probe: Probe | None = None

    @property
    def probe_length(self) -> int:
        """A length at which the tensors show all that they do.

        They can change their behaviour only at a number that is in their nodes: the size of a window, or the
        number of rows of a table. So this lies a little beyond the largest such number.
        """
        numbers: list[float] = [SHORT]
        for constant in self._constants:
            numbers += constant.static_shape or ()
            if np.prod(constant.static_shape or ()) <= _LARGEST_LIST_OF_SETTINGS:
                values = constant.array().ravel()
                if values.dtype.kind == "f":
                    values = values[values > HIDES]  # any lower one is what a mask gives to a hidden key
                numbers += np.abs(values.astype(np.float64)).tolist()
        return int(max(number for number in numbers if number < _TOO_LARGE_FOR_A_LENGTH)) + _PAST_A_THRESHOLD

    def longest(
        self, most: int, is_usable: Callable[[list[Array], int], bool]
    ) -> tuple[list[Array], int, int | None]:
        """Compute the tensors for the longest text up to `probe_length` and `most` at which they are usable.

        `is_usable` gets them and the length. Return them, that length, and the limit that the step has if the
        length falls short of `probe_length`.
        """

        def arrays_at(length: int) -> list[Array] | None:
            with suppress(RunError):
                if is_usable(arrays := self.arrays(length), length):
                    return arrays
            return None

        length = min(self.probe_length, most)
        arrays = arrays_at(length)
        if arrays is None:
            length = bisect_left(range(length), True, SHORT + 1, key=lambda n: arrays_at(n) is None) - 1
            arrays = self.arrays(length)
        return arrays, length, length if length < self.probe_length else None

    def arrays(self, length: int) -> list[Array]:
        """Return the tensors for this length. Raises `RunError` if the model does not take it."""
        if self._probe is None:
            b = Builder(Model(self._model.opset), ONNXRUNTIME)
            copies = {constant: b.const(constant.array()) for constant in self._constants}
            for index, tensor in enumerate(self._copy(b, b.input(INT64, [], "length"), copies)):
                b.output(tensor, str(index))
            self._probe = Probe(b)
        return list(self._probe.run({"length": np.array(length)}).values())

    def build(self, b: Builder, length: Value) -> list[Value]:
        """Add nodes to the model that compute the tensors for a length that is known at run time."""
        return self._copy(b, length, {})

    def _copy(self, b: Builder, length: Value, copies: dict[Value, Value]) -> list[Value]:
        """Copy the nodes into `b`. A node that reads a shape becomes that shape, with the given length."""
        for node in self._nodes:
            if self._flow.of_tokens.isdisjoint(node.operands):
                copies.update(zip(node.outputs, copy_node(b, node, copies)))
            else:
                dims = elements(node.output)
                if dims is None:
                    raise no_step("the shape of a tensor is read, and its rank is unknown", node)
                sizes = b.vector([_size_at(dim, length, node) for dim in dims])
                copies[node.output] = sizes if node.output.rank else b.squeeze(sizes, [0])
        return [copies.get(tensor, tensor) for tensor in self._tensors]


def _nodes_behind(tensors: Sequence[Value], flow: TokenFlow) -> list[Node]:
    """Return the nodes that compute length-dependent tensors, each after those that it needs."""
    ordered: dict[Node, None] = {}

    def visit(value: Value) -> None:
        if value.node and value not in flow.of_tokens and value.node not in ordered:
            for needed in dependencies(value.node):
                visit(needed)
            ordered[value.node] = None

    for tensor in tensors:
        visit(tensor)
    return list(ordered)


def _size_at(dim: Dim | None, length: Value, node: Node) -> int | Value:
    """Return what a dim is for one text of this length."""
    if dim is not None:
        size = substituted(dim, dict.fromkeys(symbols_in(BATCH), 1))
        if isinstance(size, int):
            return size
        if isinstance(factor := divide_exactly(size, SEQUENCE), int):
            return length * factor
    raise no_step("a size is used that does not follow from the length of the text", node)
