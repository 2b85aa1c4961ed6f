"""How large the scores of an attention layer can be, which decides whether a mask hides its keys.

A mask of -10000 gives its keys no weight beside scores near 0, but a score of 20000 outweighs it. So a fused
form may leave out the hidden keys only if the scores are known to be much smaller than the mask's number.
"""

import math
from collections.abc import Sequence

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.formulas.attention import SIZE
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import product, typical
from flow2onnx.ir.dtypes import BOOL, FLOAT32
from flow2onnx.optimizer.fusions.attention.masks import ABSORBS
from flow2onnx.targets.attention.layer import AttentionLayer

NO_WEIGHT = 104  # Exp(-104) is 0 in float32, so a key whose score is this far below the best has no weight
_DEEPEST = 32  # how many nodes back a bound is looked for

# Ops that give elements of their first input, at most with another sign or closer to 0.
_NOT_GROWING = ("Abs", "Cast", "Expand", "Gather", "Neg", "Relu", "Slice", "Split", "Tile", "Transpose")
_AT_MOST_ONE = ("Cos", "Sigmoid", "Sin", "Tanh")


def always_hides(layer: AttentionLayer, number: float, biases: float = 0) -> bool:
    """Tell whether a key has no weight for any input once `number` is added to its score, or replaces it.

    At worst, the hidden key has the highest possible score, and the best visible key the lowest.
    `biases` bounds what other masks add to the scores.
    """
    return number <= ABSORBS or number < -(2 * (score_bound(layer) + biases) + NO_WEIGHT)


def score_bound(layer: AttentionLayer) -> float:
    """Return a number that no unmasked score exceeds in magnitude, or infinity if the graph sets no limit.

    There is a limit when q and k are projections of a normalized tensor, as they are in most transformers,
    and when the layer has a soft cap.
    """
    if layer.softcap:
        return layer.softcap
    q_bound = largest_magnitude(layer.q.source)
    k_bound = largest_magnitude(layer.k.source)
    if not max(q_bound, k_bound) < math.inf:
        return math.inf
    return layer.scale * typical(layer.q.dim(SIZE)) * q_bound * k_bound


def score_bound_at_run_time(b: Builder, q: Value, keys: Sequence[Value], scale: float) -> Value:
    """Compute a scalar that no score exceeds in magnitude: the longest query times the longest key.

    The last axis of `q` and of each part of the keys holds one head, or all of them.
    """

    def longest(x: Value) -> Value:
        """Build the largest Euclidean length of the vectors along the last axis of `x`."""
        return b.reduce("Max", b.reduce("L2", b.cast(x, FLOAT32), [-1]))

    return longest(q) * b.op("Max", *map(longest, keys)) * scale


def largest_magnitude(value: Value, integers: float = math.inf) -> float:
    """Return a number that no element of `value` exceeds in magnitude, or infinity if none is known.

    For example, a LayerNormalization over 64 elements gives at most sqrt(64) times its largest scale, plus
    its largest bias. A product of that with weights gives at most as much again, times the largest sum of the
    magnitudes in one column of the weights. A computed integer is taken to stay within `integers`.
    """
    return _MagnitudeSearch(integers).of_value(value, _DEEPEST)


class _MagnitudeSearch:
    """One search for a bound. It remembers its results, since residual connections share many values."""

    def __init__(self, integers: float) -> None:
        self._integers = integers
        self._bounds: dict[tuple[Value, int], float] = {}

    def of_value(self, x: Value, depth: int) -> float:
        """Return a bound of the magnitudes in `x`, looking back through at most `depth` nodes."""
        if (x, depth) not in self._bounds:
            self._bounds[x, depth] = self._find(x, depth)
        return self._bounds[x, depth]

    def _find(self, x: Value, depth: int) -> float:
        """Work out the bound that `of_value` remembers."""
        if x.is_const:
            return float(np.abs(x.array()).max(initial=0))
        if x.dtype == BOOL:
            return 1
        limit = min(self._integers, 2.0 ** (8 * x.dtype.itemsize)) if x.dtype.kind in "iu" else math.inf
        if x.node is None or not x.node.is_known or depth == 0:
            return limit
        bound = self._of_result(x.node, depth - 1)
        return limit if math.isnan(bound) else min(bound, limit)  # NaN comes from 0 times infinity

    def _of_result(self, node: Node, depth: int) -> float:
        """Return a bound of the outputs of `node`, from the bounds of its inputs."""
        if node.op in _NOT_GROWING or node.op in op_kinds.RESHAPES:
            return self.of_value(node[0], depth)
        if node.op in _AT_MOST_ONE:
            return 1
        if node.op in ("Concat", "Where"):
            return max(self._of_values(node.operands, depth))
        if node.op in ("Add", "Sub"):
            return sum(self._of_values(node.operands, depth))
        if node.op == "Mul":
            return math.prod(self._of_values(node.operands, depth))
        if node.op == "RotaryEmbedding":
            x, cos, sin = self._of_values(node.operands[:3], depth)
            return x * max(cos + sin, 1)
        if node.op == "MatMul" and node[1].is_const and node[1].rank == 2:
            bound = self.of_value(node[0], depth)
            if not bound < math.inf:
                return bound  # there is no need to read the weights
            largest_column_sum = float(np.abs(node[1].array()).sum(0).max(initial=0))
            return bound * largest_column_sum
        if node.op in ("LayerNormalization", "RMSNormalization") and len(node.outputs) == 1:
            count = product(node[0].shape[node.attrs["axis"] :]) if node[0].known_shape else None
            if isinstance(count, int):
                scale, *bias = self._of_values(node.operands[1:], depth)
                return math.sqrt(count) * scale + sum(bias)
        return math.inf

    def _of_values(self, values: list[Value], depth: int) -> list[float]:
        return [self.of_value(value, depth) for value in values]
