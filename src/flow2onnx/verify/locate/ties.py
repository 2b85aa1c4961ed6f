"""Recognizing the ops at which two right implementations may give different results.

There are two kinds. A *stepwise* op, such as ArgMax or Floor, has one right result for given inputs, but the
last bit of an input can change that result entirely. And some results are *left open*: TensorFlow does not
say in which order equal scores come, so even on the same inputs we may give another order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.runtimes import Array
from flow2onnx.source.graph import SourceNode
from flow2onnx.translate.narrow_types import rounds_coarsely
from flow2onnx.verify.samples.hints.op_groups import COMPARISONS
from flow2onnx.verify.tolerances import relative_error
from flow2onnx.verify.verdict import Cause, CauseKind

# An op whose name holds one of these words is stepwise, even if it gives floats.
_STEPWISE = ("Floor", "Ceil", "Round", "Rint", "Sign", "FakeQuant", "Quantize", "NonMax", "TopK", "Mod")
_SUMS = ("Sum", "Mean")
# These have one right result for NaN and infinity, as they have for any number.
_DEFINED_ON_NAN = frozenset([*COMPARISONS, "IsNan", "IsInf", "IsFinite", "ArgMax", "ArgMin", "Floor", "Ceil"])


class OpWithArrays(NamedTuple):
    """A source op with the arrays that it had in onnxruntime. An array that we could not get is None."""

    node: SourceNode
    float_inputs: Sequence[Array]  # Constants are left out.
    inputs: Sequence[Array | None]
    outputs: Sequence[Array | None]

    def is_stepwise(self) -> bool:
        """Tell whether the least change of a float input can make the op's result leap."""
        is_discrete = any(array is not None and array.dtype.kind != "f" for array in self.outputs)
        is_named = any(word in self.node.op for word in _STEPWISE)
        return bool(self.float_inputs) and (is_discrete or is_named or rounds_coarsely(self.node))

    def is_left_open(self, rounding: float) -> bool:
        """Tell whether our result is right, although TensorFlow gives another one for the same inputs.

        That is so for a CombinedNonMaxSuppression that keeps a box whose score is not unique, for a sum whose
        relative error is at most `rounding`, for an unsorted TopK in another order, and for most stepwise
        ops on NaN or infinity.
        """
        op, floats = self.node.op, self.float_inputs
        if op == "CombinedNonMaxSuppression" and floats:
            return self._keeps_equal_scores()
        if op in _SUMS and floats:
            return self._is_accurate_sum(rounding)
        if op.startswith("TopK") and not any(np.isnan(array).any() for array in floats):
            return not self.node.attrs.get("sorted", True) and self._has_largest_values()
        if op in _DEFINED_ON_NAN:
            return False
        return self.is_stepwise() and not all(np.isfinite(array).all() for array in floats)

    def _keeps_equal_scores(self) -> bool:
        """Tell whether a score that a combined suppression kept occurs more than once among its inputs."""
        scores, kept = self.inputs[1], self.outputs[1]
        if scores is None:
            return False
        if kept is None:  # The model does not use the kept scores, so any score may be among them.
            kept = scores
        kept = kept[kept != 0]  # The op pads its results with zeros.
        return bool(np.isin(scores, kept).sum() > np.unique(kept).size)

    def _is_accurate_sum(self, rounding: float) -> bool:
        """Tell whether our sum or mean agrees with one in float64, so the error must be TensorFlow's."""
        axes, ours = self.inputs[1], self.outputs[0]
        if axes is None or ours is None:
            return False
        reduce = self.float_inputs[0].sum if self.node.op == "Sum" else self.float_inputs[0].mean
        exact = np.asarray(reduce(tuple(axes.flat), np.float64), ours.dtype)
        return relative_error(ours.ravel(), exact.ravel()) <= rounding

    def _has_largest_values(self) -> bool:
        """Tell whether a TopK gives the largest values, in any order, and the indices that they have."""
        x = self.inputs[0]
        values, indices = self.outputs
        if x is None:
            return False
        if indices is not None:
            is_distinct = bool(np.diff(np.sort(indices)).all())
            if not is_distinct or ((indices < 0) | (indices >= x.shape[-1])).any():
                return False
            picked = np.take_along_axis(x, indices, -1)
            if values is not None and not np.array_equal(values, picked):
                return False
            values = picked
        if values is None:
            return False
        largest = np.sort(x)[..., x.shape[-1] - values.shape[-1] :]
        return np.array_equal(np.sort(values), largest)

    def note(self) -> str:
        """Tell the user why this op's difference is excused."""
        subject = f"the {self.node.op} op {self.node.name!r}"
        if self.node.op in _SUMS:
            return f"{subject} is more accurate in the file than in TensorFlow"
        return f"{subject} met a tie, which may fall either way"


def rounded_size(node: SourceNode) -> Cause:
    """Blame a stepwise op that rounds a number which is computed from sizes alone.

    A tie in the data is rare, and is excused. But if `floor(width * 0.1)` is 2 in the file and 3 in the
    source, the file is wrong for every input of that width.
    """
    description = (
        f"the {node.op} op {node.name!r} rounds a number that is computed from the inputs' sizes, whose last"
        " bit is not TensorFlow's; give fixed shapes with --inputs, or compute the number with integers"
    )
    return Cause(CauseKind.ROUNDING, description, node=node.name, op=node.op)
