"""Keeping a weight that several signatures share in one form, so that their data file stores it once.

Each signature is calibrated and searched by itself, which could give a weight a different form in each:

- int8 fits its rounding to the samples. A shared weight is therefore quantized here, once and from its own
  values alone, and every signature takes that form.
- One signature may need the weight in float32 while another lowers it. The float32 form is then stored
  anyway, so all signatures use it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.ir.edits import remove_dead_nodes
from flow2onnx.onnx_file.streams import digest
from flow2onnx.precision.int8_layers import is_integer_product
from flow2onnx.precision.int8_parameters import Surroundings, parameters
from flow2onnx.precision.needs import Needs
from flow2onnx.precision.scheme import stored
from flow2onnx.precision.weight_rounding import InputStatistics
from flow2onnx.precision.weights import SharedForm, channel_axis, quantize, weight_inputs

# The scale of a product's input is not known yet. The bias is made to fit int32 at any from this one up.
_LEAST_INPUT_SCALE = np.array(2.0**-12, FLOAT32)

Copies = tuple[Value, ...]  # one weight, as a constant of each model that has it


class SharedWeights:
    """The matrices and kernels that more than one of the models has."""

    def __init__(self, builders: Sequence[Builder], needs: Needs) -> None:
        self._weights = _find_shared(builders, (FLOAT32,) if needs.is_float16 else (FLOAT32, FLOAT16))
        self._in_float32: set[Value] = set()
        self.forms: dict[Value, SharedForm] = {}  # of the constants, in 8 bits
        self.constants = {constant for copies in self._weights for constant in copies}
        if not needs.shares_int8_weights:
            return  # equal weights round to equal ones
        nodes = [node for b in builders for node in b.model.graph.walk()]
        for copies, readers in zip(self._weights, _readers(self._weights, nodes)):
            if form := _form(copies, readers, runs_on_integers=needs.multiplies_int8):
                self.forms |= dict.fromkeys(copies, form)

    def is_needed_in_float32(self, node: Node) -> bool:
        """Tell whether the node reads a shared weight that some model has to store as it is."""
        return any(stored(value) in self._in_float32 for value in node.inputs)

    def note_result(self, result: Builder) -> None:
        """Take note of the shared weights that a lowered model still holds as they were."""
        if not self._weights:
            return
        remove_dead_nodes(result.model.graph)
        # A variant is a clone, whose constants read their arrays by the same functions as the original's.
        remaining = {constant.load for constant in result.model.graph.constants()}
        for copies in self._weights:
            if any(constant.load in remaining for constant in copies):
                self._in_float32.update(copies)


def _find_shared(builders: Sequence[Builder], dtypes: Collection[object]) -> list[Copies]:
    """Return the weights of these types that are equal in several models. Biases are too small to matter."""
    if len(builders) < 2:
        return []
    by_content: dict[Hashable, list[Value]] = defaultdict(list)
    for b in builders:
        for constant in filter(b.is_weight, b.model.graph.constants()):
            if constant.rank > 1 and constant.dtype in dtypes:
                by_content[constant.known_shape, constant.dtype, digest(constant)].append(constant)
    return [tuple(copies) for copies in by_content.values() if len({each.builder for each in copies}) > 1]


def _readers(weights: Sequence[Copies], nodes: Sequence[Node]) -> list[list[Node]]:
    """Return for each weight the nodes that read it, in the order of `nodes`."""
    readers: dict[Copies, list[Node]] = {copies: [] for copies in weights}
    weight_of = {constant: copies for copies in weights for constant in copies}
    for node in nodes:
        for constant in map(stored, node.inputs):
            if constant in weight_of:
                readers[weight_of[constant]].append(node)
    return list(readers.values())


def _form(copies: Copies, readers: Sequence[Node], *, runs_on_integers: bool) -> SharedForm | None:
    """Quantize a weight for its first product that can run on integers, or else for its first reader."""
    for node in readers:
        if runs_on_integers and is_integer_product(node) and stored(node[1]) in copies:
            weight, _ = parameters(node, Surroundings(_LEAST_INPUT_SCALE, InputStatistics(node), None, None))
            return SharedForm(weight, node.attrs.get("group", 1))
    for node in readers:
        for index in weight_inputs(node):
            if stored(node[index]) in copies:
                return SharedForm(quantize(copies[0].array(), channel_axis(node, index)), None)
    return None
