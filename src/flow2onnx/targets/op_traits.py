"""The traits that only some ops can have. `traits.py` has those of all ops, and says what a trait is."""

from collections.abc import Callable, Iterator

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value, dims
from flow2onnx.rewrite.patterns import varying_axes
from flow2onnx.targets.parameters import is_from_sizes, parameters
from flow2onnx.targets.portable_forms import USUAL_ACTIVATIONS

_SIZED_BY_PARAMETERS = ("Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Tile")
_FAR = 2**31 - 1  # a slice bound from here on means "to the end"

_Finder = Callable[[Node], Iterator[str]]
FINDERS: dict[str, list[_Finder]] = {}


def _finds_traits(*ops: str) -> Callable[[_Finder], _Finder]:
    def register(finder: _Finder) -> _Finder:
        for op in ops:
            FINDERS.setdefault(op, []).append(finder)
        return finder

    return register


def _has_negative(value: Value | None) -> bool:
    return value is not None and value.is_const and bool((value.array() < 0).any())


@_finds_traits("Cast")
def _cast(node: Node) -> Iterator[str]:
    yield f"to={node.output.dtype}"


@_finds_traits("Conv", "ConvTranspose", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
def _window(node: Node) -> Iterator[str]:
    if node[0].rank != 4:
        yield f"{node[0].rank - 2}-D"
    if max(node.attrs.get("dilations", [1])) > 1:
        yield "dilations"
    if node.attrs.get("group", 1) > 1:
        yield "groups"
    if any(node.attrs.get("output_padding", ())):
        yield "output_padding"
    if "output_shape" in node.attrs:
        yield "output_shape"
    if len(node.outputs) > 1:
        yield "indices"
    pads = node.attrs.get("pads", ())
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        yield "uneven pads"
    if not isinstance(node[0].shape[1], int):
        yield "open channels"


@_finds_traits("LSTM", "GRU", "RNN")
def _recurrent(node: Node) -> Iterator[str]:
    for index, name in ((4, "sequence_lens"), (7, "peepholes")):
        if node.optional(index):
            yield name
    if not node.optional(5) or (node.op == "LSTM" and not node.optional(6)):
        yield "no initial state"
    elif node[5].is_const and node[5].shape[1] != 1:
        yield "a constant state for a batch"
    usual = USUAL_ACTIVATIONS[node.op]
    if node.attrs.get("activations", usual) not in (usual, usual * 2):
        yield "other activations"
    elif "activations" in node.attrs:
        yield "stated activations"
    if "clip" in node.attrs:
        yield "clip"


@_finds_traits("Gather", "GatherElements", "GatherND")
def _gather(node: Node) -> Iterator[str]:
    if _has_negative(node[1]):
        yield "negative indices"


@_finds_traits("ScatterElements")
def _scatter(node: Node) -> Iterator[str]:
    axis = node.attrs["axis"]
    if dims.bounds(node[0].shape[axis] - node[1].shape[axis])[0] < 0:
        yield "more updates than rows"


@_finds_traits("MatMul")
def _product(node: Node) -> Iterator[str]:
    if node[1].rank == 1:
        yield "a vector"


@_finds_traits("Pad")
def _pad(node: Node) -> Iterator[str]:
    if _has_negative(node[1]):
        yield "negative pads"


@_finds_traits("PRelu")
def _slope(node: Node) -> Iterator[str]:
    if varying_axes(node[1], node[0].rank) not in ([], [1]):
        yield "a slope that is not per channel"


@_finds_traits("Resize")
def _resize(node: Node) -> Iterator[str]:
    if node[0].rank != 4:
        yield f"{node[0].rank - 2}-D"
    if {0, 1} & set(resized_axes(node)):
        yield "a change of batch or channels"
    if "mode" not in node.attrs:
        yield "no mode"


def resized_axes(node: Node) -> list[int]:
    """The axes that a Resize is known to change, or all but the first two if nothing is known."""
    x, scales, sizes = node[0], node.optional(2), node.optional(3)
    axes = [axis % x.rank for axis in node.attrs.get("axes", range(x.rank))]
    if sizes and None not in (known := elements(sizes) or [None])[:2]:
        return [axis for axis, size in zip(axes, known) if size != x.shape[axis]]
    if not sizes and scales and scales.is_const:
        return [axis for axis, scale in zip(axes, scales.array()) if scale != 1]
    return [axis for axis in axes if axis > 1]


@_finds_traits("Slice")
def _slice(node: Node) -> Iterator[str]:
    steps = node.optional(4)
    if node.optional(3) is None and node[1].known_shape != (node[0].rank,):
        yield "no axes"
    if _has_negative(steps):
        yield "negative steps"
    elif steps and steps.is_const and max(steps.ints()) > 1:
        yield "steps"
    if node[1].is_const and node[2].is_const and (node.optional(3) is None or node[3].is_const):
        axes = node[3].ints() if node.optional(3) else range(node[0].rank)
        for axis, start, end in zip(axes, node[1].ints(), node[2].ints()):
            if not isinstance(node[0].shape[axis], int) and (start < -1 or 1 < end < _FAR):
                yield "bounds that may lie outside"


@_finds_traits("Split")
def _split(node: Node) -> Iterator[str]:
    if 0 in node.attrs.get("split", ()):
        yield "an empty part"


@_finds_traits("Loop")
def _loop(node: Node) -> Iterator[str]:
    body, states = node.attrs["body"], node.inputs[2:]
    if has_condition(node):
        yield "a condition"
    if len(node.outputs) > len(states):
        yield "stacked outputs"
    if any(map(_changes_shape, states, body.inputs[2:], body.outputs[1:])):
        yield "state that changes shape"
    for inner in body.walk():
        if inner.output.static_shape is None and inner.op in _SIZED_BY_PARAMETERS:
            if any(value.graph is body and not is_from_sizes(value) for _, value in parameters(inner)):
                yield "sizes that vary with the round"


def _changes_shape(initial: Value | None, before: Value, after: Value) -> bool:
    """Whether that is plain to see. Of many a state, it is merely not known that it keeps its shape."""
    shapes = [(value and value.known_shape) or () for value in (initial, before, after)]
    for first, old, new in zip(*shapes):
        low, high = dims.bounds(new - old)
        if low > 0 or high < 0 or (isinstance(first, int) and first != old):
            return True
    return False


def has_condition(loop: Node) -> bool:
    """Whether anything but its count may end a Loop."""
    body = loop.attrs["body"]
    flags = [loop.optional(1), body.outputs[0]]
    return not all(flag in (None, body.inputs[1]) or (flag.is_const and flag.item()) for flag in flags)


@_finds_traits("If")
def _branches(node: Node) -> Iterator[str]:
    pairs = zip(*(branch.outputs for branch in node.subgraphs))
    if any(one.known_shape != other.known_shape for one, other in pairs):
        yield "branches of different shapes"


@_finds_traits(*op_kinds.QUANTIZERS)
def _quantizer(node: Node) -> Iterator[str]:
    integers, zero = node.output if node.op == "QuantizeLinear" else node[0], node.optional(2)
    if integers.dtype != "int8":
        yield str(integers.dtype)
    if zero and (not zero.is_const or zero.array().any()):
        yield "a zero point"
    if not node[0].is_const and node.op == "DequantizeLinear" and not node[0].made_by("QuantizeLinear"):
        yield "integers from another op"
    if (source := node[0].made_by("DequantizeLinear")) and source[0].dtype != integers.dtype:
        yield "a change of sign"
    if (inner := node[0].node) and inner.operands and inner.operands[0].made_by("DequantizeLinear"):
        yield f"a quantized {inner.op}"  # which a runtime may fuse into a kernel on integers


@_finds_traits("Dropout")
def _dropout(node: Node) -> Iterator[str]:
    if (flag := node.optional(2)) and not (flag.is_const and not flag.item()):
        yield "training"
