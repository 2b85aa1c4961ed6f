"""Passes that run after all rules, and rewrite the constants that OpenCV's importer would misread."""

from collections import defaultdict

from flow2onnx.builder import Builder
from flow2onnx.builder.constants import element_count
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.ir.edits import sort_nodes

_SMALL = 16  # the most elements that a constant may have to be copied for every use


def cast_narrow_constants(b: Builder) -> None:
    """Replace each constant of booleans or of 8-bit integers with a Cast of floats.

    The importer cannot read booleans, and takes 8-bit integers for quantized weights, which it shifts by 128.
    """
    graph = b.model.graph
    with b.as_written():  # or the Cast would become the constant again
        for node in list(graph.walk()):
            for index, value in enumerate(node.inputs):
                if value and value.is_const and value.dtype.itemsize == 1:
                    node.set_input(index, b.cast(b.const(value.array().astype(FLOAT32)), value.dtype))
    sort_nodes(graph)


def unshare_constants(b: Builder) -> None:
    """Give each use of a small constant its own copy.

    A large constant is shared among the uses that have the same op type and input position, except in Concat.

    The importer turns a constant into a layer if an op takes it as a tensor, as a Gather does with its
    indices. From then on it is no constant to the importer, so a later Slice that has it as its bounds is
    rejected. A Concat makes that layer even if it exists already, and some ops change a constant in place.
    """
    copies: dict[Value, dict[object, Value]] = defaultdict(dict)
    for node in b.model.graph.walk():
        for index, value in enumerate(node.inputs):
            if value and value.is_const:
                needs_its_own = element_count(value) <= _SMALL or node.op == "Concat"
                use = (node if needs_its_own else node.op, index)
                of_value = copies[value]
                if use not in of_value:
                    of_value[use] = _copy(b, value) if of_value else value
                node.set_input(index, of_value[use])


def _copy(b: Builder, constant: Value) -> Value:
    """Return an equal constant that the Builder does not know, since it would hand back the same one."""
    copy = b.value(constant.dtype, constant.shape)
    copy.load, copy.name = constant.load, constant.name
    return copy
