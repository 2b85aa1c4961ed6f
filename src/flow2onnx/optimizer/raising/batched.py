"""What `vmap` leaves in JAX's attention: a fifth axis, of size 1, and stray transposes."""

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import behind_transposes, ranks_known, sole

undo_batching = Rules()

_LEAST_RANK = 5  # other passes deal with the unit axes of smaller tensors
_DEEPEST = 8
_PASSING = ("Transpose", "Softmax", *op_kinds.ELEMENTWISE - {"PRelu"})


@undo_batching.rule("Sub")
def _maximum_in_another_layout(b: Builder, node: Node) -> Value | None:
    """t - Unsqueeze(Transpose(ReduceMax(x)))  ->  t - ReduceMax(t, keepdims), where t = Transpose(x)"""
    column = node[1].made_by("Unsqueeze")
    if not column or not ranks_known(node, column) or node[1].rank != node[0].rank:
        return None
    (x, perm), (reduced, their_perm) = behind_transposes(node[0]), behind_transposes(column[0])
    maximum = sole(reduced, "ReduceMax")
    if not maximum or maximum[0] is not x or maximum.attrs["keepdims"] or "axes" not in maximum.attrs:
        return None
    kept = [axis for axis in range(x.rank) if axis not in maximum.attrs["axes"]]
    axes = tuple(place for place, axis in enumerate(perm) if axis not in kept)
    if column.attrs.get("axes") != axes or [kept[i] for i in their_perm] != [a for a in perm if a in kept]:
        return None
    return node[0] - b.reduce("Max", node[0], axes, keepdims=True)


def _begins_with_unsqueeze(value: Value, depth: int = _DEEPEST) -> bool:
    """Whether a Squeeze that moves up from `value` meets an Unsqueeze, with no other reader on the way."""
    node = sole(value, *_PASSING) if depth else None
    whole = [each for each in node.operands if len(each.known_shape or ()) == value.rank] if node else []
    return any(each.made_by("Unsqueeze") or _begins_with_unsqueeze(each, depth - 1) for each in whole)


@undo_batching.rule("Squeeze")
def _squeeze_earlier(b: Builder, node: Node) -> Value | None:
    """Squeeze(f(Unsqueeze(x)))  ->  f(x), one op of f at a time"""
    inner, axes = node[0].node, node.attrs.get("axes", ())
    if not inner or len(axes) != 1 or not ranks_known(node, inner) or node[0].rank < _LEAST_RANK:
        return None
    if not _begins_with_unsqueeze(node[0]):
        return None
    (axis,), rank = axes, node[0].rank
    if inner.op == "Transpose":
        return _transposed_without(
            b, b.squeeze(inner[0], [inner.attrs["perm"][axis]]), inner, inner.attrs["perm"][axis]
        )
    if inner.op == "Softmax":
        along = inner.attrs["axis"]
        return (
            None if along == axis else b.op("Softmax", b.squeeze(inner[0], axes), axis=along - (along > axis))
        )
    operands = [x and (b.squeeze(x, [axis - rank]) if x.rank >= rank - axis else x) for x in inner.inputs]
    return b.op(inner.op, *operands, **inner.attrs)


@undo_batching.rule("Reshape", "Squeeze")
def _transpose_without_unit_axis(b: Builder, node: Node) -> Value | None:
    """Reshape(Transpose(Unsqueeze(x)))  ->  Reshape(Unsqueeze(Transpose(x))), so that the reshapes join"""
    transpose = sole(node[0], "Transpose")
    widened = transpose and transpose[0].made_by("Unsqueeze")
    if not transpose or not widened or not ranks_known(transpose) or transpose.output.rank < _LEAST_RANK:
        return None
    if len(axes := widened.attrs.get("axes", ())) != 1:
        return None
    moved = _transposed_without(b, widened[0], transpose, axes[0])
    return b.op(
        node.op, b.unsqueeze(moved, [transpose.attrs["perm"].index(axes[0])]), *node.inputs[1:], **node.attrs
    )


def _transposed_without(b: Builder, x: Value, transpose: Node, gone: int) -> Value:
    """`x` is the input of `transpose` without the axis `gone`."""
    return b.transpose(x, [axis - (axis > gone) for axis in transpose.attrs["perm"] if axis != gone])
