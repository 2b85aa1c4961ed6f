"""Small identities of casts, arithmetic and shape computations."""

from itertools import groupby

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.builder import END
from flow2onnx.builder.shape_rules import broadcast_shapes, slice_axes
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, product
from flow2onnx.ir.dtypes import INT64
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import constant_parameters, ranks_known, scalar, sole

clean_up = Rules()


@clean_up.rule("Cast")
def cast_of_cast(b: Builder, node: Node) -> Value | None:
    """Cast(Cast(x))  ->  Cast(x), if the inner one loses nothing"""
    inner = node[0].made_by("Cast")
    if inner is None:
        return None
    source, middle, target = inner[0].dtype, node[0].dtype, node.output.dtype
    if not {source.kind, middle.kind, target.kind} <= set("biuf") or not np.can_cast(source, middle):
        return None
    # Through a float, a large integer would round, and one out of the target's range would not wrap.
    return b.cast(inner[0], target) if middle.kind != "f" or source.kind in "bf" else None


@clean_up.rule("Add", "Sub", "Mul", "Div")
def neutral_operand(b: Builder, node: Node) -> Value | None:
    """x + 0, x - 0, x * 1, x / 1  ->  x"""
    neutral = float(node.op in ("Mul", "Div"))
    for index in (0, 1) if node.op in ("Add", "Mul") else (0,):
        x = node[index]
        if x.known_shape is not None and x.known_shape == node.output.known_shape:
            if scalar(node[1 - index]) == neutral:
                return x
    return None


@clean_up.rule(*op_kinds.BROADCASTING - {"PRelu"})
def expand_before_broadcast(b: Builder, node: Node) -> Value | None:
    """Add(Expand(x), y)  ->  Add(x, y), if that broadcasts to the same shape"""
    for index, value in enumerate(node.operands):
        if (expand := value.made_by("Expand")) and ranks_known(node) and ranks_known(expand):
            inputs = [*node.operands[:index], expand[0], *node.operands[index + 1 :]]
            if broadcast_shapes(*(operand.shape for operand in inputs)) == node.output.shape:
                return b.op(node.op, *inputs, **node.attrs)
    return None


@clean_up.rule("Div", "Mul")
def sum_over_count(b: Builder, node: Node) -> Value | None:
    """ReduceSum(x) / count, or times 1 / count  ->  ReduceMean(x)"""
    total = sole(node[0], "ReduceSum")
    if total is None or "axes" not in total.attrs or not ranks_known(total) or total[0].dtype.kind != "f":
        return None
    count = product(total[0].shape[axis] for axis in total.attrs["axes"])
    if not isinstance(count, int) or count == 0:
        return None
    wanted = count if node.op == "Div" else total[0].dtype.type(1 / count)
    is_mean = scalar(node[1]) == wanted and node.output.known_shape == total.output.shape
    return b.op("ReduceMean", total[0], **total.attrs) if is_mean else None


@clean_up.rule("Where")
def mean_with_equal_weights(b: Builder, node: Node) -> Value | None:
    """Where(Sum(ones) == 0, 0, Sum(x) / Sum(ones))  ->  ReduceMean(x), from Keras 2's unmasked mean"""
    is_empty, quotient = node[0].made_by("Equal"), node[2].made_by("Div")
    total, count = (value.made_by("ReduceSum") for value in quotient.operands) if quotient else (None, None)
    if not is_empty or not total or not count or is_empty[0] is not count.output or not ranks_known(total):
        return None
    are_alike = total.attrs == count.attrs and total[0].shape == count[0].known_shape
    if not are_alike or len(total.inputs) > 1 or node.output.known_shape != total.output.shape:
        return None
    is_mean = (scalar(count[0]), scalar(is_empty[1]), scalar(node[1])) == (1, 0, 0)
    return b.op("ReduceMean", total[0], **total.attrs) if is_mean and total[0].dtype.kind == "f" else None


@clean_up.rule("And")
def and_true(b: Builder, node: Node) -> Value | None:
    """Expand(True, shape) & x  ->  Expand(x, shape), which the next op can often broadcast by itself"""
    for ones, x in (node.operands, node.operands[::-1]):
        if ones.is_const and ones.array().all():
            return b.expand(x, b.shape(ones))
        if (expand := ones.made_by("Expand")) and expand[0].is_const and expand[0].known_shape == ():
            return b.expand(x, expand[1]) if expand[0].item() else None
    return None


@clean_up.rule("Softmax", "LogSoftmax")
def softmax_of_shifted(b: Builder, node: Node) -> Value | None:
    """Softmax(x + 1e-9)  ->  Softmax(x). A large shift stays, since it rounds x."""
    add = node[0].made_by("Add")
    shift = scalar(add[1]) if add and ranks_known(add) and add[0].shape == node[0].shape else None
    return b.op(node.op, add[0], **node.attrs) if add and shift is not None and abs(shift) < 1e-6 else None


@clean_up.rule("Not")
def double_negation(b: Builder, node: Node) -> Value | None:
    """Not(Not(x))  ->  x"""
    inner = node[0].made_by("Not")
    return inner and inner[0]


@clean_up.rule("Gather")
def wrapped_indices(b: Builder, node: Node) -> Value | None:
    """Gather(x, Where(i < 0, i + size, i))  ->  Gather(x, i)"""
    choice = node[1].made_by("Where")
    if choice is None or node[0].known_shape is None or node[1].known_shape != choice[2].known_shape:
        return None
    is_negative, wrapped, indices = choice[0].made_by("Less"), choice[1].made_by("Add"), choice[2]
    if not is_negative or not wrapped or is_negative[0] is not indices or wrapped[0] is not indices:
        return None
    if scalar(is_negative[1]) != 0 or elements(wrapped[1]) != [node[0].shape[node.attrs["axis"]]]:
        return None
    return b.op("Gather", node[0], indices, **node.attrs)


@clean_up.rule("Unsqueeze")
def gather_that_keeps_its_axis(b: Builder, node: Node) -> Value | None:
    """Unsqueeze(Gather(x, i))  ->  Gather(x, [i])"""
    gather = sole(node[0], "Gather")
    if gather is None or not gather[1].is_const or gather[1].rank or gather.output.content is not None:
        return None
    axis = gather.attrs["axis"]
    is_same_axis = axis >= 0 and node.attrs.get("axes") == (axis,)
    return b.gather(gather[0], gather[1].ints(), axis) if is_same_axis else None


@clean_up.rule("ReverseSequence")
def whole_reversal(b: Builder, node: Node) -> Value | None:
    """ReverseSequence(x, full lengths)  ->  Slice(x, step -1), which runs in any layout"""
    axis, lengths = node.attrs.get("time_axis", 0), node[1]
    if repeated := lengths.made_by("Expand", "Tile"):
        lengths = repeated[0]
    known = set(lengths.ints() if lengths.is_const else elements(lengths) or [None])
    is_whole = node[0].known_shape is not None and known == {node[0].shape[axis]}
    return b.slice(node[0], [-1], [-END], [axis], [-1]) if is_whole else None


@clean_up.rule("Slice")
def slice_of_slice(b: Builder, node: Node) -> Value | None:
    """Slice(Slice(x))  ->  Slice(x), if they cut different axes"""
    inner = sole(node[0], "Slice")
    if not (inner and ranks_known(inner, node) and constant_parameters(inner) and constant_parameters(node)):
        return None
    starts, ends = (inner[i].ints() + node[i].ints() for i in (1, 2))
    axes = [axis for part in (inner, node) for axis in slice_axes(part) or ()]
    steps = [part.optional(4) or b.const([1] * len(part[1].ints())) for part in (inner, node)]
    return b.slice(inner[0], starts, ends, axes, steps) if len(set(axes)) == len(axes) else None


@clean_up.rule("Cast", "Concat", "Gather", "Slice", "Unsqueeze")
def dims_straight_from_shapes(b: Builder, node: Node) -> Value | None:
    """Dims of x that are cast, picked apart and packed again  ->  Gather(Shape(x), axes)"""
    output = node.output
    if output.content is None or output.dtype != INT64 or output.rank > 1 or _is_direct(node):
        return None
    sources = _sources_of_dims(node)
    wanted = elements(output) or []
    if not all(isinstance(dim, int) or dim in sources for dim in wanted):
        return None
    if output.rank == 0:
        return b.gather(*sources[wanted[0]])
    parts = []
    for shape, run in groupby(wanted, lambda dim: None if isinstance(dim, int) else sources[dim][0]):
        dims = list(run)
        parts.append(b.const(dims) if shape is None else b.gather(shape, [sources[dim][1] for dim in dims]))
    return b.concat(parts, 0)


def _is_direct(node: Node) -> bool:
    if node.op == "Concat":
        return all(value.is_const or value.made_by("Shape", "Gather", "Slice") for value in node.operands)
    return node.op in ("Gather", "Slice") and node[0].made_by("Shape") is not None


def _sources_of_dims(node: Node) -> dict[Dim | None, tuple[Value, int]]:
    """For each dim that the computation of `node` reads: the Shape's output and the index in it."""
    sources: dict[Dim | None, tuple[Value, int]] = {}
    nodes = [node]
    for current in nodes:
        if current.op == "Shape":
            for index, dim in enumerate(elements(current.output) or ()):
                sources.setdefault(dim, (current.output, index))
        elif len(nodes) < 64:
            known = [v.node for v in current.operands if v.node and v.content is not None]
            nodes += [producer for producer in known if producer not in nodes]
    sources.pop(None, None)
    return sources
