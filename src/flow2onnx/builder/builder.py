"""The Builder: what a handler or a rewrite makes its nodes with."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from flow2onnx.builder import subgraphs
from flow2onnx.builder.canonical_forms import normalize_axis
from flow2onnx.builder.core import Core
from flow2onnx.builder.reshape_rule import constant_target, infer_reshape
from flow2onnx.builder.shape_values import elements
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Graph, Value, dims
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import INT64, DType
from flow2onnx.ir.graph import Operand

END = 2**63 - 1  # a slice bound that means "to the end"; -END is the same going backward
# A 1-D integer tensor, or its parts: ints, and integer values of rank 0 or 1.
Ints: TypeAlias = Value | Sequence[int | Value]


class Builder(Core):
    """Adds ONNX ops to a graph. `op` adds any of them; the methods here spell the common ones.

    As each op is added, literals become constants, the output's type and symbolic shape are inferred,
    and it is folded or shared with an equal op where possible. Write ops as the newest opset has them,
    but with constant `axes` and `split` as attributes. Opset differences and element types that
    the target lacks are dealt with when the model is lowered.
    """

    def cast(self, x: Operand, dtype: DType | type[np.generic]) -> Value:
        has_type = isinstance(x, Value) and x.dtype == dtype
        return self.const(x) if has_type else self.op("Cast", x, to=np.dtype(dtype))

    def shape(self, x: Value) -> Value:
        return self.op("Shape", x)

    def dim(self, x: Value, axis: int) -> Value:
        """One dim as an int64 scalar: a constant if it is static."""
        if x.known_shape and -x.rank <= axis < x.rank and isinstance(size := x.shape[axis], int):
            return self.const(size, INT64)
        return self.op("Gather", self.shape(x), axis, axis=0)

    def dims(self, x: Value, axes: Sequence[int] | None = None) -> list[Value]:
        return [self.dim(x, axis) for axis in (range(x.rank) if axes is None else axes)]

    def vector(self, parts: Ints) -> Value:
        """The parts, joined into one 1-D int64 tensor."""
        pieces: list[Value | list[int]] = []
        for part in [parts] if isinstance(parts, Value) else parts:
            if isinstance(part, Value) and not part.is_const:
                part = self.cast(part, INT64)
                pieces.append(self.unsqueeze(part, [0]) if part.known_shape == () else part)
                continue
            numbers = part.ints() if isinstance(part, Value) else [int(part)]
            if pieces and isinstance(pieces[-1], list):
                pieces[-1] += numbers
            else:
                pieces.append(numbers)
        return self.concat([self.const(piece, INT64) for piece in pieces or [[]]], 0)

    def reshape(
        self, x: Value, target: Ints, *, offset: int = 0, count: int = -1, zero_copies: bool = False
    ) -> Value:
        """Reshape by the rule of `infer_reshape`. A 0 is a literal 0 unless `zero_copies`."""
        target = self.vector(target)
        if (offset, count) != (0, -1):
            return self._reshape_span(x, target, offset, count, zero_copies)
        if x.known_shape is not None and target.is_const:
            infer_reshape(x.shape, target.ints(), zero_copies=zero_copies)
        is_plain = zero_copies or (target.is_const and 0 not in target.ints())
        return self.op("Reshape", x, target, allowzero=None if is_plain else 1)

    def reshape_to(self, x: Value, shape: Sequence[Dim]) -> Value | None:
        """Reshape to a symbolic shape, if a constant target can say it."""
        target = constant_target(x.known_shape, tuple(shape), may_infer=False)
        return None if target is None else self.assume(self.op("Reshape", x, target), shape)

    def _reshape_span(self, x: Value, target: Value, offset: int, count: int, zero_copies: bool) -> Value:
        if (given := elements(target)) is None:
            raise UnsupportedError("the number of dims of a reshape's target is unknown")
        known = [self.unknown_dim() if dim is None else dim for dim in given]
        result = infer_reshape(x.shape, known, offset=offset, count=count, zero_copies=zero_copies)
        if target.is_const and (reshaped := self.reshape_to(x, result)):
            return reshaped
        end = x.rank if count == -1 else offset + count
        if zero_copies:
            span = self.vector([*self.dims(x, range(offset, end)), *[0] * len(known)])
            target = self.where(self.op("Equal", target, 0), self.slice(span, [0], [len(known)]), target)
        return self.reshape(x, [*self.dims(x, range(offset)), target, *self.dims(x, range(end, x.rank))])

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return self.op("Transpose", x, perm=tuple(perm))

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(normalize_axis(destination, x.rank), perm.pop(source))
        return self.transpose(x, perm)

    def channels_first(self, x: Value) -> Value:
        """NHWC to NCHW, at any rank."""
        return self.move_axis(x, -1, 1)

    def channels_last(self, x: Value) -> Value:
        return self.move_axis(x, 1, -1)

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self.op("Squeeze", x, axes=tuple(axes))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self.op("Unsqueeze", x, axes=tuple(axes))

    def concat(self, parts: Sequence[Operand], axis: int) -> Value:
        return self.const(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def gather(self, x: Operand, indices: Operand, axis: int = 0) -> Value:
        return self.op("Gather", x, indices, axis=axis)

    def slice(
        self, x: Value, starts: Ints, ends: Ints, axes: Sequence[int] | None = None, steps: Ints | None = None
    ) -> Value:
        if axes is None and steps is not None:
            # onnxruntime's optimizer overlooks the steps of a Slice without axes, and drops x[::2] as x[:].
            steps = self.vector(steps)
            assert steps.static_shape is not None, "the number of sliced axes must be known"
            axes = range(steps.static_shape[0])
        bounds = [None if ints is None else self.vector(ints) for ints in (starts, ends, axes, steps)]
        return self.op("Slice", x, *bounds)

    def pad(
        self, x: Value, before: Ints, after: Ints, fill: "Operand | None" = None, mode: str | None = None
    ) -> Value:
        """Pad every axis. A negative amount crops."""
        return self.op("Pad", x, self.vector([self.vector(before), self.vector(after)]), fill, mode=mode)

    def expand(self, x: Operand, shape: Ints) -> Value:
        return self.op("Expand", x, self.vector(shape))

    def where(self, condition: Operand, if_true: Operand, if_false: Operand) -> Value:
        return self.op("Where", condition, if_true, if_false)

    def reduce(
        self, op: str, x: Value, axes: Sequence[int] | None = None, *, keepdims: bool = False
    ) -> Value:
        """One of ONNX's Reduce ops, such as "Sum". `axes` of None means all, and an empty list none."""
        return self.op(f"Reduce{op}", x, axes=axes, keepdims=keepdims)

    def range(self, limit: int | Value) -> Value:
        """0, 1, ... below `limit`, as int64."""
        return self.op("Range", 0, self.cast(limit, INT64), 1)

    def floor_divide(self, a: Operand, b: Operand) -> Value:
        """Integer division that rounds down, where ONNX's Div rounds towards zero."""
        dtype = a.dtype if isinstance(a, Value) else self.const(b).dtype
        a, b = self.const(a, dtype), self.const(b, dtype)
        known = [element for value in (a, b) for element in elements(value) or [None]]
        if dtype.kind == "u" or all(e is not None and dims.bounds(e)[0] >= 0 for e in known):
            return a / b
        if None not in known:  # sizes, far from the type's limits, and exact for the algebra
            return (a - a % b) / b
        quotient = a / b
        is_inexact = ~self.op("Equal", quotient * b, a)
        return quotient - self.cast(is_inexact & self.op("Xor", a < 0, b < 0), dtype)

    def assume(self, x: Value, shape: Sequence[Dim | None] | None, dtype: DType | None = None) -> Value:
        """Record what inference cannot see but is certain. `dtype` is for the output of a custom op."""
        if x.graph is self.graph and (x.node is not None or self.graph is self.model.graph):
            x.dtype = x.dtype if dtype is None else np.dtype(dtype)
            x.refine(self.completed(shape))
        return x

    def cond(
        self,
        condition: Value,
        if_true: Callable[[], Sequence[Value]],
        if_false: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """An If. With a constant condition, only the branch that is taken is built."""
        return subgraphs.cond(self, condition, if_true, if_false)

    def loop(
        self,
        body: subgraphs.LoopBody,
        state: Sequence[Value],
        *,
        count: Value | None = None,
        condition: Value | None = None,
    ) -> list[Value]:
        """A Loop that runs `count` times, or while its condition holds, or both.

        `body(round, *state)` gives the next condition (None for true), the next state, and then any values
        to stack over the rounds. The result is the last state, and then those stacks. `body` is called
        again, with vaguer shapes, until the state's shapes hold in every round.
        """
        return subgraphs.loop(self, body, state, count, condition)

    def inline(self, graph: Graph, inputs: Sequence[Value] = ()) -> list[Value]:
        """Add a copy of the nodes of `graph`, and give its outputs."""
        return subgraphs.inline(self, graph, dict(zip(graph.inputs, inputs)))
