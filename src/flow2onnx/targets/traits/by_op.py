"""Finds the traits that only some ops can have, such as the dilations of a Conv.

Each finder yields the traits of one node, whose ranks are all known unless it is a Loop or an If.
`finding.py` calls the finders, and adds the traits that any op can have.
"""

from collections.abc import Callable, Iterator

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_rules import FAR
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Graph, Node, Value, dims
from flow2onnx.rewrite.patterns import varying_axes
from flow2onnx.targets.portable_forms import USUAL_ACTIVATIONS
from flow2onnx.targets.traits import Kind, Trait, attribute, spatial_axes
from flow2onnx.targets.traits.parameters import is_from_sizes, parameters

# The ops whose parameters decide the shape of their result.
_SIZED_BY_PARAMETERS = ("Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Tile")

_Finder = Callable[[Node], Iterator[Trait]]
FINDERS: dict[str, list[_Finder]] = {}


def _finds_traits(*ops: str) -> Callable[[_Finder], _Finder]:
    """Register the decorated function as a finder for the nodes of these ops."""

    def register(finder: _Finder) -> _Finder:
        for op in ops:
            FINDERS.setdefault(op, []).append(finder)
        return finder

    return register


def _has_negative(value: Value | None) -> bool:
    """Tell whether `value` is a constant with a negative element."""
    return value is not None and value.is_const and bool((value.array() < 0).any())


@_finds_traits("Cast")
def _cast(node: Node) -> Iterator[Trait]:
    """Yield the type of the result. A table's list of types covers only the type of the input."""
    yield attribute("to", node.output.dtype)


@_finds_traits("Conv", "ConvTranspose", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
def _window(node: Node) -> Iterator[Trait]:
    """Yield each way in which a convolution or a pool differs from a plain one on a 2-D image."""
    if node[0].rank != 4:
        yield spatial_axes(node[0].rank - 2)
    if max(node.attrs.get("dilations", [1])) > 1:
        yield Trait(Kind.DILATIONS)
    if node.attrs.get("group", 1) > 1:
        yield Trait(Kind.GROUPS)
    if any(node.attrs.get("output_padding", ())):
        yield Trait(Kind.OUTPUT_PADDING)
    if "output_shape" in node.attrs:
        yield Trait(Kind.OUTPUT_SHAPE)
    if len(node.outputs) > 1:
        yield Trait(Kind.INDICES)
    pads = node.attrs.get("pads", ())
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        yield Trait(Kind.UNEVEN_PADS)
    if not isinstance(node[0].shape[1], int):
        yield Trait(Kind.DYNAMIC_CHANNELS)


@_finds_traits("LSTM", "GRU", "RNN")
def _recurrent(node: Node) -> Iterator[Trait]:
    """Yield the optional inputs and attributes that a recurrent layer uses, and how it starts its state."""
    lengths, initial_h, initial_c, peepholes = map(node.optional, range(4, 8))
    if lengths:
        yield Trait(Kind.SEQUENCE_LENS)
    if peepholes:
        yield Trait(Kind.PEEPHOLES)
    if not initial_h or (node.op == "LSTM" and not initial_c):
        yield Trait(Kind.NO_INITIAL_STATE)
    elif initial_h.is_const and initial_h.shape[1] != 1:
        yield Trait(Kind.CONSTANT_BATCH_STATE)
    usual = USUAL_ACTIVATIONS[node.op]
    if node.attrs.get("activations", usual) not in (usual, usual * 2):  # twice for two directions
        yield Trait(Kind.OTHER_ACTIVATIONS)
    elif "activations" in node.attrs:
        yield Trait(Kind.STATED_ACTIVATIONS)
    stated = node.attrs.get("activations", ())
    if not set(stated) <= {"Sigmoid", "Tanh", "Relu"}:
        yield Trait(Kind.RARE_ACTIVATIONS)
    if len(stated) > len(usual) and stated[: len(usual)] != stated[len(usual) :]:
        yield Trait(Kind.ACTIVATIONS_BY_DIRECTION)
    if "clip" in node.attrs:
        yield Trait(Kind.CLIP)


@_finds_traits("Attention")
def _attention(node: Node) -> Iterator[Trait]:
    """Yield how an Attention hides keys, and whether it has past keys and values."""
    mask = node.optional(3)
    if mask and mask.dtype == "bool":
        yield Trait(Kind.MASK_OF_FLAGS)
    if node.attrs.get("is_causal"):
        yield Trait(Kind.CAUSAL)
    if node.optional(4):
        yield Trait(Kind.CACHE)


@_finds_traits("Reshape")
def _reshape(node: Node) -> Iterator[Trait]:
    """Yield a trait if the target shape is empty."""
    if node.output.known_shape == ():
        yield Trait(Kind.SCALAR_RESULT)


@_finds_traits("Gather", "GatherElements", "GatherND")
def _gather(node: Node) -> Iterator[Trait]:
    """Yield a trait if a constant index counts from the end."""
    if _has_negative(node[1]):
        yield Trait(Kind.NEGATIVE_INDICES)


@_finds_traits("ScatterElements")
def _scatter(node: Node) -> Iterator[Trait]:
    """Yield a trait if there may be more updates along the axis than the tensor has places there."""
    axis = node.attrs.get("axis", 0)
    fewest_to_spare, _ = dims.bounds(node[0].shape[axis] - node[1].shape[axis])
    if fewest_to_spare < 0:
        yield Trait(Kind.MORE_UPDATES_THAN_ROWS)


@_finds_traits("MatMul")
def _product(node: Node) -> Iterator[Trait]:
    """Yield a trait if the second operand is a vector. For the first, `finding.py` does that."""
    if node[1].rank == 1:
        yield Trait(Kind.VECTOR)


@_finds_traits("Pad")
def _pad(node: Node) -> Iterator[Trait]:
    """Yield a trait if a constant pad is negative, which crops the tensor."""
    if _has_negative(node[1]):
        yield Trait(Kind.NEGATIVE_PADS)


@_finds_traits("PRelu")
def _slope(node: Node) -> Iterator[Trait]:
    """Yield a trait unless the slope is a single number, or varies along axis 1 alone."""
    if varying_axes(node[1], node[0].rank) not in ([], [1]):
        yield Trait(Kind.SLOPE_NOT_PER_CHANNEL)


@_finds_traits("Resize")
def _resize(node: Node) -> Iterator[Trait]:
    """Yield each way in which a Resize differs from one of a channels-first image with a stated mode."""
    if node[0].rank != 4:
        yield spatial_axes(node[0].rank - 2)
    if {0, 1} & set(resized_axes(node)):
        yield Trait(Kind.RESIZED_BATCH_OR_CHANNELS)
    if "mode" not in node.attrs:
        yield Trait(Kind.NO_MODE)


def resized_axes(node: Node) -> list[int]:
    """Return the axes that a Resize may change, or all but the first two if its parameters do not tell."""
    x, scales, sizes = node[0], node.optional(2), node.optional(3)
    axes = [axis % x.rank for axis in node.attrs.get("axes", range(x.rank))]
    if sizes:
        known = elements(sizes)
        if known and None not in known[:2]:
            return [axis for axis, size in zip(axes, known) if size != x.shape[axis]]
        if known and known[-1] == x.shape[axes[-1]]:  # as for a channels-last image whose new size is data
            return [axis for axis, size in zip(axes, known) if axis > 0 and size != x.shape[axis]]
    elif scales and scales.is_const:
        return [axis for axis, scale in zip(axes, scales.array()) if scale != 1]
    return [axis for axis in axes if axis > 1]


@_finds_traits("Slice")
def _slice(node: Node) -> Iterator[Trait]:
    """Yield the traits of a Slice's axes, steps and bounds."""
    x, starts, ends, axes, steps = node[0], node[1], node[2], node.optional(3), node.optional(4)
    if axes is None and starts.known_shape != (x.rank,):
        yield Trait(Kind.NO_AXES)
    if _has_negative(steps):
        yield Trait(Kind.NEGATIVE_STEPS)
    elif steps and steps.is_const and max(steps.ints()) > 1:
        yield Trait(Kind.STEPS)
    if not starts.is_const or not ends.is_const or (axes and not axes.is_const):
        return
    for axis, start, end in zip(axes.ints() if axes else range(x.rank), starts.ints(), ends.ints()):
        # A bound such as the 5 of x[:5] has to be clamped if the dynamic axis turns out to be shorter.
        if not isinstance(x.shape[axis], int) and (start < -1 or 1 < end < FAR):
            yield Trait(Kind.BOUNDS_MAY_LIE_OUTSIDE)


@_finds_traits("Split")
def _split(node: Node) -> Iterator[Trait]:
    """Yield a trait if one of the stated sizes is 0."""
    if 0 in node.attrs.get("split", ()):
        yield Trait(Kind.EMPTY_PART)


@_finds_traits("Loop")
def _loop(node: Node) -> Iterator[Trait]:
    """Yield each way in which a Loop differs from a counted one whose iterations all have the same shapes."""
    body, states = node.attrs["body"], node.inputs[2:]
    if has_condition(node):
        yield Trait(Kind.CONDITION)
    if len(node.outputs) > len(states):
        yield Trait(Kind.STACKED_OUTPUTS)
    if any(map(_changes_shape, states, body.inputs[2:], body.outputs[1:])):
        yield Trait(Kind.STATE_CHANGES_SHAPE)
    if any(_is_sized_in(body, inner) for inner in body.walk()):
        yield Trait(Kind.SIZES_VARY_BY_ITERATION)


def _is_sized_in(body: Graph, node: Node) -> bool:
    """Tell whether the shape of the node's result depends on data that the loop's body computes."""
    if node.output.static_shape is not None or node.op not in _SIZED_BY_PARAMETERS:
        return False
    return any(value.graph is body and not is_from_sizes(value) for _, value in parameters(node))


def _changes_shape(initial: Value | None, before: Value, after: Value) -> bool:
    """Tell whether a loop's state plainly changes its shape, given its value before and after an iteration.

    That is so if a dim must grow or shrink, or if the body does not keep a static dim of the initial value.
    For many other states it is merely not known that they keep their shape, and those do not count.
    """
    initial_shape = initial.known_shape if initial else None
    for first, old, new in zip(initial_shape or (), before.known_shape or (), after.known_shape or ()):
        least_growth, most_growth = dims.bounds(new - old)
        if least_growth > 0 or most_growth < 0 or (isinstance(first, int) and first != old):
            return True
    return False


def has_condition(loop: Node) -> bool:
    """Tell whether anything but its trip count may end a Loop."""
    body = loop.attrs["body"]
    for flag in (loop.optional(1), body.outputs[0]):
        is_always_true = flag in (None, body.inputs[1]) or (flag.is_const and flag.item())
        if not is_always_true:
            return True
    return False


@_finds_traits("If")
def _branches(node: Node) -> Iterator[Trait]:
    """Yield a trait unless the two branches are known to give the same shapes."""
    pairs = zip(*(branch.outputs for branch in node.subgraphs))
    if any(one.known_shape != other.known_shape for one, other in pairs):
        yield Trait(Kind.BRANCHES_OF_DIFFERENT_SHAPES)


@_finds_traits(*op_kinds.QUANTIZERS)
def _quantizer(node: Node) -> Iterator[Trait]:
    """Yield how a quantizer differs from symmetric int8, and what it stands behind.

    What comes before it matters, because a runtime may fuse a quantizer with its neighbours.
    """
    x, zero_point = node[0], node.optional(2)
    integers = node.output if node.op == "QuantizeLinear" else x
    if integers.dtype != "int8":
        yield Trait(Kind.QUANTIZED_TYPE, value=str(integers.dtype))
    if zero_point and (not zero_point.is_const or zero_point.array().any()):
        yield Trait(Kind.ZERO_POINT)
    if node.op == "DequantizeLinear" and not x.is_const and not x.made_by("QuantizeLinear"):
        yield Trait(Kind.INTEGERS_FROM_ANOTHER_OP)
    dequantizer = x.made_by("DequantizeLinear")
    if dequantizer and dequantizer[0].dtype != integers.dtype:
        yield Trait(Kind.CHANGE_OF_SIGN)
    producer = x.node
    if producer and producer.operands and producer.operands[0].made_by("DequantizeLinear"):
        yield Trait(Kind.QUANTIZED_OP, value=producer.op)


@_finds_traits("Dropout")
def _dropout(node: Node) -> Iterator[Trait]:
    """Yield a trait if the Dropout may be in training mode, in which it draws random numbers."""
    training = node.optional(2)
    if training and (not training.is_const or training.item()):
        yield Trait(Kind.TRAINING)
