"""Shape rules: for each op, the shape of its outputs, from the shapes and contents of its inputs.

A rule states only what is certain, since a wrong shape becomes a wrong rewrite. It gives None for a dim that
it cannot tell, and None for the whole shape if it cannot tell the rank. It raises `ShapeError` for inputs
that cannot fit together. Ops without a rule are left to ONNX's own inference.

This module has the registry, and the rules of the ops that compute. Those of the ops that only move elements
are in `move_rules.py`, and those of convolutions and pools in `window_rules.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from flow2onnx.builder import op_kinds
from flow2onnx.builder.shape_values import elements, known_value
from flow2onnx.errors import ShapeError
from flow2onnx.ir import Node, Value, dims
from flow2onnx.ir.dims import Dim, Shape

PartialShape: TypeAlias = Sequence[Dim | None] | None
# Gives the shape of the node's output at `index`. It may read `.shape` of any input: if that input's rank is
# unknown, the rule ends there and the output's shape stays unknown.
ShapeRule: TypeAlias = Callable[[Node, int], PartialShape]
SHAPE_RULES: dict[str, ShapeRule] = {}
FAR = 2**31 - 1  # a slice bound this large means "to the end"


def shape_rule(*ops: str) -> Callable[[ShapeRule], ShapeRule]:
    """Register the decorated function as the shape rule of these ops."""

    def register(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that these shapes broadcast to, by NumPy's rule. Raise if they cannot."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result:
            continue
        rank = max(len(shape), len(result))
        left = (1,) * (rank - len(result)) + result
        right = (1,) * (rank - len(shape)) + shape
        merged = [dim for dim in map(dims.broadcast, left, right) if dim is not None]
        if len(merged) < rank:
            raise ShapeError(f"shapes {list(result)} and {list(shape)} do not broadcast")
        result = tuple(merged)
    return result


def sizes(value: Value) -> list[Dim | None] | None:
    """Return the known elements of a tensor that holds a shape. Raise if one of them is negative."""
    result = elements(value)
    if result and any(isinstance(dim, int) and dim < 0 for dim in result):
        raise ShapeError(f"the shape {result} has a negative size")
    return result


def slice_axes(node: Node) -> list[int] | None:
    """Return the axes that a Slice cuts, counted from 0, or None if they are known only at run time."""
    axes = node.optional(3)
    bound_count = node[1].shape[0]
    if axes is None:
        return list(range(bound_count)) if isinstance(bound_count, int) else None
    if not axes.is_const:
        return None
    return [axis % node[0].rank for axis in axes.ints()]


@shape_rule(
    *op_kinds.UNARY, *op_kinds.SOFTMAXES, *op_kinds.QUANTIZERS, "CastLike", "CumProd", "CumSum", "Dropout",
    "EyeLike", "GroupNormalization", "InstanceNormalization", "LabelEncoder", "LpNormalization", "LRN",
    "RandomNormalLike", "RandomUniformLike", "ReverseSequence", "RMSNormalization", "ScatterElements",
    "RegexFullMatch", "RotaryEmbedding", "ScatterND", "Trilu", "BitCast",
)  # fmt: skip
def _same_as_first_input(node: Node, index: int) -> PartialShape:
    return node[0].known_shape


@shape_rule("BatchNormalization", "LayerNormalization")
def _normalization(node: Node, index: int) -> PartialShape:
    """Give the result the input's shape. The further outputs are statistics, and are left unknown."""
    return node[0].known_shape if index == 0 else None


@shape_rule(*op_kinds.BROADCASTING)
def _broadcast(node: Node, index: int) -> PartialShape:
    return broadcast_shapes(*(value.shape for value in node.operands))


@shape_rule(*op_kinds.REDUCTIONS, "ArgMax", "ArgMin")
def _reduce(node: Node, index: int) -> PartialShape:
    """Remove the reduced axes, or with `keepdims` set them to 1. Without any axes, all are reduced."""
    x, attrs = node[0], node.attrs
    keeps_axes = attrs["keepdims"]
    if node.optional(1) is not None:  # the axes are computed
        return [None] * x.rank if keeps_axes else None
    if "axis" in attrs:
        axes = [attrs["axis"]]
    elif "axes" in attrs:
        axes = attrs["axes"]
    else:
        return [1] * x.rank if keeps_axes else []
    if keeps_axes:
        return [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    return [dim for axis, dim in enumerate(x.shape) if axis not in axes]


@shape_rule("Shape")
def _shape(node: Node, index: int) -> PartialShape:
    """Give a vector with one element for each axis of the input from `start` to `end`."""
    shape = node[0].known_shape
    if shape is None:
        return [None]
    return [len(shape[node.attrs.get("start") : node.attrs.get("end")])]


@shape_rule("Size", "Check")
def _scalar(node: Node, index: int) -> PartialShape:
    return []


@shape_rule("ConstantOfShape")
def _constant_of_shape(node: Node, index: int) -> PartialShape:
    return sizes(node[0])


@shape_rule("RandomNormal", "RandomUniform")
def _random(node: Node, index: int) -> PartialShape:
    return list(node.attrs["shape"])


@shape_rule("Range")
def _range(node: Node, index: int) -> PartialShape:
    """Count the steps from the start to the limit. For floats that depends on rounding, so it is unknown."""
    if node[0].dtype.kind == "f":
        return [None]
    start, limit, step = map(known_value, node.operands)
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return [None]
    distance = limit - start if step > 0 else start - limit
    return [dims.maximum((distance + abs(step) - 1) // abs(step), 0)]


@shape_rule("MatMul", "MatMulInteger")
def _matmul(node: Node, index: int) -> PartialShape:
    """Give the broadcast batch axes, the rows and the columns. A vector adds no axis to the result."""
    left, right = node[0].shape, node[1].shape
    rows = left[-2:-1]
    columns = right[-1:] if len(right) > 1 else ()
    return broadcast_shapes(left[:-2], right[:-2]) + rows + columns


@shape_rule("Gemm")
def _gemm(node: Node, index: int) -> PartialShape:
    """Give the rows of the left matrix and the columns of the right, either of which may be transposed."""
    left, right = (value.known_shape or (None, None) for value in node.operands[:2])
    row_axis = node.attrs.get("transA", 0)
    column_axis = 1 - node.attrs.get("transB", 0)
    return [left[row_axis], right[column_axis]]


@shape_rule("TopK")
def _top_k(node: Node, index: int) -> PartialShape:
    """Give the values and their indices the input's shape, with k along the axis."""
    result: list[Dim | None] = list(node[0].shape)
    result[node.attrs["axis"]] = known_value(node[1])
    return result


@shape_rule("Det")
def _determinant(node: Node, index: int) -> PartialShape:
    return node[0].shape[:-2]


def fourier_axis(node: Node) -> int | None:
    """Return the axis that a DFT transforms, or None if that is computed at run time.

    Opset 20 moved the axis from an attribute to an input, and changed its default from 1 to -2.
    """
    if given := node.optional(2):
        return given.item() if given.is_const else None
    default = 1 if node[0].builder.opset < 20 else -2
    return int(node.attrs.get("axis", default))


@shape_rule("DFT")
def _fourier(node: Node, index: int) -> PartialShape:
    """Give the transformed axis the DFT's length n, or n // 2 + 1 if it is one-sided.

    The last axis holds the real and the imaginary part. Of a one-sided inverse, only the rank is given.
    """
    result: list[Dim | None] = [*node[0].shape[:-1], 2]
    axis = fourier_axis(node)
    is_one_sided = node.attrs.get("onesided")
    if axis is None or (is_one_sided and node.attrs.get("inverse")):
        return [None] * len(result)
    given_length = node.optional(1)
    length = result[axis] if given_length is None else known_value(given_length)
    if length is not None and is_one_sided:
        length = length // 2 + 1
    result[axis] = length
    return result


@shape_rule("NonZero")
def _non_zero(node: Node, index: int) -> PartialShape:
    """Give one row for each axis of the input. For a scalar, ONNX says no row and onnxruntime gives one."""
    shape = node[0].known_shape
    return [len(shape) if shape else None, None]


@shape_rule("NonMaxSuppression")
def _non_max_suppression(node: Node, index: int) -> PartialShape:
    """Give one row of batch index, class and box index for each selected box."""
    return [None, 3]


@shape_rule("Compress")
def _compress(node: Node, index: int) -> PartialShape:
    """Leave the size of the compressed axis unknown. Without an axis, the input is flattened first."""
    if "axis" not in node.attrs:
        return [None]
    return [None if i == node.attrs["axis"] % node[0].rank else dim for i, dim in enumerate(node[0].shape)]


@shape_rule("Attention")
def _attention(node: Node, index: int) -> PartialShape:
    """Give the shapes of the result (output 0) and of the grown key and value caches (outputs 1 and 2).

    The inputs are [batch, heads, length, head size], or [batch, length, heads * head size].
    """
    query, key, value = (node[i].shape for i in range(3))
    if index == 0 and len(query) == 4:
        return [*query[:3], value[3]]
    if index == 0:
        head_size = value[2] // node.attrs["kv_num_heads"]
        return [*query[:2], head_size * node.attrs["q_num_heads"]]
    past = node.optional(3 + index) if index in (1, 2) else None  # the caches come in as inputs 4 and 5
    if past is None:
        return [None] * 4
    return [*past.shape[:2], past.shape[2] + key[-2], past.shape[3]]


@shape_rule("FusedAttention")
def _fused_attention(node: Node, index: int) -> PartialShape:
    """Give [batch, heads, queries, size of v]. The batch and the queries broadcast against the masks."""
    q, k, v, *masks = (value.shape for value in node.operands)
    rows = broadcast_shapes(q[:3], (k[0], 1, 1), (v[0], 1, 1), *(mask[:-1] for mask in masks))
    return [*rows, v[3]]


@shape_rule("Resize")
def _resize(node: Node, index: int) -> PartialShape:
    """Give each resized axis its new size, where that is known. The other axes keep their sizes."""
    result: list[Dim | None] = list(node[0].shape)
    axes = node.attrs.get("axes", range(len(result)))
    new_sizes = _resized_sizes(node, axes)
    for i, axis in enumerate(axes):
        result[axis] = new_sizes[i] if new_sizes else None
    return result


def _resized_sizes(node: Node, axes: Sequence[int]) -> Sequence[Dim | None] | None:
    """Return the new size of each of `axes`, from the `sizes` input of a Resize or else from its `scales`.

    Return None if a kept aspect ratio or a region of interest has a say in them too.
    """
    scales, given_sizes = node.optional(2), node.optional(3)
    if given_sizes is not None and given_sizes.known_shape != (0,):
        is_stretched = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        return sizes(given_sizes) if is_stretched else None
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or not scales.is_const or crops:
        return None
    return [_scaled(node[0].shape[axis], scale) for axis, scale in zip(axes, scales.array())]


def _scaled(size: Dim, scale: np.float32) -> Dim | None:
    """Return `floor(size * scale)`, or None if that is not certain.

    Some runtimes multiply in float32 and others in float64, so the result counts only if both agree.
    """
    if float(scale).is_integer():
        return size * int(scale)
    if not isinstance(size, int):
        return None
    in_float64 = math.floor(size * float(scale))
    in_float32 = math.floor(np.float32(size) * scale)
    return in_float64 if in_float64 == in_float32 else None


@shape_rule("LSTM", "GRU", "RNN")
def _recurrent(node: Node, index: int) -> PartialShape:
    """Give the shapes of the sequence of hidden states (output 0) and of the last states (the others)."""
    directions, _, hidden = node[2].shape  # the recurrent weights
    if node.attrs.get("layout"):
        batch, steps, _ = node[0].shape
        return [batch, steps, directions, hidden] if index == 0 else [batch, directions, hidden]
    steps, batch, _ = node[0].shape
    return [steps, directions, batch, hidden] if index == 0 else [directions, batch, hidden]


@shape_rule("Unique")
def _unique(node: Node, index: int) -> PartialShape:
    """Give vectors of unknown length. Only the unique slices along an axis may have another rank."""
    return None if index == 0 and "axis" in node.attrs else [None]


@shape_rule("StringNormalizer")
def _string_normalizer(node: Node, index: int) -> PartialShape:
    """Keep the shape, except that removing stop words shortens the last axis by an unknown amount."""
    return [*node[0].shape[:-1], None] if node.attrs.get("stopwords") else node[0].shape


@shape_rule("StringSplit")
def _string_split(node: Node, index: int) -> PartialShape:
    """Give the parts (output 0) a further axis of unknown size, and their counts the input's shape."""
    return [*node[0].shape, None] if index == 0 else node[0].shape
