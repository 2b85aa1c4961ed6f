"""The rule that finds an attention layer, `Softmax(mask(scale * q @ k')) @ v`, and makes one node of it.

The work has three steps. The axes of all tensors on the layer's path get labels (`axes.py`). The ops on the
path are read as scales, a soft cap and masks. And the labels get their roles: the batch, the heads, the
groups of heads, the queries and the keys.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.formulas.attention import Bias, Fill, FusedAttention, Mask
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Shape
from flow2onnx.ir.dtypes import FLOAT16
from flow2onnx.optimizer.fusions.attention.axes import (
    Labelled,
    Layout,
    across,
    arranged,
    broadcastable,
    rearranged,
)
from flow2onnx.optimizer.fusions.attention.heads import HEADS_FIRST, as_scaled
from flow2onnx.optimizer.fusions.attention.masks import FoundMask, hides_same_keys, peel_mask, zeroing_mask
from flow2onnx.optimizer.fusions.attention.path import MOVES, Path, path_into
from flow2onnx.optimizer.matching import LAYER_DTYPES, has_other_consumers, is_measured
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known

fuse_layers = Rules()

_SIZE = -1  # the label of the features of a head, which the softmax does not have
_ABSENT = -2  # a label that no tensor has, for a role that the layer does without
_NOT_HEADS = NoMatch("the tensors are not [batch, heads, length, size], with a softmax over the keys")


class _Steps(NamedTuple):
    """What happens to the scores between the two products. Each mask has the layout in which it applies."""

    scale: float
    softcap: float | None
    masks: list[tuple[FoundMask, Labelled]]
    zeroing: tuple[FoundMask, Labelled] | None


class _Operands(NamedTuple):
    """The inputs of the two products, and the result of the second."""

    q: Labelled
    k: Labelled
    v: Labelled
    result: Labelled


class _Roles(NamedTuple):
    """The label of each axis of attention, or `_ABSENT`.

    `group` labels the axis along which several query heads share one head of k and v.
    """

    batch: int
    heads: int
    group: int
    queries: int
    keys: int

    def layout(self, rows: int, columns: int) -> Layout:
        """Return the layout [batch, all heads, rows, columns]."""
        heads = (self.heads,) if self.group == _ABSENT else (self.heads, self.group)
        return (self.batch,), heads, (rows,), (columns,)


@fuse_layers.rule("MatMul")
def attention(b: Builder, node: Node) -> Rewritten:
    """Replace the attention layer that ends in this MatMul, in whatever layout it is computed.

    Softmax(mask(scale * q @ k')) @ v  ->  FusedAttention(q, k, v, masks)
    """
    path = path_into(node)
    if path is None:
        return None
    values = [*path.scores, *path.probabilities]
    if any(value.dtype not in LAYER_DTYPES for value in values):
        return NoMatch("it is not computed in float32 or float16")
    if node.output.dtype != FLOAT16 and any(value.dtype == FLOAT16 for value in values):
        return NoMatch("the scores are rounded to float16 in a layer of float32")
    if any(has_other_consumers(value) or value.graph is not node.graph for value in values):
        return NoMatch("the scores are also used elsewhere")
    if any(map(is_measured, values)):
        return NoMatch("the shape of the scores is read, and does not follow from the model's inputs")
    sizes = path.softmax.output.shape
    scores = _labelled(path.scores[::-1], sizes)
    probabilities = _labelled(path.probabilities, sizes)
    if scores is None or probabilities is None or len(sizes) < 4:
        return _NOT_HEADS
    operands = _operands(path, scores[-1], probabilities[-1])
    roles = _roles(operands, path.softmax) if operands else None
    if operands is None or roles is None:
        return _NOT_HEADS
    steps = _steps(scores[::-1], probabilities)
    if isinstance(steps, NoMatch):
        return steps
    return _check_axes(operands, steps, roles, sizes) or _build(b, operands, steps, roles, path.softmax)


def _labelled(chain: list[Value], sizes: Shape) -> list[Labelled] | None:
    """Label a chain of values that starts at the softmax, and leads forward or backward."""
    result = [Labelled(chain[0], tuple((axis,) for axis in range(len(sizes))))]
    for value in chain[1:]:
        last = result[-1]
        node = value.node if value.node and last.value in value.node.operands else last.value.node
        assert node is not None
        labelled = across(node, last, sizes) if node.op in MOVES else Labelled(value, last.layout)
        if labelled is None:
            return None
        result.append(labelled)
    return result


def _operands(path: Path, scores: Labelled, probabilities: Labelled) -> _Operands | None:
    """Label q, k and v, and the result. Either product may have its inputs in either order."""
    keys = (path.softmax.attrs["axis"],)
    first, last = scores.value.node, path.last_product
    assert first is not None
    if any(x.rank < 2 for x in (*first.operands, *last.operands)) or keys not in scores.layout[-2:]:
        return None
    *leading, rows, columns = scores.layout
    left = scores._replace(layout=(*leading, rows, (_SIZE,))).beside(first[0])
    right = scores._replace(layout=(*leading, (_SIZE,), columns)).beside(first[1])
    q, k = (left, right) if columns == keys else (right, left)
    while q.has_merged_axes:
        reshape = q.value.made_by(*MOVES)
        split = across(reshape, q, path.softmax.output.shape) if reshape and ranks_known(reshape) else None
        if split is None:
            return None
        q = split

    *leading, rows, columns = probabilities.layout
    if last.output.rank != probabilities.value.rank:
        return None
    if last[0] is probabilities.value and columns == keys:
        v = probabilities._replace(layout=(*leading, keys, (_SIZE,))).beside(last[1])
        return _Operands(q, k, v, Labelled(last.output, (*leading, rows, (_SIZE,))))
    if last[1] is probabilities.value and rows == keys:
        v = probabilities._replace(layout=(*leading, (_SIZE,), keys)).beside(last[0])
        return _Operands(q, k, v, Labelled(last.output, (*leading, (_SIZE,), columns)))
    return None


def _roles(operands: _Operands, softmax: Node) -> _Roles | None:
    """Give each label its role, or return None if there are more labels than roles.

    The keys are the axis of the softmax, and the queries are the last of its other axes. The remaining labels
    are, in the order in which q has them, the batch, the heads, and the group, which k and v lack. If they do
    not fit these three roles, those of size 1 are dropped. A lone label of a fixed size is the heads.
    """
    sizes, keys = softmax.output.shape, softmax.attrs["axis"]
    queries = max(axis for axis in range(len(sizes)) if axis != keys)
    if operands.k.size(queries) != 1:  # there is a single query, whose axis was squeezed
        queries = _ABSENT
    leading = [label for label in operands.q.labels if label not in (queries, _SIZE)]
    if len(leading) > 3 or (len(leading) == 3 and operands.k.size(leading[2]) != 1):
        leading = [label for label in leading if sizes[label] != 1]
    if len(leading) > 3:
        return None
    if len(leading) == 1 and isinstance(sizes[leading[0]], int):
        leading.insert(0, _ABSENT)
    batch, heads, group = [*leading, *[_ABSENT] * 3][:3]
    return _Roles(batch, heads, group, queries, keys)


def _steps(scores: list[Labelled], probabilities: list[Labelled]) -> _Steps | NoMatch:
    """Read the ops on the path as scales, one soft cap and masks.

    A scale that follows a mask scales that mask too. One that follows the Tanh of a soft cap is the cap.
    """
    factor = 1.0  # of all scales since the Tanh, or since the start
    inner_scale = None  # before the Tanh
    masks: list[tuple[FoundMask, Labelled]] = []
    chain = [each.value for each in scores]
    while len(chain) > 1:
        scaled = as_scaled(chain[1])
        if chain[1].made_by("Cast", *MOVES):
            chain = chain[1:]
        elif scaled and scaled.x is chain[0] and (not masks or 0 < scaled.factor <= 1):
            factor *= scaled.factor
            masks = [(mask.scaled(scaled.factor), beside) for mask, beside in masks]
            chain = chain[1:]
        elif chain[1].made_by("Tanh") and inner_scale is None and not masks:
            inner_scale, factor = factor, 1.0
            chain = chain[1:]
        elif peeled := peel_mask(chain):
            mask, chain = peeled
            masks.append((mask, scores[-len(chain)].beside(mask.tensor)))
        else:
            return NoMatch("an op between the product and the softmax is neither a scale nor a mask")
    if not all(0 < each < math.inf for each in (factor, 1 if inner_scale is None else inner_scale)):
        return NoMatch("the scale is not positive")

    zeroing = None
    for before, after in pairwise(probabilities):
        if after.value.made_by("Cast", *MOVES):
            continue
        fill = zeroing_mask(before.value, after.value)
        if zeroing or not fill or not masks or not hides_same_keys(fill, masks[-1][0]):
            return NoMatch("the probabilities have another mask than the scores")
        zeroing = FoundMask(fill), after.beside(fill.flags)
        if zeroing[1].layout != masks[-1][1].layout:
            return NoMatch("the probabilities have another mask than the scores")
    if inner_scale is None:
        return _Steps(factor, None, masks, zeroing)
    return _Steps(inner_scale * factor, factor, masks, zeroing)


def _check_axes(operands: _Operands, steps: _Steps, roles: _Roles, sizes: Shape) -> NoMatch | None:
    """Return why the tensors do not fit these roles, or None if they do."""
    q, k, v, result = operands
    batch, heads, group, queries, keys = roles
    fits = [
        q.varies_only_along([batch, heads, group, queries, _SIZE]),
        *(x.varies_only_along([batch, heads, keys, _SIZE]) for x in (k, v)),
        *(mask.varies_only_along(roles) for _, mask in steps.masks),
        all(size == 1 or label in roles for label, size in enumerate(sizes)),
        all(label in result.labels for label in (batch, queries) if label >= 0 and sizes[label] != 1),
    ]
    if not all(fits):
        return _NOT_HEADS
    if not all(isinstance(x.size(label), int) for x in (q, k, v) for label in (heads, group, _SIZE)):
        return NoMatch("the number or the size of the heads is not fixed")
    has_all_heads = all(q.size(label) == sizes[label] for label in (heads, group) if label != _ABSENT)
    if not has_all_heads or k.size(heads) != v.size(heads) or 0 in (*sizes, k.size(_SIZE), v.size(_SIZE)):
        return NoMatch("the heads of q, k and v do not pair up")
    return None


def _build(b: Builder, operands: _Operands, steps: _Steps, roles: _Roles, softmax: Node) -> Value:
    """Build the node, with the moves that bring the tensors into its layout and the result back."""
    sizes = softmax.output.shape

    def built(found: FoundMask, labelled: Labelled) -> Mask:
        tensor = broadcastable(b, labelled, roles.layout(roles.queries, roles.keys), sizes)
        if isinstance(found.mask, Fill):
            return found.mask._replace(flags=tensor)
        return Bias(tensor if found.factor == 1 else -tensor if found.factor == -1 else tensor * found.factor)

    layout = roles.layout(roles.queries, _SIZE)
    q = arranged(b, operands.q, layout)
    k, v = (arranged(b, x, roles.layout(roles.keys, _SIZE)) for x in (operands.k, operands.v))
    masks = tuple(built(*each) for each in steps.masks)
    zeroing = built(*steps.zeroing) if steps.zeroing else None
    assert not isinstance(zeroing, Bias)
    layer = FusedAttention(
        q, k, b.cast(v, q.dtype), steps.scale, steps.softcap, masks, zeroing, softmax.output.dtype
    )
    y = Labelled(b.cast(layer.node(b), v.dtype), layout)
    # If q came with its length before its groups, the model will transpose the result to that order too. So
    # we transpose before we split the groups, and our Reshape cancels against the model's that merges them.
    order = operands.q.before_transposes().labels
    if roles.group != _ABSENT and roles.queries in order[: order.index(roles.group)]:
        y = Labelled(b.transpose(y.value, HEADS_FIRST), tuple(layout[axis] for axis in HEADS_FIRST))
    return rearranged(b, y, operands.result, sizes)
