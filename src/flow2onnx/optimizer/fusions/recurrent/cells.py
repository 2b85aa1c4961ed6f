"""Proving that the update of a loop's state is the formula of one of ONNX's recurrent ops."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, Array
from flow2onnx.optimizer.fusions.polynomial import ancestors, expand, is_formula
from flow2onnx.optimizer.fusions.recurrent.linear import Linear, as_columns, linear, width
from flow2onnx.rewrite.patterns import scalar

# With the defaults of their parameters.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softsign", "Tanh")},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
}
# Of the state, the update gate and the candidate.
_KEEPS_BY_GATE: dict[tuple[int, ...], float] = {(1, 1, 0): 1, (0, 0, 1): 1, (0, 1, 1): -1}
_TAKES_BY_GATE: dict[tuple[int, ...], float] = {(1, 0, 0): 1, (1, 1, 0): -1, (0, 1, 1): 1}


class Activation(NamedTuple):
    name: str
    alpha: float | None = None
    beta: float | None = None


class Mask(NamedTuple):
    """A row takes the step where its flag has the value `when`."""

    flags: Value
    when: bool


class Update(NamedTuple):
    """The next value of a state: `fresh`, or with a mask, the old one in the rows that skip the step."""

    fresh: Value
    mask: Mask | None


@dataclass
class Cell:
    op: str
    states: list[Value]  # the body's inputs: the hidden state, and an LSTM's cell state
    gates: list[Linear]  # in ONNX's order
    activations: list[Activation]
    attrs: dict[str, Any] = field(default_factory=dict)
    inner_bias: Array | None = None  # of a GRU's candidate, which the reset gate scales

    @property
    def inputs(self) -> list[Value]:
        return list({value: None for gate in self.gates for value in gate.without(self.states[0]).terms})


def row_flags(condition: Value) -> Value | None:
    """The column that `condition` repeats."""
    while width(condition) != 1 and (node := condition.made_by("Tile", "Expand")):
        if node.op == "Tile" and not (node[1].is_const and node[1].ints()[0] == 1):
            return None
        condition = node[0]
    return condition if width(condition) == 1 else None


def update_of(state: Value, after: Value) -> Update:
    node = after.made_by("Where")
    if node and state in node.operands[1:] and (flags := row_flags(node[0])):
        when = node[2] is state
        return Update(node[1 if when else 2], Mask(flags, when))
    return Update(after, None)


def cells_of(h: Value, updates: Mapping[Value, Update]) -> Iterator[Cell]:
    """The ways to read the update of `h` as a cell. What they take for inputs may still be other state."""
    is_weighted = any(node.op in ("Gemm", "MatMul", "Concat") for node in h.consumers)
    if is_weighted and h.dtype in (FLOAT32, FLOAT16) and width(h):
        for cell in (*_lstms(h, updates), *_grus(h, updates[h].fresh), *_simple(h, updates[h].fresh)):
            sizes = {len(gate.bias) for gate in cell.gates} | {width(state) for state in cell.states}
            if sizes == {width(h)} and cell.inputs and any(h in gate.terms for gate in cell.gates):
                yield cell


def _activation(value: Value) -> tuple[Activation, Value]:
    """What gives `value`, and of what."""
    if node := value.made_by(*_ACTIVATIONS):
        return Activation(node.op, **_ACTIVATIONS[node.op] | node.attrs), node[0]
    if (node := value.made_by("Clip")) and [scalar(node.optional(i)) for i in (1, 2)] == [0, 1]:
        for x in reversed(list(ancestors(node, 3))):
            line = expand(node[0], x) or {}
            if {(1,)} <= line.keys() <= {(0,), (1,)} and all(factor.size == 1 for factor in line.values()):
                return Activation("HardSigmoid", line[1,].item(), line[0,].item() if (0,) in line else 0.0), x
    return Activation("Affine", 1.0, 0.0), value


def _gates(*values: Value) -> tuple[Activation, list[Linear]] | None:
    """The activation that all share, and its arguments."""
    activations, forms = set(), []
    for value in values:
        whole, chosen = as_columns(value)  # several gates may be activated before they are split
        activation, argument = _activation(whole)
        if (form := linear(argument)) is None:
            return None
        activations.add(activation)
        forms.append(form.columns(chosen))
    return (activations.pop(), forms) if len(activations) == 1 else None


def _operands(value: Value, op: str) -> list[tuple[Value, Value]]:
    """In both orders."""
    node = value.made_by(op)
    return [(node[0], node[1]), (node[1], node[0])] if node else []


def _lstms(h: Value, updates: Mapping[Value, Update]) -> Iterator[Cell]:
    """c = f * c + i * g; h = o * activation(c)"""
    for o, squashed in _operands(updates[h].fresh, "Mul"):
        squash, after = _activation(squashed)
        for c in (state for state, update in updates.items() if update == (after, updates[h].mask)):
            for kept, added in _operands(after, "Add"):
                forgets = [f for f, other in _operands(kept, "Mul") if other is c]
                for i, g in _operands(added, "Mul") if forgets else ():
                    if (gates := _gates(i, o, forgets[0])) and (candidate := _gates(g)):
                        yield Cell("LSTM", [h, c], gates[1] + candidate[1], [gates[0], candidate[0], squash])


def _grus(h: Value, after: Value) -> Iterator[Cell]:
    """h = z * h + (1 - z) * n, where a gate r scales the share of h in n before or after its weights."""
    node = after.made_by("Add", "Sub")
    for z, n in permutations(dict.fromkeys(v for v in ancestors(node, 3) if v is not h) if node else (), 2):
        activation = _activation(as_columns(z)[0])[0]
        polynomial = expand(after, h, z, n) if activation.name != "Affine" else None
        is_inverted = activation.name == "Sigmoid" and is_formula(polynomial, _TAKES_BY_GATE, 0)
        candidate = _gates(n) if is_inverted or is_formula(polynomial, _KEEPS_BY_GATE, 0) else None
        if candidate is None or h in (form := candidate[1][0]).terms:
            continue
        for product, weights in form.terms.items():
            for r, share in _operands(product, "Mul"):
                inner = Linear({h: weights}, np.zeros_like(form.bias)) if share is h else linear(share)
                is_reset = share is h or np.array_equal(weights, np.eye(len(weights)))
                if is_reset and inner and inner.terms.keys() == {h} and (gates := _gates(z, r)):
                    update, reset = gates[1]
                    whole = Linear(form.without(product).terms | inner.terms, form.bias)
                    forms = [update.scaled(-1) if is_inverted else update, reset, whole]
                    attrs = {"linear_before_reset": int(share is not h)}
                    yield Cell("GRU", [h], forms, [activation, candidate[0]], attrs, inner.bias)


def _simple(h: Value, after: Value) -> Iterator[Cell]:
    if gate := _gates(after):
        yield Cell("RNN", [h], gate[1], [gate[0]])
