"""Work that a handler does for the general case, and that the nodes around it show to be needless."""

from itertools import islice

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.builder.value_facts import ancestors, may_be_nan
from flow2onnx.ir import Node, Value, dims
from flow2onnx.rewrite import NoMatch, Rules
from flow2onnx.rewrite.patterns import scalar

drop_needless_work = Rules()

_NEAR = 200  # how many nodes back a convolution is looked for


@drop_needless_work.rule("Where")
def _guard_against_nan(b: Builder, node: Node) -> Value | None:
    """Where(IsNaN(x), c, x)  ->  x, if x comes from integers"""
    test, x = node[0].made_by("IsNaN"), node[2]
    return x if test and test[0] is x and node[1].known_shape == () and not may_be_nan(x) else None


@drop_needless_work.rule("Where")
def _guard_against_empty_mean(b: Builder, node: Node) -> Value | NoMatch | None:
    """Where(count == 0, NaN, ReduceMean(x))  ->  ReduceMean(x), over pixels that passed a convolution"""
    test, mean = node[0].made_by("Equal"), node[2]
    if not test or not mean.made_by("ReduceMean") or {node[0].known_shape, node[1].known_shape} != {()}:
        return None
    (count,) = elements(test[0]) or [None]
    if count is None or scalar(test[1]) != 0:
        return None
    # These ops refuse an image with no pixels, so none of its sizes is a factor of 0.
    for layer in islice(ancestors(mean), _NEAR):
        if layer.op in ("AveragePool", "Conv", "ConvTranspose", "MaxPool"):
            for size in (layer.output.known_shape or ())[2:]:
                count = (size and dims.divide_exactly(count, size)) or count
            if dims.bounds(count)[0] > 0:
                return mean
    return NoMatch("the mean may be of no elements")


@drop_needless_work.rule("Less")
def _sign_of_a_choice(b: Builder, node: Node) -> Value | None:
    """Where(c, negative, not negative) < 0  ->  c

    Keras reads a float's sign from its bits, in every argmax. The other bits need not be computed.
    """
    choice = node[0].made_by("Where")
    if not choice or node[0].dtype.kind != "i" or scalar(node[1]) != 0:
        return None
    upper, lower = choice[1].made_by("Min"), choice[2].made_by("Max")
    most = scalar(upper.operands[-1] if upper else choice[1])
    least = scalar(lower.operands[-1] if lower else choice[2])
    if most is None or least is None or not most < 0 <= least or node.output.known_shape is None:
        return None
    return choice[0] if choice[0].known_shape == node.output.shape else None


@drop_needless_work.rule("GRU", "LSTM", "RNN")
def _full_sequence_lengths(b: Builder, node: Node) -> list[Value] | None:
    """LSTM(x, sequence_lens=Expand(the number of steps))  ->  LSTM(x)"""
    lengths = node.optional(4)
    full = lengths and lengths.made_by("Expand")
    if (
        not full
        or not node[0].known_shape
        or elements(full[0]) != [node[0].shape[node.attrs.get("layout", 0)]]
    ):
        return None
    return b.ops(node.op, len(node.outputs), *node.inputs[:4], None, *node.inputs[5:], **node.attrs)


@drop_needless_work.rule("Concat")
def _parts_joined_again(b: Builder, node: Node) -> Value | None:
    """Concat(Gather(x, [0]), Gather(x, [1]))  ->  x, as between two Fourier transforms"""
    first = node[0].made_by("Gather")
    if not first or first[0].known_shape is None or first[0].shape != node.output.known_shape:
        return None
    for i, part in enumerate(node.operands):
        pick = part.made_by("Gather")
        if not pick or pick[0] is not first[0] or pick.attrs != node.attrs or elements(pick[1]) != [i]:
            return None
    return first[0]
