"""Small identities of casts, arithmetic and indexing, each of which replaces a few nodes with fewer.

They run early, so that the fusions find their patterns in one plain form, and again in later passes to
clean up after other rules. A single node that changes nothing needs no rule: the Builder never adds it.
"""

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_rules import broadcast_shapes, slice_axes
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import product
from flow2onnx.ir.dtypes import BOOL
from flow2onnx.optimizer.flips import reverse_axis
from flow2onnx.optimizer.matching import operands_in_both_orders
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, ranks_known, scalar, sole

clean_up = Rules()

_NEGLIGIBLE_SHIFT = 1e-6  # before a softmax


@clean_up.rule("Cast")
def cast_of_cast(b: Builder, node: Node) -> Value | None:
    """Skip a Cast to a type that holds every value of its input, if another Cast follows.

    Cast(Cast(x))  ->  Cast(x)

    An integer is never taken past a float in this way. Through the float, a large one would be rounded, and
    one outside the range of the final type would not wrap around as it does in a direct Cast.
    """
    inner = node[0].made_by("Cast")
    if inner is None:
        return None
    source, middle, target = inner[0].dtype, node[0].dtype, node.output.dtype
    are_numbers = all(dtype.kind in "biuf" for dtype in (source, middle, target))
    if not are_numbers or not np.can_cast(source, middle):
        return None
    if source.kind in "iu" and middle.kind == "f":
        return None
    return b.cast(inner[0], target)


@clean_up.rule("Add", "Sub", "Mul", "Div")
def neutral_operand(b: Builder, node: Node) -> Value | None:
    """Remove arithmetic that changes no element, unless the constant broadcasts x to a larger shape.

    x + 0, x - 0, x * 1, x / 1  ->  x
    """
    neutral = 1.0 if node.op in ("Mul", "Div") else 0.0
    is_commutative = node.op in ("Add", "Mul")
    candidates = operands_in_both_orders(node) if is_commutative else [(node[0], node[1])]
    for x, other in candidates:
        if x.known_shape is not None and x.known_shape == node.output.known_shape:
            if scalar(other) == neutral:
                return x
    return None


@clean_up.rule(*op_kinds.BROADCASTING - {"PRelu"})
def expand_before_broadcast(b: Builder, node: Node) -> Value | None:
    """Remove an Expand before an op that broadcasts to the same shape by itself.

    Add(Expand(x), y)  ->  Add(x, y)

    PRelu is left out, because it broadcasts only its slope.
    """
    for index, value in enumerate(node.operands):
        expand = value.made_by("Expand")
        if expand is None or not ranks_known(node, expand):
            continue
        inputs = node.operands
        inputs[index] = expand[0]
        if broadcast_shapes(*(operand.shape for operand in inputs)) == node.output.shape:
            return b.op(node.op, *inputs, **node.attrs)
    return None


@clean_up.rule("Div", "Mul")
def sum_over_count(b: Builder, node: Node) -> Value | None:
    """Replace a sum of floats that is divided by its static number of elements with a mean.

    ReduceSum(x) / count, or ReduceSum(x) * (1 / count)  ->  ReduceMean(x)
    """
    total = sole(node[0], "ReduceSum")
    if total is None or "axes" not in total.attrs or not ranks_known(total) or total[0].dtype.kind != "f":
        return None
    x = total[0]
    count = product(x.shape[axis] for axis in total.attrs["axes"])
    if not isinstance(count, int) or count == 0:
        return None
    expected = count if node.op == "Div" else x.dtype.type(1 / count)
    if scalar(node[1]) != expected or node.output.known_shape != total.output.shape:
        return None
    return b.op("ReduceMean", x, **total.attrs)


@clean_up.rule("Where")
def mean_with_equal_weights(b: Builder, node: Node) -> Value | None:
    """Replace a weighted mean whose weights are all 1 with a plain mean.

    Where(Sum(ones) == 0, 0, Sum(x) / Sum(ones))  ->  ReduceMean(x)

    Keras 2 writes this for a mean that could take a mask, where there is none.
    """
    is_empty = node[0].made_by("Equal")
    quotient = node[2].made_by("Div")
    if is_empty is None or quotient is None:
        return None
    total = quotient[0].made_by("ReduceSum")
    count = quotient[1].made_by("ReduceSum")
    if total is None or count is None or is_empty[0] is not count.output or not ranks_known(total):
        return None
    x, weights = total[0], count[0]
    are_summed_alike = total.attrs == count.attrs and x.shape == weights.known_shape
    if not are_summed_alike or len(total.inputs) > 1 or node.output.known_shape != total.output.shape:
        return None
    if scalar(weights) != 1 or scalar(is_empty[1]) != 0 or scalar(node[1]) != 0 or x.dtype.kind != "f":
        return None
    return b.op("ReduceMean", x, **total.attrs)


@clean_up.rule("And")
def and_true(b: Builder, node: Node) -> Value | None:
    """Replace an And with a tensor of True by the broadcast, which is all that it does.

    Expand(True, shape) & x  ->  Expand(x, shape)

    The next op can often broadcast by itself, and then the Expand goes too.
    """
    for mask, x in operands_in_both_orders(node):
        if mask.is_const and mask.array().all():
            return b.expand(x, b.shape(mask))
        expand = mask.made_by("Expand")
        if expand and expand[0].is_const and expand[0].known_shape == ():
            return b.expand(x, expand[1]) if expand[0].item() else None
    return None


@clean_up.rule("Or", "Where")
def flags_as_they_are(b: Builder, node: Node) -> Value | None:
    """Remove logic with constants that gives the flags back, as a band of a matrix of True has.

    x | False, Where(x, True, False)  ->  x
    """
    x, *constants = node.operands
    if node.output.dtype != BOOL or x.known_shape is None or x.shape != node.output.known_shape:
        return None
    expected = [False] if node.op == "Or" else [True, False]
    is_same = all(
        value.is_const and (value.array() == flag).all() for value, flag in zip(constants, expected)
    )
    return x if is_same else None


@clean_up.rule("Softmax", "LogSoftmax")
def softmax_of_shifted(b: Builder, node: Node) -> Value | None:
    """Remove a tiny number that is added to all inputs of a softmax, which such a shift does not change.

    Softmax(x + 1e-9)  ->  Softmax(x)

    A large shift stays, since adding it rounds x, and that does show in the result.
    """
    add = node[0].made_by("Add")
    if add is None or not ranks_known(add) or add[0].shape != node[0].shape:
        return None
    shift = scalar(add[1])
    if shift is not None and abs(shift) < _NEGLIGIBLE_SHIFT:
        return b.op(node.op, add[0], **node.attrs)
    return None


@clean_up.rule("Not")
def double_negation(b: Builder, node: Node) -> Value | None:
    """Remove two negations in a row.

    Not(Not(x))  ->  x
    """
    inner = node[0].made_by("Not")
    return inner[0] if inner else None


@clean_up.rule("Gather")
def wrapped_indices(b: Builder, node: Node) -> Value | None:
    """Remove arithmetic that makes negative indices count from the end, which ONNX's Gather does itself.

    Gather(x, Where(i < 0, i + size, i))  ->  Gather(x, i)
    """
    choice = node[1].made_by("Where")
    if choice is None or node[0].known_shape is None:
        return None
    indices = choice[2]
    is_negative = choice[0].made_by("Less")
    wrapped = choice[1].made_by("Add")
    if not is_negative or not wrapped or node[1].known_shape != indices.known_shape:
        return None
    if is_negative[0] is not indices or scalar(is_negative[1]) != 0:
        return None
    size = node[0].shape[node.attrs["axis"]]
    if wrapped[0] is not indices or elements(wrapped[1]) != [size]:
        return None
    return b.op("Gather", node[0], indices, **node.attrs)


@clean_up.rule("Unsqueeze")
def gather_that_keeps_its_axis(b: Builder, node: Node) -> Value | None:
    """Let a Gather of one constant index keep its axis, if an Unsqueeze puts that axis back anyway.

    Unsqueeze(Gather(x, i))  ->  Gather(x, [i])

    A Gather of dims is left to `shape_arithmetic.py`.
    """
    gather = sole(node[0], "Gather")
    if gather is None or not gather[1].is_const or gather[1].rank != 0:
        return None
    axis = gather.attrs["axis"]
    if gather.output.content is not None or axis < 0 or node.attrs.get("axes") != (axis,):
        return None
    return b.gather(gather[0], gather[1].ints(), axis)


@clean_up.rule("ReverseSequence")
def whole_reversal(b: Builder, node: Node) -> Value | None:
    """Replace a ReverseSequence in which every sequence has the full length with a plain reversal.

    ReverseSequence(x, full lengths)  ->  Slice(x, step -1)

    A Slice runs in any layout, whereas ReverseSequence needs the batch and the time as its first two axes.
    """
    x, lengths = node[0], node[1]
    axis = node.attrs.get("time_axis", 0)
    if repeated := lengths.made_by("Expand", "Tile"):
        lengths = repeated[0]
    known_lengths = lengths.ints() if lengths.is_const else elements(lengths)
    if x.known_shape is None or not known_lengths or set(known_lengths) != {x.shape[axis]}:
        return None
    return reverse_axis(b, x, axis)


@clean_up.rule("Slice")
def slice_of_slice(b: Builder, node: Node) -> Value | None:
    """Merge two Slices with constant bounds that cut different axes.

    Slice(Slice(x))  ->  Slice(x)
    """
    inner = sole(node[0], "Slice")
    if inner is None or not ranks_known(inner, node):
        return None
    if not constant_parameters(inner) or not constant_parameters(node):
        return None
    starts: list[int] = []
    ends: list[int] = []
    axes: list[int] = []
    steps: list[Value] = []
    for part in (inner, node):
        starts += part[1].ints()
        ends += part[2].ints()
        axes += slice_axes(part) or []
        steps.append(part.optional(4) or b.const([1] * len(part[1].ints())))
    if len(set(axes)) < len(axes):
        return None
    return b.slice(inner[0], starts, ends, axes, steps)
