"""Labels that tell what each axis of a tensor means, however the tensor is transposed and reshaped.

Each axis of an attention layer's softmax is labelled with its own index. A **layout** lists, for each axis of
another tensor, the labels that it holds. If the softmax is [group, batch, heads, queries, keys], and the
probabilities are then transposed and reshaped to [batch, heads, keys, group * queries], their layout is

    ((1,), (2,), (4,), (0, 3))

An axis of size 1 may hold no label, and a label that a tensor lacks is one along which it broadcasts.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from flow2onnx.builder import Builder
from flow2onnx.builder.reshape_rule import axis_groups
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim, Shape, product, typical
from flow2onnx.optimizer.reshapes import change_unit_axes
from flow2onnx.rewrite.patterns import behind_transposes, inverse

Labels: TypeAlias = tuple[int, ...]
Layout: TypeAlias = tuple[Labels, ...]


class Labelled(NamedTuple):
    """A tensor and its layout."""

    value: Value
    layout: Layout

    @property
    def labels(self) -> list[int]:
        """All labels, in the order of the axes."""
        return [label for labels in self.layout for label in labels]

    @property
    def has_merged_axes(self) -> bool:
        return any(len(labels) > 1 for labels in self.layout)

    def size(self, label: int) -> Dim:
        """Return the size of the axis that holds just this label, or 1 if there is none."""
        return self.value.shape[self.layout.index((label,))] if (label,) in self.layout else 1

    def varies_only_along(self, labels: Sequence[int]) -> bool:
        """Tell whether each axis has size 1, or holds one of these labels and no other."""
        allowed = [(label,) for label in labels]
        return all(size == 1 or own in allowed for size, own in zip(self.value.shape, self.layout))

    def beside(self, operand: Value) -> "Labelled":
        """Label a tensor that is broadcast against this one, and has no more dims."""
        return Labelled(operand, self.layout[self.value.rank - operand.rank :])

    def before_transposes(self) -> "Labelled":
        """Return the tensor from which this one is transposed, or this one."""
        source, perm = behind_transposes(self.value)
        return Labelled(source, tuple(self.layout[axis] for axis in inverse(perm)))


def across(move: Node, x: Labelled, sizes: Shape) -> Labelled | None:
    """Label the other end of a Transpose or a reshape, whose input or output is `x`.

    `sizes` has the size of each label. The result is None if the reshape cuts through a label.
    """
    is_forward = x.value is move[0]
    other = move.output if is_forward else move[0]
    if move.op == "Transpose":
        perm = move.attrs["perm"] if is_forward else inverse(move.attrs["perm"])
        return Labelled(other, tuple(x.layout[axis] for axis in perm))
    layout: list[Labels] = [()] * other.rank
    for axes, other_axes in axis_groups(x.value.shape, other.shape):
        if len(axes) == len(other_axes) == 1:
            layout[other_axes[0]] = x.layout[axes[0]]
            continue
        labels = [label for axis in axes if x.value.shape[axis] != 1 for label in x.layout[axis]]
        other_axes = [axis for axis in other_axes if other.shape[axis] != 1]
        if any(label not in range(len(sizes)) for label in labels):
            return None
        label_sizes = [sizes[label] for label in labels]
        other_sizes = [other.shape[axis] for axis in other_axes]
        if other_sizes == label_sizes:
            for axis, label in zip(other_axes, labels):
                layout[axis] = (label,)
        elif other_sizes == [product(label_sizes)]:
            layout[other_axes[0]] = tuple(labels)
        else:
            return None
    return Labelled(other, tuple(layout))


def arranged(b: Builder, x: Labelled, wanted: Layout) -> Value:
    """Transpose and reshape `x` into the wanted layout. A label that `x` lacks gets an axis of size 1.

    No axis of `x` may hold several labels, and each axis whose label is not wanted must have size 1. Labels
    that are to share an axis must have fixed sizes. They are merged before the Transpose, so that the merge
    can cancel against the model's own Reshape that split them.
    """
    x = x.before_transposes()
    present = [tuple(label for label in labels if x.size(label) != 1) for labels in wanted]
    for labels in present:
        if len(labels) > 1:
            x = _with_axes_merged(b, x, labels)
    # Each wanted axis takes the one that holds its labels, or else any of size 1.
    places = [_axis_for(x, labels, own) for labels, own in zip(wanted, present)]
    spare = [axis for axis in range(x.value.rank) if axis not in places]
    places = [spare.pop(0) if place is None and spare else place for place in places]
    kept = [axis for axis in range(x.value.rank) if axis not in spare]
    value = b.squeeze(x.value, spare)
    value = b.transpose(value, [kept.index(place) for place in places if place is not None])
    return b.unsqueeze(value, [axis for axis, place in enumerate(places) if place is None])


def broadcastable(b: Builder, x: Labelled, wanted: Layout, sizes: Shape) -> Value:
    """Like `arranged`, for a mask: return `x` so that it broadcasts against a tensor of the wanted layout.

    A mask that differs along only one of two merged labels is repeated along the other.
    """
    for labels in wanted:
        if any(x.size(label) != 1 for label in labels):
            for label in labels:
                if x.size(label) == 1 and sizes[label] != 1 and len(labels) > 1:
                    x = _repeated(b, x, label, typical(sizes[label]))
    # If the axes along which the mask varies are in order and none is merged, only axes of size 1 change.
    varying = [(axis, x.layout[axis][0]) for axis, size in enumerate(x.value.shape) if size != 1]
    places = [next(i for i, labels in enumerate(wanted) if label in labels) for _, label in varying]
    if places != sorted(set(places)):
        return arranged(b, x, wanted)
    shape: list[Dim] = [1] * len(wanted)
    for (axis, _), place in zip(varying, places):
        shape[place] = x.value.shape[axis]
    first = min([*places, max(len(wanted) - x.value.rank, 0)])
    return change_unit_axes(b, x.value, tuple(shape[first:]))


def rearranged(b: Builder, x: Labelled, wanted: Labelled, sizes: Shape) -> Value:
    """Undo `arranged`: split the merged axes of `x`, and bring it into the layout and shape of `wanted`."""
    value, layout = x.value, list(x.layout)
    for axis, labels in reversed(list(enumerate(x.layout))):
        if len(labels) > 1:
            value = b.reshape(value, [typical(sizes[label]) for label in labels], offset=axis, count=1)
            layout[axis : axis + 1] = [(label,) for label in labels]
    split = tuple(labels[i : i + 1] for labels in wanted.layout for i in range(len(labels) or 1))
    value = arranged(b, Labelled(value, tuple(layout)), split)
    for axis, labels in enumerate(wanted.layout):
        if len(labels) > 1:
            size = functools.reduce(operator.mul, b.dims(value, range(axis, axis + len(labels))))
            value = b.reshape(value, [size], offset=axis, count=len(labels))
    return value


def _axis_for(x: Labelled, labels: Labels, present: Labels) -> int | None:
    """Return the axis of `x` that is to become the axis with these labels, or None if there is none.

    `present` has those labels whose size in `x` is not 1. If it is empty, the axis of any label will do.
    """
    for candidate in [present] if present else [(label,) for label in labels]:
        if candidate in x.layout:
            return x.layout.index(candidate)
    return None


def _with_axes_merged(b: Builder, x: Labelled, labels: Labels) -> Labelled:
    """Merge the axes of these labels into one, which takes the place of the first."""
    axes = [x.layout.index((label,)) for label in labels]
    others = [axis for axis in range(x.value.rank) if axis not in axes]
    place = sum(axis < axes[0] for axis in others)
    value = b.transpose(x.value, [*others[:place], *axes, *others[place:]])
    size = typical(product(x.size(label) for label in labels))
    layout = [x.layout[axis] for axis in others]
    layout.insert(place, labels)
    return Labelled(b.reshape(value, [size], offset=place, count=len(axes)), tuple(layout))


def _repeated(b: Builder, x: Labelled, label: int, count: int) -> Labelled:
    """Repeat `x` along a label on which it has size 1, or which it lacks."""
    if (label,) not in x.layout:
        x = Labelled(b.unsqueeze(x.value, [0]), ((label,), *x.layout))
    return x._replace(value=b.expand(x.value, [count if labels == (label,) else 1 for labels in x.layout]))
