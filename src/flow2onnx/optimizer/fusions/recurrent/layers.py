"""The ONNX node for a cell.

`sequence_lens` can skip only the last steps of a row, and a mask may skip any. So the steps that count
are moved to the front of their row, and the results are moved back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT32, INT64, Array
from flow2onnx.optimizer.fusions.recurrent.cells import Cell
from flow2onnx.optimizer.fusions.recurrent.linear import width
from flow2onnx.rewrite.patterns import scalar

Deferred = Callable[[], Value]  # builds its nodes when it is called


@dataclass
class Layer:
    """Nothing is built until a result is asked for. Sequences are [steps, batch, features]."""

    b: Builder
    cell: Cell
    inputs: Sequence[Deferred]
    mask: Deferred | None
    initial: Sequence[Value]
    is_backward: bool

    def steps(self) -> Value:
        """The hidden state after each step, or after the latest that counted. Before the first, anything."""
        y = self.b.squeeze(self._outputs[0], [1])
        return self._by_step(y, self._positions) if self.mask else y

    def held_steps(self, initial: Value) -> Value:
        """The same with a mask, but `initial` before the first step that counts."""
        has_begun = self._positions < self._lengths if self.is_backward else self._positions > -1
        return self.b.where(has_begun, self.steps(), initial)

    def last(self, index: int) -> Value:
        """A state after the last step. Without any step, onnxruntime gives zeros."""
        return self.b.squeeze(self._outputs[1 + index], [0])

    def held_last(self, index: int, initial: Value) -> Value:
        if scalar(initial) == 0:
            return self.last(index)
        has_run = (self._lengths if self.mask else self.b.dim(self._x, 0)) > 0
        is_sure = has_run.is_const and has_run.array().all()
        return self.last(index) if is_sure else self.b.where(has_run, self.last(index), initial)

    @cached_property
    def _x(self) -> Value:
        x = self.b.concat([sequence() for sequence in self.inputs], 2)
        # A stateful layer's state has a fixed batch, against which one row of input broadcasts.
        sizes = (state.shape[0] for state in self.initial if state.rank == 2)
        batch = next((size for size in sizes if isinstance(size, int) and size > 1), x.shape[1])
        if isinstance(batch, int) and batch != x.shape[1]:
            return self.b.assume(self.b.expand(x, [1, batch, 1]), [x.shape[0], batch, x.shape[2]])
        return x

    @cached_property
    def _counted(self) -> Value:
        """1 for each step that counts, as [steps, batch, 1]."""
        assert self.mask is not None
        b, flags = self.b, self.mask()
        if flags.shape[1] != self._x.shape[1]:
            flags = b.expand(flags, [b.dim(self._x, 1), 1])
        return b.cast(flags, INT64)

    @cached_property
    def _lengths(self) -> Value:
        return self.b.reduce("Sum", self._counted, [0])

    @cached_property
    def _positions(self) -> Value:
        if self.is_backward:
            return self.b.op("CumSum", self._counted, 0, exclusive=1)
        return self.b.op("CumSum", self._counted, 0) - 1

    def _by_step(self, x: Value, steps: Value) -> Value:
        return self.b.assume(
            self.b.op("GatherElements", x, self.b.expand(steps, self.b.shape(x)), axis=0), x.shape
        )

    @cached_property
    def _outputs(self) -> list[Value]:
        b, cell, x, lengths = self.b, self.cell, self._x, None
        if self.mask:
            x = self._by_step(x, b.ops("TopK", 2, self._counted, b.vector([b.dim(x, 0)]), axis=0)[1])
            lengths = b.cast(b.squeeze(self._lengths, [1]), INT32)
        alphas, betas = ([n for a in cell.activations if (n := a[i]) is not None] or None for i in (1, 2))
        return b.ops(
            cell.op,
            1 + len(cell.states),
            x,
            *(
                b.const(array[None].astype(x.dtype)) if array is not None else None
                for array in _weights(cell)
            ),
            lengths,
            *map(self._initial_state, self.initial),
            hidden_size=width(cell.states[0]),
            direction="reverse" if self.is_backward else None,
            activations=[activation.name for activation in cell.activations],
            activation_alpha=alphas,
            activation_beta=betas,
            **cell.attrs,
        )

    def _initial_state(self, state: Value) -> Value | None:
        if scalar(state) == 0:
            return None
        b, (_, batch, _) = self.b, self._x.shape
        if state.shape[0] == batch:
            return b.unsqueeze(state, [0])
        return b.assume(b.expand(state, [1, b.dim(self._x, 1), 1]), [1, batch, state.shape[1]])


def _weights(cell: Cell) -> tuple[Array, Array, Array | None]:
    def matrix(values: Sequence[Value]) -> Array:
        zeros = [np.zeros((width(value) or 0, len(cell.gates[0].bias)), np.float32) for value in values]
        return np.block(
            [[gate.terms.get(v, zero).T for v, zero in zip(values, zeros)] for gate in cell.gates]
        )

    outer = np.concatenate([gate.bias for gate in cell.gates])
    inner = np.zeros_like(outer)
    if cell.inner_bias is not None:
        inner[-len(cell.inner_bias) :] = cell.inner_bias
    bias = np.concatenate([outer, inner])
    return matrix(cell.inputs), matrix(cell.states[:1]), bias if bias.any() else None
