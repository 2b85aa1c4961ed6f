"""Chains of reshapes become one, or none."""

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.reshape_rule import constant_target
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Shape
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, sole

collapse_reshapes = Rules()
sink_squeezes = Rules()


def without_units(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def change_unit_axes(b: Builder, x: Value, shape: Shape) -> Value:
    """`x` in a shape that differs only in axes of size 1. Unlike Reshape, this needs no sizes."""
    dropped: list[int] = []
    added: list[int] = []
    i = j = 0
    while i < x.rank or j < len(shape):
        is_unit = x.shape[i : i + 1] == (1,), shape[j : j + 1] == (1,)
        dropped += [i] * (is_unit == (True, False))
        added += [j] * (is_unit == (False, True))
        i, j = i + (is_unit != (False, True)), j + (is_unit != (True, False))
    return b.unsqueeze(b.squeeze(x, dropped), added)


def reshape_simply(b: Builder, x: Value, shape: Shape) -> Value | None:
    """`x` in this shape with no size computed at run time, if that can be.

    A -1 beside a copied dim fails when that dim is 0, so such a target is the last choice.
    """
    target = constant_target(x.known_shape, shape, may_infer=False)
    is_of_units = x.known_shape is not None and without_units(x.shape) == without_units(shape)
    if is_of_units and (target is None or {0, -1} <= set(target)):
        return change_unit_axes(b, x, shape)
    return b.reshape_to(x, shape)


@collapse_reshapes.rule(*op_kinds.RESHAPES)
def reshape_of_reshape(b: Builder, node: Node) -> Value | None:
    """Reshape(Reshape(x))  ->  Reshape(x), or x. Squeeze, Unsqueeze and Flatten count as reshapes."""
    shape, source = node.output.known_shape, node[0]
    sources: list[Value] = []
    while inner := source.made_by(*op_kinds.RESHAPES):
        sources.insert(0, source := inner[0])
    for source in sources:
        if shape is not None and source.known_shape == shape:
            return source
        if shape is not None and (result := reshape_simply(b, source, shape)):
            return result
        if node.op == "Reshape" and _is_absolute(node):
            return b.op("Reshape", source, node[1], **node.attrs)
    is_of_units = ranks_known(node) and without_units(node[0].shape) == without_units(node.output.shape)
    return reshape_simply(b, node[0], node.output.shape) if node.op == "Reshape" and is_of_units else None


@collapse_reshapes.rule("Reshape", "Unsqueeze")
def kept_dims(b: Builder, node: Node) -> Value | None:
    """Unsqueeze(Reduce(x, axes), axes)  ->  Reduce(x, axes, keepdims=1)"""
    inner = sole(node[0], *op_kinds.REDUCTIONS)
    if inner is None or "axes" not in inner.attrs or not ranks_known(inner):
        return None
    kept = tuple(1 if axis in inner.attrs["axes"] else dim for axis, dim in enumerate(inner[0].shape))
    is_kept = kept == node.output.known_shape
    return b.op(inner.op, inner[0], **inner.attrs_with(keepdims=1)) if is_kept else None


def _is_absolute(reshape: Node) -> bool:
    """Whether the target copies no dim of the input."""
    target = reshape[1]
    return bool(reshape.attrs.get("allowzero")) or (target.is_const and 0 not in target.ints())


@sink_squeezes.rule(*op_kinds.ELEMENTWISE, "Pad", "Concat")
def op_after_squeeze(b: Builder, node: Node) -> Value | None:
    """op(Squeeze(x))  ->  Squeeze(op(x)), so that the Squeeze cancels the next Unsqueeze

    TensorFlow runs a 1-D convolution as a 2-D one between the two, which is also faster in onnxruntime.
    """
    data = node.operands if node.op in op_kinds.BROADCASTING or node.op == "Concat" else node.operands[:1]
    if not ranks_known(node) or node.output.rank != 3:
        return None
    axes = {_squeezed_axis(value) for value in data if not value.is_const}
    if axes not in ({1}, {2}) or (node.op == "Pad" and (node.optional(3) or elements(node[1]) is None)):
        return None
    axis, attrs = axes.pop(), dict(node.attrs)

    def widened(value: Value) -> Value:
        if value.node is not None:
            return value.node[0]
        own_axis = axis - (3 - value.rank)
        return b.unsqueeze(value, [own_axis]) if own_axis > 0 or node.op == "Concat" else value

    inputs = [*map(widened, data), *node.inputs[len(data) :]]
    if node.op == "Concat":
        attrs["axis"] += attrs["axis"] >= axis
    elif node.op == "Pad":
        inputs[1] = _widened_pads(b, node, axis)
    return b.squeeze(b.op(node.op, *inputs, **attrs), [axis])


@sink_squeezes.rule("Unsqueeze")
def unsqueeze_after_pad(b: Builder, node: Node) -> Value | None:
    """Unsqueeze(Pad(x))  ->  Pad(Unsqueeze(x)), which brings the Pad next to its convolution"""
    pad = sole(node[0], "Pad")
    if not pad or not pad[1].is_const or pad.optional(3) or node.attrs.get("axes") not in ((1,), (2,)):
        return None
    if len(pad[1].ints()) != 6:
        return None
    x, pads = b.unsqueeze(pad[0], node.attrs["axes"]), _widened_pads(b, pad, *node.attrs["axes"])
    return b.op("Pad", x, pads, *pad.inputs[2:], **pad.attrs)


def _widened_pads(b: Builder, pad: Node, axis: int) -> Value:
    """The pads of three axes, with none for a new one."""
    indices = [0, 1, 2, 3, 4, 5]
    indices[3 + axis : 3 + axis] = indices[axis:axis] = [6]
    return b.gather(b.vector([pad[1], 0]), indices)


def _squeezed_axis(value: Value) -> int:
    """The inner axis of size 1 that a reshape from four dims to three dropped, or 0."""
    reshape = value.made_by("Squeeze", "Reshape")
    wide = (reshape and reshape[0].known_shape) or ()
    axes = (2, 1) if len(wide) == 4 else ()
    return next((a for a in axes if wide[a] == 1 and (*wide[:a], *wide[a + 1 :]) == value.shape), 0)
