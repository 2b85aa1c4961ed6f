"""Finding the cache of an attention layer: the past keys and values, to which each call appends new ones.

A model that generates text step by step computes `Concat(past, new)` for its keys and for its values,
attends to the results, and returns them for the next step. ONNX's Attention does that itself, if it is given
the past and the new parts separately, and has the joined tensors as two further outputs.
"""

from typing import NamedTuple

from flow2onnx.formulas.attention import BATCH, LENGTH
from flow2onnx.ir import Node
from flow2onnx.ir.dims import Dim
from flow2onnx.optimizer.fusions.attention.heads import UNTRANSPOSED, Heads
from flow2onnx.rewrite.patterns import depends_on, ranks_known
from flow2onnx.targets.attention.layer import AttentionLayer


class Cache(NamedTuple):
    """The two Concats that append the new keys and values (input 1) to the past ones (input 0)."""

    keys: Node
    values: Node


def cache_of(layer: AttentionLayer) -> Cache | None:
    """Return the layer's cache, if it has one in a form that the op can take over.

    The op needs as many new keys as new values, one batch size throughout, and all four parts before it runs.
    """
    keys = _append_that_gives(layer.k, layer)
    values = _append_that_gives(layer.v, layer)
    if keys is None or values is None or keys is values:
        return None
    if keys[1].shape[:3] != values[1].shape[:3] or len(batch_sizes(layer)) > 1:
        return None
    if any(depends_on(part, {keys, values}) for part in (*keys.operands, *values.operands)):
        return None
    return Cache(keys, values)


def _append_that_gives(heads: Heads, layer: AttentionLayer) -> Node | None:
    """Return the Concat of two parts along the length that gives k or v, if it is in the layer's graph."""
    concat = heads.source.made_by("Concat")
    if concat is None or heads.perm != UNTRANSPOSED or concat.graph is not layer.node.graph:
        return None
    if len(concat.inputs) != 2 or concat.attrs["axis"] != LENGTH or not ranks_known(concat):
        return None
    return concat


def batch_sizes(layer: AttentionLayer) -> set[Dim]:
    """Return the distinct batch sizes of q, k and v. If there are several, the layer may broadcast one.

    A cache often has its own name for the batch size. But the parts of a Concat must agree, so we take the
    size of its last part, the new one. If all three sizes are 1, a mask may still enlarge the batch, so then
    the size of the scores counts too.
    """
    sizes = set()
    for heads in (layer.q, layer.k, layer.v):
        batch_axis = heads.perm[BATCH]
        concat = heads.source.made_by("Concat")
        if concat and concat.attrs["axis"] != batch_axis and ranks_known(concat):
            sizes.add(concat.operands[-1].shape[batch_axis])
        else:
            sizes.add(heads.dim(BATCH))
    if sizes == {1}:
        sizes.add(layer.scores_shape[BATCH])
    return sizes
