"""The private op `FusedAttention`: one layer of attention, with exactly the meaning that its source gave it.

    scores  =  scale * q @ k'                     where k' is k transposed
    scores  =  softcap * Tanh(scores / softcap)   if there is a soft cap
    result  =  Softmax(masks(scores)) @ v

The queries q, the keys k and the values v have the shape [batch, heads, length, size], with a fixed number
and size of heads. If k and v have fewer heads than q, each is shared by a **group** of neighbouring query
heads. The **scores** are [batch, heads, queries, keys], and each mask broadcasts against them.

The optimizer finds such layers, and the target spells them: see `targets/attention/`. `FusedAttention` is the
Python view of such a node, and the only code that knows its inputs and attributes.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.shape_rules import broadcast_shapes
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Shape, typical
from flow2onnx.ir.dtypes import BOOL, FLOAT32, DType

FUSED_ATTENTION = "FusedAttention"
BATCH, HEADS, LENGTH, SIZE = range(4)  # the axes of q, k and v


class Bias(NamedTuple):
    """The mask `scores + tensor`."""

    tensor: Value


class Fill(NamedTuple):
    """The mask `Where(flags == visible_if, scores, number)`. Its flags are booleans, or 0.0 and 1.0."""

    flags: Value
    visible_if: bool
    number: float

    @property
    def tensor(self) -> Value:
        """The tensor that the mask consumes, under the same name as a `Bias` has for it."""
        return self.flags

    def choose(self, b: Builder, visible: Value | float, hidden: Value | float, dtype: DType) -> Value:
        """Build a tensor that is `visible` where this mask lets a key be seen, and else `hidden`."""
        visible = b.const(visible, dtype)
        hidden = b.const(hidden, dtype)
        flags = b.cast(self.flags, BOOL)
        return b.where(flags, visible, hidden) if self.visible_if else b.where(flags, hidden, visible)


Mask: TypeAlias = Bias | Fill


class FusedAttention(NamedTuple):
    """The inputs and attributes of one node."""

    q: Value
    k: Value
    v: Value
    scale: float
    softcap: float | None
    masks: tuple[Mask, ...]  # in the order in which they apply
    zeroing: Fill | None  # the last mask once more, which sets the probabilities of hidden keys to 0
    softmax_dtype: DType  # float32 for a float16 layer that widens its scores
    # Whether the layer is part of a language model's step. Its keys and values are then a cache with the new
    # ones appended, and its only mask is a bias that hides at least all later tokens, but never a token
    # itself.
    is_step: bool = False

    def node(self, b: Builder) -> Value:
        """Add the node, and return its result.

        The masks follow q, k and v as inputs, and the zeroing comes last. Each has an entry in the attributes
        `mask_kinds` and `mask_numbers`.
        """
        masks = [*self.masks, self.zeroing] if self.zeroing else self.masks
        return b.op(
            FUSED_ATTENTION,
            self.q,
            self.k,
            self.v,
            *(mask.tensor for mask in masks),
            scale=self.scale,
            softcap=self.softcap,
            mask_kinds=[_kind_of(mask) for mask in masks],
            mask_numbers=[mask.number if isinstance(mask, Fill) else 0.0 for mask in masks],
            has_zeroing=self.zeroing is not None,
            softmax_dtype=self.softmax_dtype,
            is_step=self.is_step or None,
        )

    @staticmethod
    def of(node: Node) -> "FusedAttention":
        """Read the inputs and attributes of a node back. This is the inverse of the method `node`."""
        attrs = node.attrs
        q, k, v, *tensors = node.operands
        masks: list[Mask] = [
            Bias(tensor) if kind == "bias" else Fill(tensor, kind == "visible", number)
            for tensor, kind, number in zip(tensors, attrs["mask_kinds"], attrs["mask_numbers"], strict=True)
        ]
        zeroing = masks.pop() if attrs["has_zeroing"] else None
        assert not isinstance(zeroing, Bias)
        scale, softcap = attrs["scale"], attrs.get("softcap")
        dtype, is_step = attrs["softmax_dtype"], bool(attrs.get("is_step"))
        return FusedAttention(q, k, v, scale, softcap, tuple(masks), zeroing, dtype, is_step)

    @property
    def scores_shape(self) -> Shape:
        """The shape of the scores once they are masked."""
        unmasked = broadcast_shapes(
            (*self.q.shape[:SIZE], 1), (self.k.shape[BATCH], 1, 1, self.k.shape[LENGTH])
        )
        return broadcast_shapes(unmasked, *(mask.tensor.shape for mask in self.masks))


def _kind_of(mask: Mask) -> str:
    """Return what the tensor holds: a "bias", or flags that are true for "visible" or "hidden" keys."""
    if isinstance(mask, Bias):
        return "bias"
    return "visible" if mask.visible_if else "hidden"


def masked(b: Builder, scores: Value, mask: Mask) -> Value:
    """Apply one mask. Float16 scores are widened for a mask that only float32 can hold."""
    if isinstance(mask, Bias):
        dtype = np.promote_types(scores.dtype, mask.tensor.dtype)
        return b.cast(scores, dtype) + b.cast(mask.tensor, dtype)
    with np.errstate(over="ignore"):
        if float(scores.dtype.type(mask.number)) != mask.number:
            scores = b.cast(scores, FLOAT32)
    if mask.flags.dtype == BOOL:
        return mask.choose(b, scores, mask.number, scores.dtype)
    is_visible = b.cast(mask.flags, scores.dtype)  # the source multiplies too, which is faster than a Where
    return scores * is_visible + (1 - is_visible) * mask.number if mask.number else scores * is_visible


def product_by_groups(
    b: Builder, x: Value, shared: Value, multiply: Callable[[Value, Value], Value] = operator.matmul
) -> Value:
    """Multiply each head of `x` by the head of `shared` that serves its group, without repeating that.

    The heads of a group become further rows of one matrix. With 8 heads in 2 groups:

        [batch, 8, rows, n]  ->  [batch, 2, 4 * rows, n] @ [batch, 2, n, m]  ->  [batch, 8, rows, m]
    """
    heads, groups = typical(x.shape[HEADS]), typical(shared.shape[HEADS])
    if groups in (1, heads):
        return multiply(x, shared)
    rows = b.dim(x, LENGTH)
    stacked = b.reshape(x, [groups, rows * (heads // groups)], offset=HEADS, count=2)
    return b.reshape(multiply(stacked, shared), [heads, rows], offset=HEADS, count=2)
