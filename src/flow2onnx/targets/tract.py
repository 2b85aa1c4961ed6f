"""The target for tract, the Rust runtime.

While tract loads a file, it works out each shape as a formula of the inputs' sizes, such as `2 * batch + 1`.
To that end it holds the result of Shape, and of any Cast to int64, in a special element type for formulas. In
this module a "formula" is a tensor of that type, and "data" is a tensor of plain int64.

Arithmetic on formulas is slow and at times wrong, and most ops reject them. But a shape that tract cannot
trace back to a formula stops it from loading the file. So the rules here keep sizes in formulas, and data out
of
them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_values import elements
from flow2onnx.builder.subgraphs import copy_node
from flow2onnx.formulas.attention import FusedAttention
from flow2onnx.ir import Graph, Node, Value, dims
from flow2onnx.ir.dtypes import INT32, INT64
from flow2onnx.ir.edits import captured_values
from flow2onnx.rewrite import ANY_OP, Rules
from flow2onnx.rewrite.patterns import ranks_known
from flow2onnx.targets.attention.plain import plain_ops_where
from flow2onnx.targets.decompositions.sizes import positions, size_value, size_values
from flow2onnx.targets.limits import Gap
from flow2onnx.targets.releases import Releases
from flow2onnx.targets.required_state import RequiredState
from flow2onnx.targets.rounded_quotients import correct_rounded_quotients
from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Passes, Target
from flow2onnx.targets.tract_floats import hide_formulas_of_floats
from flow2onnx.targets.traits import Kind, Trait
from flow2onnx.targets.traits.parameters import is_from_sizes

_rules = Rules()

# The ops that tract applies to formulas, and whose result is then a formula too.
_ON_FORMULAS = frozenset(
    "Add Concat Div Gather Max Min Mul Reshape Slice Split Squeeze Sub Unsqueeze".split()
)
# The ops that need a formula, each with the position of that input.
_TAKING_FORMULAS = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Tile": 1}
_MOST_INT32 = 2**31 - 1


def _is_formula(value: Value) -> bool:
    """Tell whether tract holds `value` as a formula: it comes from a Shape or a Size by `_ON_FORMULAS`."""
    pending = [value]
    for each in pending:  # the list grows as we go
        if each.dtype != INT64:
            continue
        if each.made_by("Shape", "Size"):
            return True
        node = each.made_by(*_ON_FORMULAS)
        if node and each.content is not None:
            pending += [operand for operand in node.operands if operand not in pending]
    return False


def _as_data(b: Builder, value: Value) -> Value:
    """Return `value` as plain int64. CastLike is the only op for that, since a Cast would give a formula."""
    b.require(15, "int64 data in tract")
    return b.assume(b.op("CastLike", value, b.const(0, INT64)), value.known_shape)


@_rules.rule("Abs", "Cast", "Mod", "Neg", "ReduceProd", "ReduceSum", "Where")
def sizes_as_formulas(b: Builder, node: Node) -> Value | None:
    """Rebuild arithmetic on sizes that tract cannot follow from +, *, /, Min and Max, which it can.

    ReduceProd(Shape(x[n, 3]))  ->  n * 3
    """
    result = node.output
    if result.dtype != INT64 or result.known_shape is None or result.rank > 1 or not is_from_sizes(result):
        return None
    sizes = size_values(b, elements(result) or ())
    if sizes is None:
        return None
    return b.vector(sizes) if result.rank == 1 else sizes[0]


@_rules.rule("Cast")
def data_as_integers(b: Builder, node: Node) -> Value | None:
    """Replace each other Cast to int64 with a CastLike, so that data does not turn into a formula."""
    return _as_data(b, node[0]) if node.output.dtype == INT64 else None


@_rules.rule("Min")
def bound_within_32_bits(b: Builder, node: Node) -> Value | None:
    """Lower a huge bound on a size to the largest int32, since tract would wrap it to a negative number.

    Min(n, 2**31)  ->  Min(n, 2**31 - 1)
    """
    huge = [value for value in node.operands if value.is_const and (value.array() > _MOST_INT32).any()]
    if not huge or not any(map(_is_formula, node.operands)):
        return None
    bounds = {value: b.const(value.array().clip(max=_MOST_INT32)) for value in huge}
    return b.op("Min", *(bounds.get(value, value) for value in node.operands))


@_rules.rule("Range")
def range_of_sizes(b: Builder, node: Node) -> Value | None:
    """Compute a Range of int32 sizes in int64, where they are formulas and tract can follow its length."""
    if node.output.dtype != INT32 or not all(map(is_from_sizes, node.operands)):
        return None
    return b.cast(b.op("Range", *(b.cast(value, INT64) for value in node.operands)), INT32)


@_rules.rule("Expand")
def expand_by_gather(b: Builder, node: Node) -> Value | None:
    """Expand a dynamic axis to another dynamic size by a Gather, whose result has that size's formula.

    Expand(x[n], [m])  ->  Gather(x, Min(Range(m), n - 1)), where the result is known to have m rows

    At run time n is 1 or m, and the indices are right for both.
    """
    if not ranks_known(node) or not is_from_sizes(node[1]):
        return None
    x, wanted = node[0], elements(node[1]) or []
    for axis in range(-min(x.rank, len(wanted)), 0):
        if not isinstance(x.shape[axis], int) and x.shape[axis] != wanted[axis] == node.output.shape[axis]:
            rows = b.op("Min", b.range(b.gather(node[1], axis)), b.dim(x, axis) - 1)
            x = b.gather(x, rows, axis)
    return None if x is node[0] else b.expand(x, node[1])


@_rules.rule("Add", "Div", "Mul", "Sub")
def broadcast_by_expand(b: Builder, node: Node) -> Value | None:
    """Expand the result of an op instead of its operand, if that operand is all zeros or all ones.

    x * Expand(1, shape)  ->  Expand(x * 1, shape)

    tract drops such an op as one that changes nothing, and the result then has the shape of x.
    """
    for index in (0, 1):
        filled, other = node[index].made_by("Expand"), node[1 - index]
        if not filled or not filled[0].is_const or other.known_shape == node.output.known_shape:
            continue
        if filled[0].array().size == 1 and filled[0].item() in (0, 1):
            operands = [other, filled[0]] if index else [filled[0], other]
            return b.expand(b.op(node.op, *operands), filled[1])
    return None


@_rules.rule("Reshape")
def split_by_gather(b: Builder, node: Node) -> Value | None:
    """Split a dynamic axis into several by a Gather, if one of the new sizes is a quotient.

    Reshape(x[n], [n / k, k])  ->  Gather(x, the positions 0, 1, 2, ... in the shape [n / k, k])

    As formulas, (n / k) * k and n differ, since k may not divide n.
    """
    if not ranks_known(node):
        return None
    x, wanted = node[0], node.output.shape
    count = len(wanted) - x.rank + 1  # the number of axes that one axis would become
    if count < 2:
        return None
    for axis in range(x.rank):
        parts = wanted[axis : axis + count]
        splits_this_axis = (*x.shape[:axis], *parts, *x.shape[axis + 1 :]) == wanted
        if not splits_this_axis or not any(map(_is_quotient, parts)):
            continue
        if sizes := size_values(b, parts):
            places = b.const(0, INT64)
            for i, size in enumerate(sizes):
                places = places * size + positions(b, size, i, count)
            return b.assume(b.gather(x, places, axis), wanted)
    return None


def _is_quotient(dim: dims.Dim) -> bool:
    """Tell whether the formula of `dim` has a division in it."""
    return not isinstance(dim, int) and any(atom.kind == "floor" for atoms in dim.terms for atom in atoms)


@_rules.rule("TopK")
def top_k_of_sizes(b: Builder, node: Node) -> list[Value] | None:
    """Give a TopK its k as data, and then give its results the formula of k as their size again.

    TopK(x, a formula)  ->  Gather(TopK(x, the formula's value), Range(the formula))
    """
    if not _is_formula(node[1]):
        return None
    results = b.ops("TopK", 2, node[0], _as_data(b, node[1]), **node.attrs)
    return [b.gather(result, b.range(b.gather(node[1], 0)), node.attrs["axis"]) for result in results]


@_rules.rule("Conv")
def no_stride_over_one_element(b: Builder, node: Node) -> Value | None:
    """Drop the stride along each unpadded axis of one element, as a 1-D convolution in two dims has it.

    tract's optimizer would move that stride up to the op that adds the axis, and fail there.
    """
    strides = list(node.attrs.get("strides", ()))
    if not strides or not ranks_known(node):
        return None
    pads = node.attrs.get("pads", [0] * 2 * len(strides))
    is_idle = [size == 1 and not any(pads[i :: len(strides)]) for i, size in enumerate(node[0].shape[2:])]
    needed = [1 if idle else stride for idle, stride in zip(is_idle, strides)]
    return None if needed == strides else b.op("Conv", *node.inputs, **node.attrs_with(strides=needed))


@_rules.rule("Conv")
def stride_by_pooling(b: Builder, node: Node) -> Value | None:
    """Move the stride of a 1x1 convolution into a pool of one element, which only picks the pixels.

    Conv(x, 1x1 kernel, strides)  ->  Conv(MaxPool(x, 1x1 window, strides))

    tract's optimizer would move such a stride up through the ops before it, and fail at another Conv.
    """
    kernel, strides = node[1].static_shape, node.attrs.get("strides", [1])
    if not kernel or set(kernel[2:]) != {1} or max(strides) == 1 or any(node.attrs.get("pads", ())):
        return None
    x = b.op("MaxPool", node[0], kernel_shape=kernel[2:], strides=strides)
    return b.op("Conv", x, *node.inputs[1:], **node.attrs_with(strides=None))


@_rules.rule("Conv", "ConvTranspose", "Gemm", "MatMul")
def one_formula_for_summed_axes(b: Builder, node: Node) -> Value | None:
    """Give the two axes that a product sums over one formula, and likewise its dynamic batch axes.

    MatMul(x[n, k], y[5, 3])  ->  MatMul(Gather(x, Range(5), axis=1), y)

    Batch axes are broadcast, so both are gathered to the larger size, which repeats a single row.
    """
    if not ranks_known(node) or node[0].rank < 2 or node[1].rank < 2:
        return None
    x, y = node[0], node[1]
    if node.op == "MatMul":
        for axis in range(-min(x.rank, y.rank), -2):
            sizes = {x.shape[axis], y.shape[axis]}
            if len(sizes) == 2 and 1 not in sizes and not any(map(dims.is_anonymous, sizes)):
                fixed = [size for size in sizes if isinstance(size, int)]
                rows = b.range(fixed[0] if fixed else b.op("Max", b.dim(x, axis), b.dim(y, axis)))
                x, y = (b.gather(each, b.op("Min", rows, b.dim(each, axis) - 1), axis) for each in (x, y))
                if x.shape[axis] != y.shape[axis]:  # the rule would then match its own result
                    return None
    x_axis, y_axis = _summed_axes(node)
    wanted = y.shape[y_axis] * (node.attrs.get("group", 1) if node.op == "Conv" else 1)
    if isinstance(x.shape[x_axis], int):
        y = _cut_to(b, y, y_axis, x.shape[x_axis]) if node.op in ("Gemm", "MatMul") else y
    else:
        x = _cut_to(b, x, x_axis, wanted)
    return None if [x, y] == node.inputs[:2] else b.op(node.op, x, y, *node.inputs[2:], **node.attrs)


def _summed_axes(node: Node) -> tuple[int, int]:
    """Return the axis of each of its first two inputs over which a product or a convolution sums."""
    if node.op == "Gemm":
        return (0 if node.attrs.get("transA") else 1), (1 if node.attrs.get("transB") else 0)
    return {"Conv": (1, 1), "ConvTranspose": (1, 0), "MatMul": (-1, -2)}[node.op]


def _cut_to(b: Builder, x: Value, axis: int, size: dims.Dim) -> Value:
    """Give a dynamic axis the formula of the size that it has in every valid input, if there is one."""
    count = None if x.shape[axis] == size else size_value(b, size)
    if count is None:
        return x
    cut = b.gather(x, b.range(count), axis)
    return cut if cut.shape[axis] == size else x


@_rules.rule("Squeeze")
def squeeze_by_gather(b: Builder, node: Node) -> Value | None:
    """Remove each dynamic axis of a Squeeze by a Gather of its one element."""
    x, axes = node[0], node.attrs.get("axes")
    if not axes or not ranks_known(node) or all(x.shape[axis] == 1 for axis in axes):
        return None
    for axis in sorted((axis % x.rank for axis in axes), reverse=True):
        x = b.gather(x, 0, axis)
    return x


class _InputAxis(NamedTuple):
    """One axis of one of a node's inputs."""

    position: int
    axis: int


@_rules.rule("Concat", "GridSample", "NonMaxSuppression", "ScatterElements")
def one_formula_for_equal_sizes(b: Builder, node: Node) -> list[Value] | None:
    """Where an op needs two sizes to be equal, give one of them the formula of the other.

    Op(x[n], y[m])  ->  Op(x[n], Gather(y, Range(n)))

    tract compares the formulas, and cannot know that n equals m in every valid input.
    """
    if not ranks_known(node):
        return None
    inputs = list(node.inputs)
    for follower, leader in _equal_sizes(node):
        size = node[follower.position].shape[follower.axis]
        wanted = node[leader.position].shape[leader.axis]
        x = inputs[follower.position]
        if x is None or size == wanted or isinstance(size, int) or dims.is_anonymous(wanted):
            continue
        cut = b.gather(x, b.range(b.dim(node[leader.position], leader.axis)), follower.axis)
        cut = b.assume(cut, [wanted if axis == follower.axis else None for axis in range(x.rank)])
        if cut.shape[follower.axis] != wanted:  # the rule would then match its own result
            return None
        inputs[follower.position] = cut
    return None if inputs == node.inputs else b.ops(node.op, len(node.outputs), *inputs, **node.attrs)


def _equal_sizes(node: Node) -> list[tuple[_InputAxis, _InputAxis]]:
    """Return the pairs of axes that must have equal sizes. The first of a pair is to follow the second."""
    axes = range(node[0].rank)
    if node.op == "Concat":
        return [
            (_InputAxis(position, axis), _InputAxis(0, axis))
            for position in range(1, len(node.inputs))
            for axis in axes
            if axis != node.attrs["axis"]
        ]
    if node.op == "ScatterElements":  # its indices and its updates
        return [(_InputAxis(1, axis), _InputAxis(2, axis)) for axis in axes]
    batches = (_InputAxis(1, 0), _InputAxis(0, 0))
    if node.op == "GridSample":
        return [batches]
    scores_and_boxes = (_InputAxis(1, 2), _InputAxis(0, 1))
    return [batches, scores_and_boxes]


@_rules.rule("Scan")
def values_for_a_body(b: Builder, node: Node) -> list[Value] | None:
    """Make the body of a Scan read data in the place of each formula that it captures from outside.

    Inside a body, tract knows only the sizes of what is passed in. A body that builds shapes from formulas
    needs them as they are, so it is left alone.
    """
    body = node.attrs["body"]
    formulas = [value for value in captured_values(body) if _is_formula(value)]
    if not formulas or _builds_shapes_from_formulas(body):
        return None
    results = copy_node(b, node, {formula: _as_data(b, formula) for formula in formulas})
    return [b.assume(new, old.known_shape) for new, old in zip(results, node.outputs)]


def _builds_shapes_from_formulas(body: Graph) -> bool:
    """Tell whether a node of the body, such as a Reshape, takes a formula as its shape."""
    shapes = [node.optional(_TAKING_FORMULAS[node.op]) for node in body.walk() if node.op in _TAKING_FORMULAS]
    return any(shape and _is_formula(shape) for shape in shapes)


@_rules.rule(ANY_OP)
def formulas_as_data(b: Builder, node: Node) -> list[Value] | None:
    """Turn a formula into data before an op that neither computes a size from it nor takes it as a shape.

    The rule replaces one input, and then sees its own result for the next.
    """
    if node.domain or node.subgraphs or node.op in ("Cast", "CastLike"):
        return None
    if node.op in _ON_FORMULAS and node.output.dtype == INT64 and is_from_sizes(node.output):
        return None
    for index, value in enumerate(node.inputs):
        if value and index != _TAKING_FORMULAS.get(node.op) and _is_formula(value):
            inputs = [*node.inputs[:index], _as_data(b, value), *node.inputs[index + 1 :]]
            results = b.ops(node.op, len(node.outputs), *inputs, **node.attrs)
            return [b.assume(new, old.known_shape) for new, old in zip(results, node.outputs)]
    return None


def _outputs_as_data(b: Builder) -> None:
    """Turn each output that may be a formula into data, since tract cannot hand a formula out."""
    sink = b.model.graph.sink
    for index, value in enumerate(sink.operands):
        if value.dtype == INT64 and value.content is not None and not value.is_const:
            sink.set_input(index, _as_data(b, value))


def _sizes_from_data(node: Node) -> Iterator[Gap]:
    """Yield a gap for a Shape or a Size of a tensor with a dim that has no formula, as after a NonZero."""
    if node.op in ("Shape", "Size") and any(map(dims.is_anonymous, node[0].known_shape or ())):
        yield Gap("tract cannot read a size that does not follow from the shapes of the inputs")


def _squeezes_without_axes(node: Node) -> Iterator[Gap]:
    """Yield a gap for a Squeeze of all axes of size 1, since tract never drops a dynamic axis."""
    if node.op == "Squeeze" and "axes" not in node.attrs and not node.optional(1):
        if node[0].static_shape is None:
            reason = "tract gives wrong results for a Squeeze of an open shape that names no axes"
            yield Gap(reason, traits=frozenset({Trait(Kind.DYNAMIC_SHAPES)}))


def _scans_of_changing_length(node: Node) -> Iterator[Gap]:
    """Yield a gap for a Scan inside a Scan, if the outer one computes how often the inner one runs."""
    if node.op != "Scan" or node.domain or not node.graph or not node.graph.parent:
        return
    length = node[len(node.inputs) - 1].made_by("Range")
    if length and length[1].graph is node.graph and not is_from_sizes(length[1]):
        yield Gap("tract gives wrong results for a loop whose count an outer loop computes")


_STATE = RequiredState("tract")


def _has_several_batch_sizes(layer: FusedAttention) -> bool:
    """Tell whether a layer's batch has several names, which tract's Attention would have to prove equal."""
    masks = [mask.tensor.shape[0] for mask in layer.masks if mask.tensor.rank == 4]
    return (
        len({layer.q.shape[0], layer.k.shape[0], layer.v.shape[0], *(size for size in masks if size != 1)})
        > 1
    )


_EVERY_RELEASE = Target(
    name="tract",
    limits=(_sizes_from_data, _squeezes_without_axes, _scans_of_changing_length, _STATE),
    rules=_rules,
    passes=Passes(
        optimizing=plain_ops_where(_has_several_batch_sizes),
        before_rules=(_STATE.drop_defaults, correct_rounded_quotients, _outputs_as_data),
        last_edits=(hide_formulas_of_floats,),
    ),
    runners=("flow2onnx.runtimes.tract",),
)

TRACT = Releases("tract", _EVERY_RELEASE, releases=[Target("0.23", limits=(support_table("tract-0.23"),))])
