"""Stores weights as bfloat16, float8 or 4-bit integers, where that loses nothing.

Until now the graph has held them in a wide type, so that the optimizer could fold them like any other. Here
each one whose numbers a narrow type holds exactly is replaced with a Cast of that type. Runtimes fold such a
Cast as they load the file, so it changes neither the results nor the speed. Only the float types that the
source uses are tried. 8-bit integers are narrowed whenever they fit into 4 bits, whatever the source has.

A scale that was folded into a weight, as that of a batch norm, would need the wide type. So that step goes
back into the graph: `Conv(x, W * s)` becomes `Conv(x, Mul(Cast(narrow W), s))`.
"""

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.constants import element_count
from flow2onnx.builder.schemas import versions
from flow2onnx.files import release_pages
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, Array, DType, bit_width, is_float, narrow_type, wide_type
from flow2onnx.ir.edits import remove_dead_nodes, replace_uses, sort_nodes
from flow2onnx.targets.target import Target

_FEWEST_ELEMENTS = 256  # a smaller weight would save less than its Cast takes
_FIRST_COMPARED = 4096  # So many elements are checked first, which rules out most types cheaply.
_FOUR_BITS = {np.dtype(np.int8): ("int4", -8, 7), np.dtype(np.uint8): ("uint4", 0, 15)}
# An integer weight is narrowed only if these ops alone read it. That of a quantized op keeps its 8 bits.
_INTEGER_READERS = frozenset({"Cast", "Gather", "Reshape", "Transpose"})
_RESHAPING = op_kinds.RESHAPES | {"Transpose"}


def store_narrow_weights(b: Builder, target: Target) -> None:
    """Store each matrix or kernel in the narrowest type that holds it and that `target` can cast from."""
    if b.model.is_imported:
        return
    graph = b.model.graph
    store = _Store(b, target)
    weights = [x for x in graph.constants() if x.dtype in _FOUR_BITS or store.floats]
    changed = False
    b.stop_folding_weights()
    for weight in filter(_is_worth_narrowing, weights):
        if computed := store.from_narrow(weight):
            _replace_weight(b, weight, computed)
            changed = True
        release_pages()
    if changed:
        remove_dead_nodes(graph)
        sort_nodes(graph)


def _is_worth_narrowing(weight: Value) -> bool:
    """Tell whether a constant is a matrix or a kernel. Vectors are too small a part of a model to count."""
    if element_count(weight) < _FEWEST_ELEMENTS or sum(dim != 1 for dim in weight.shape) < 2:
        return False
    if weight.dtype in _FOUR_BITS:
        return all(node.op in _INTEGER_READERS for node in weight.consumers)
    return weight.dtype == FLOAT32


def _replace_weight(b: Builder, weight: Value, computed: Value) -> None:
    """Let the consumers of `weight` read `computed`. A Cast to float32 reads the narrow constant directly."""
    cast = computed.made_by("Cast")
    for consumer in list(weight.consumers):
        if cast and consumer.op == "Cast" and consumer.output.dtype == FLOAT32:
            consumer.set_input(0, cast[0])
    replace_uses(weight, computed)


class _Store:
    """Builds weights from narrow constants."""

    def __init__(self, b: Builder, target: Target) -> None:
        self.b = b
        self.target = target
        floats = (dtype for dtype in b.model.narrow_types if is_float(wide_type(dtype)))
        self.floats = sorted(floats, key=lambda dtype: (bit_width(dtype), dtype.name))

    def from_narrow(self, weight: Value) -> Value | None:
        """Add nodes that compute `weight` from a narrow constant, and return their result, or else None.

        If no narrow type holds the weight, the constant that it was folded from is tried.
        """
        b = self.b
        if dtype := self._narrow_type_of(weight):
            narrow = b.value(dtype, weight.shape, weight.name)
            narrow.load = lambda: weight.array().astype(dtype)
            return b.cast(narrow, weight.dtype)
        fold = weight.folded_from
        if fold is None or weight.dtype != FLOAT32 or not _is_worth_undoing(fold):
            return None
        parent = max(fold.operands, key=element_count)
        if (computed := self.from_narrow(parent)) is None:
            return None
        return b.op(fold.op, *(computed if x is parent else x for x in fold.inputs), **fold.attrs)

    def _narrow_type_of(self, weight: Value) -> DType | None:
        """Return the narrowest type that holds all of a weight and that the file can cast from, or None."""
        array = weight.array()
        if weight.dtype == FLOAT32:
            fitting = [dtype for dtype in self.floats if _holds(dtype, array)]
        else:
            name, lowest, highest = _FOUR_BITS[weight.dtype]
            parts = (array.flat[:_FIRST_COMPARED], array)
            fits = all(lowest <= part.min() and part.max() <= highest for part in parts)
            fitting = [narrow_type(name)] if fits else []
        cast = self.b.schema("Cast")
        assert cast is not None
        storable = [dtype for dtype in fitting if self.target.supports(cast, dtype)]
        stored = storable[0] if storable else weight.dtype
        if fitting and bit_width(fitting[0]) < bit_width(stored):
            self._note_growth(fitting[0], stored)
        return storable[0] if storable else None

    def _note_growth(self, dtype: DType, stored: DType) -> None:
        """Tell the user why weights of this type take more room in the file than in the source."""
        later = (each for each in versions("Cast") if each.since > self.b.opset)
        opset = next((each.since for each in later if self.target.supports(each, dtype)), None)
        reason = f"--opset {opset} keeps their size" if opset else "the target cannot read them as they are"
        self.b.note(f"weights that fit {dtype} are stored as {stored}: {reason}")


def _holds(dtype: DType, array: Array) -> bool:
    """Tell whether a narrow float type holds every number of an array."""
    with np.errstate(all="ignore"):
        parts = (array.flat[:_FIRST_COMPARED], array)
        return all(np.array_equal(part.astype(dtype).astype(FLOAT32), part) for part in parts)


def _is_worth_undoing(fold: Node) -> bool:
    """Tell whether a folded node only moves a weight, or is a Mul by at most a quarter as many numbers."""
    if fold.op in _RESHAPING:
        return True
    smaller, larger = sorted(map(element_count, fold.operands))[-2:] if fold.op == "Mul" else (1, 0)
    return 4 * smaller <= larger
