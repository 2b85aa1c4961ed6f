"""Computing for all rounds at once what a Loop's body computes for one. If all is found, the Loop goes."""

from functools import cache, partial

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.builder.shape_values import elements
from flow2onnx.ir import Graph, Node, Value, dims
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import INT32, INT64
from flow2onnx.ir.liveness import FIRST_STATE
from flow2onnx.optimizer.fusions.recurrent.cells import Cell, Mask, cells_of, row_flags, update_of
from flow2onnx.optimizer.fusions.recurrent.directions import flipped, is_flipped
from flow2onnx.optimizer.fusions.recurrent.layers import Deferred, Layer
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import ranks_known, scalar

replace_loops = Rules()

_DEEPEST = 12


@replace_loops.rule("Loop")
def recurrent_layer(b: Builder, node: Node) -> Rewritten:
    """Loop(h = cell(x[round], h))  ->  LSTM(x), GRU(x) or RNN(x)"""
    body: Graph = node.attrs["body"]
    count, condition = node.optional(0), node.optional(1)
    is_counted = count is not None and count.known_shape == () and body.sink[0] is body.inputs[1]
    is_counted &= not condition or bool(condition.is_const and condition.item())
    if not is_counted or not ranks_known(*(inner for inner in body.nodes if inner.graph is body)):
        return None
    rounds = _Rounds(b, node, body)
    if not rounds.find_layers():
        return NoMatch("the cell is no LSTM, GRU or simple RNN of ONNX's") if rounds.has_weights() else None
    if not rounds.runs_unless_empty(node[0]):
        return NoMatch("the loop may run no steps, on which onnxruntime's GRU crashes")
    results = {k: rounds.result(k) for k, output in enumerate(node.outputs) if output.consumers}
    if not all(results.values()):
        return NoMatch("the loop has a result that ONNX's recurrent ops do not give")
    return [build() if (build := results.get(k)) else output for k, output in enumerate(node.outputs)]


class _Rounds:
    """A sequence stacks a value of the body over the rounds: the last first, if the loop reads backward."""

    def __init__(self, b: Builder, loop: Node, body: Graph) -> None:
        self.b, self.body, self.count = b, body, loop[0]
        states = body.inputs[FIRST_STATE:]
        self.initial = dict(zip(states, loop.operands[-len(states) :]))
        self.after = dict(zip(states, body.outputs[1:]))
        self.updates = {state: update_of(state, after) for state, after in self.after.items()}
        self.reads = [
            node
            for node in body.nodes
            if node.graph is body and node.output.made_by("Gather")
            if node[0].graph is not body and self._is_round(node[1])
        ]
        self.is_backward = any(is_flipped(read[0], read.attrs["axis"]) for read in self.reads)
        # For the fresh value of a cell's state: the layer, the index among its states, and its mask.
        self.layers: dict[Value, tuple[Layer, int, Mask | None]] = {}
        self.sequence = cache(self._sequence)

    def has_weights(self) -> bool:
        return any(user.op in ("Gemm", "MatMul") for state in self.updates for user in state.consumers)

    def runs_unless_empty(self, count: Value) -> bool:
        """Whether the loop has at least one round, unless its input is empty."""
        known = _known(count)
        if any(read[0].shape[read.attrs["axis"]] == known for read in self.reads):
            return known != 0
        if known is not None and dims.bounds(known)[0] >= 1:
            return True
        node = count.made_by("Cast", "Max", "Min")
        combine = any if node and node.op == "Max" else all
        return node is not None and combine(map(self.runs_unless_empty, node.operands))

    def find_layers(self) -> bool:
        """One cell may feed another, so go on for as long as any is added."""
        cells = {state: list(cells_of(state, self.updates)) for state in self.updates}
        while found := next((h for h in cells if any(map(self._add_layer, cells[h]))), None):
            del cells[found]
            self.sequence.cache_clear()
        return bool(self.layers)

    def _add_layer(self, cell: Cell) -> bool:
        mask = self.updates[cell.states[0]].mask
        inputs = [sequence for value in cell.inputs if (sequence := self.sequence(value, mask))]
        flags = mask and self.sequence(mask.flags)
        if len(inputs) < len(cell.inputs) or (mask and not flags):
            return False
        batches = {value.shape[0] for value in cell.inputs}
        if len(batches) > 1 or (1 in batches and any(state.shape[0] != 1 for state in cell.states)):
            return False
        taken = flags and (flags if mask and mask.when else lambda: ~flags())
        initial = [self.initial[state] for state in cell.states]
        layer = Layer(self.b, cell, inputs, taken, initial, self.is_backward)
        self.layers |= {self.updates[state].fresh: (layer, k, mask) for k, state in enumerate(cell.states)}
        return True

    def result(self, index: int) -> Deferred | None:
        """An output of the Loop."""
        if index >= len(self.after):
            sequence = self.sequence(self.body.sink[index + 1])
            return sequence and (lambda: self._in_other_order(sequence()))
        state = self.body.inputs[index + FIRST_STATE]
        initial, (fresh, mask) = self.initial[state], self.updates[state]
        if fresh in self.layers and self.layers[fresh][2] == mask:
            layer, slot, _ = self.layers[fresh]
            return partial(layer.held_last, slot, initial)
        is_blank = scalar(initial) == 0 or 0 in (initial.known_shape or ())
        return self._last(self.after[state]) if is_blank else None

    def _last(self, value: Value) -> Deferred | None:
        b = self.b
        if node := value.made_by("Unsqueeze"):
            inner, axes = self._last(node[0]), node.attrs.get("axes")
            return (lambda: b.unsqueeze(inner(), axes)) if inner and axes else None
        if value in self.layers and self.layers[value][2] is None:
            return partial(self.layers[value][0].last, self.layers[value][1])
        if held := self._held(value):
            return partial(held[0].held_last, *held[1:])
        sequence = self.sequence(value)
        return sequence and (lambda: b.gather(sequence(), 0 if self.is_backward else -1))

    def _held(self, value: Value) -> tuple[Layer, int, Value] | None:
        """If `value` keeps a layer's latest state through masked steps: which, and what it starts as."""
        for state, (fresh, mask) in self.updates.items():
            if self.after[state] is value and mask and fresh in self.layers and self.layers[fresh][2] == mask:
                return *self.layers[fresh][:2], self.initial[state]
        return None

    def _sequence(self, value: Value, under: Mask | None = None, depth: int = _DEEPEST) -> Deferred | None:
        """With `under`, it need be right only for the rows that take the step."""
        b, node = self.b, value.node
        if value in self.layers:
            layer, slot, mask = self.layers[value]
            return layer.steps if slot == 0 and mask in (None, under) else None
        if held := self._held(value):
            return partial(held[0].held_steps, held[2]) if held[1] == 0 else None
        if value is self.body.inputs[0]:
            return lambda: self._in_other_order(b.range(self.count))
        if node is None or node.graph is not self.body or not node.is_known or depth == 0:
            return None
        if node in self.reads:
            return partial(self._read, node)
        if node.op in ("Squeeze", "Unsqueeze") and "axes" in node.attrs:
            inner = self.sequence(node[0], None, depth - 1)
            return inner and (lambda: b.op(node.op, inner(), axes=[axis + 1 for axis in node.attrs["axes"]]))
        return self._elementwise(node, depth - 1) if node.op in op_kinds.ELEMENTWISE else None

    def _elementwise(self, node: Node, depth: int) -> Deferred | None:
        b, operands = self.b, list(node.inputs)
        masks: list[Mask | None] = [None] * len(operands)
        if node.op == "Where" and (flags := row_flags(node[0])):
            if node.output.shape[1:] in (node[1].shape[1:], node[2].shape[1:]):
                operands[0] = flags
            masks[1:] = Mask(flags, True), Mask(flags, False)
        varying = {
            i: self.sequence(value, masks[i], depth)
            for i, value in enumerate(operands)
            if value and value.graph is self.body
        }
        if not varying or not all(varying.values()):
            return None

        def build() -> Value:
            for i, sequence in varying.items():
                assert sequence is not None
                x = sequence()
                operands[i] = b.unsqueeze(x, range(1, node.output.rank + 2 - x.rank))
            return b.op(node.op, *operands, **node.attrs)

        return cache(build)

    def _read(self, node: Node) -> Value:
        b = self.b
        x = b.move_axis(node[0], node.attrs["axis"], 0)
        known = _known(self.count)
        if x.shape[0] == known:
            return self._in_other_order(x)
        # The Loop would fail if there were too few.
        if self.is_backward:
            part = b.slice(flipped(b, x, 0), [-self.count], [b.dim(x, 0)], [0])
        else:
            part = b.slice(x, [0], [self.count], [0])
        return b.assume(part, [known, *x.shape[1:]])

    def _in_other_order(self, x: Value) -> Value:
        """From the order of the rounds to that of the sequences, or back."""
        return flipped(self.b, x, 0) if self.is_backward else x

    def _is_round(self, value: Value) -> bool:
        while value.dtype in (INT32, INT64) and (node := value.made_by("Cast")):
            value = node[0]
        return value is self.body.inputs[0]


def _known(count: Value) -> Dim | None:
    return (elements(count) or [None])[0]
