"""Activations that TensorFlow spells out become one node."""

import math
from itertools import permutations

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.optimizer.fusions.polynomial import Powers, ancestors, expand, is_formula, producers
from flow2onnx.rewrite import NoMatch, Rewritten, Rules
from flow2onnx.rewrite.patterns import behind_transposes, ranks_known, scalar, sole

fuse_activations = Rules()
spell_out_gates = Rules()

_ROOT_HALF, _SLOPE = math.sqrt(0.5), math.sqrt(2 / math.pi)
# Gelu's three formulas. Each entry has f's argument by powers of x, and the result by powers of (x, f).
#   0.5 x (1 + Erf(x / sqrt(2)))
#   0.5 x Erfc(-x / sqrt(2))
#   0.5 x (1 + Tanh(sqrt(2 / pi) (x + 0.044715 x^3)))
_GELUS: dict[str, tuple[dict[Powers, float], dict[Powers, float]]] = {
    "Erf": ({(1,): _ROOT_HALF}, {(1, 0): 0.5, (1, 1): 0.5}),
    "Erfc": ({(1,): -_ROOT_HALF}, {(1, 1): 0.5}),
    "Tanh": ({(1,): _SLOPE, (3,): _SLOPE * 0.044715}, {(1, 0): 0.5, (1, 1): 0.5}),
}


def _tolerance(node: Node) -> float | None:
    """How far a constant may be from the formula's: the rounding of the type. None for other types."""
    return {FLOAT32: 2e-6, FLOAT16: 2e-3}.get(node.output.dtype) if ranks_known(node) else None


@fuse_activations.rule("Mul", "Div")
def gelu(b: Builder, node: Node) -> Rewritten:
    """Any of the formulas above, however it is multiplied out  ->  Gelu(x)"""
    if (tolerance := _tolerance(node)) is None:
        return None
    declined = None
    for function in producers(node, 4, *_GELUS):
        argument, result = _GELUS[function.op]
        for x in (value for value in ancestors(function, 6) if value.known_shape == node.output.shape):
            inner = expand(function[0], x) or {}
            outer = expand(node.output, x, function.output) if inner.keys() == argument.keys() else None
            if is_formula(inner, argument, tolerance) and is_formula(outer, result, tolerance):
                return b.op("Gelu", x, approximate="tanh" if function.op == "Tanh" else None)
            if outer and outer.keys() == result.keys():
                declined = NoMatch(f"the constants around {function.op} are not Gelu's, to {tolerance:g}")
    return declined


@fuse_activations.rule("Mul", "Div")
def hard_sigmoid_or_swish(b: Builder, node: Node) -> Value | None:
    """Clip(x + 3, 0, 6) / 6  ->  HardSigmoid(x), and that times x  ->  HardSwish(x)"""
    if (tolerance := _tolerance(node)) is None:
        return None
    for gate in producers(node, 2, "Clip", "HardSigmoid"):
        x, scale = _gate_input(gate), 1 / 6 if gate.op == "Clip" else 1.0
        if x is None or x.known_shape != node.output.shape:
            continue
        result = expand(node.output, x, gate.output)
        is_swish = is_formula(result, {(1, 1): scale}, tolerance)
        if is_swish and b.supports("HardSwish"):
            return b.op("HardSwish", x)
        if gate.op == "Clip" and (is_swish or is_formula(result, {(0, 1): scale}, tolerance)):
            sigmoid = b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            return x * sigmoid if is_swish else sigmoid
    return None


def _gate_input(gate: Node) -> Value | None:
    """The x of Clip(x + 3, 0, 6), or of HardSigmoid(x, alpha=1/6, beta=1/2)."""
    if gate.op == "HardSigmoid":
        has_slope = math.isclose(gate.attrs.get("alpha", 0), 1 / 6, rel_tol=2e-6)
        return gate[0] if has_slope and gate.attrs.get("beta", 0.5) == 0.5 else None
    shifted = gate[0].made_by("Add")
    x = next(ancestors(shifted, 1), None) if shifted and _limits(gate) == (gate[0], 0, 6) else None
    return x if x and is_formula(expand(gate[0], x), {(0,): 3, (1,): 1}) else None


@spell_out_gates.rule("Mul")
def gate_of_another_tensor(b: Builder, node: Node) -> Value | None:
    """x * HardSigmoid(y, alpha=1/6)  ->  x * Clip(y / 6 + 1 / 2, 0, 1), whose arithmetic folds into y's layer

    OpenCV takes the first for HardSwish(y), and so gets MobileNetV3's squeeze-and-excite wrong.
    """
    for x, other in permutations(node.operands):
        gate = sole(other, "HardSigmoid")
        if gate and _gate_input(gate) not in (None, x) and ranks_known(gate):
            if behind_transposes(gate[0])[0].made_by("Conv", "Gemm") and x.dtype == FLOAT32:
                return x * b.op("Clip", gate[0] * (1 / 6) + 0.5, 0, 1)
    return None


@fuse_activations.rule("Add", "Sub")
def parametric_relu(b: Builder, node: Node) -> Value | None:
    """Relu(x) - slope * Relu(-x)  ->  PRelu(x, slope), or LeakyRelu for a single slope"""
    for above, below in permutations(producers(node, 2, "Relu"), 2) if _tolerance(node) else ():
        x, negated = above[0], below[0].made_by("Neg")
        if negated is None or negated[0] is not x or x.known_shape != node.output.shape:
            continue
        terms = expand(node.output, above.output, below.output)
        if terms and terms.keys() == {(1, 0), (0, 1)} and (terms[1, 0] == 1).all():
            slope = -terms[0, 1]
            if slope.size == 1:
                return b.op("LeakyRelu", x, alpha=slope.item())
            return b.op("PRelu", x, slope.astype(x.dtype))
    return None


@fuse_activations.rule("Max")
def leaky_relu(b: Builder, node: Node) -> Value | None:
    """Max(x, slope * x)  ->  LeakyRelu(x), for 0 < slope < 1"""
    for x, other in permutations(node.operands) if len(node.inputs) == 2 and _tolerance(node) else ():
        scaled = other.made_by("Mul")
        if scaled and x in scaled.operands and x.shape == node.output.shape:
            slope = scalar(scaled[scaled[0] is x])
            if slope is not None and 0 < slope < 1:
                return b.op("LeakyRelu", x, alpha=slope)
    return None


@fuse_activations.rule("Min", "Max", "Clip")
def clip(b: Builder, node: Node) -> Value | None:
    """Min(Max(x, low), high)  ->  Clip(x, low, high), in either order, and with Relu or Clip for a limit"""
    limits = _limits(node)
    inner = limits and sole(limits[0], "Min", "Max", "Relu", "Clip")
    before = inner and _limits(inner)
    if not limits or not before or _tolerance(node) is None:
        return None
    x, low, high = before[0], max(limits[1], before[1]), min(limits[2], before[2])
    is_sound = -math.inf < low <= high < math.inf and x.known_shape == node.output.shape
    return b.op("Clip", x, low, high) if is_sound else None


def _limits(node: Node) -> tuple[Value, float, float] | None:
    if node.op == "Relu":
        return node[0], 0, math.inf
    if node.op == "Clip":
        low, high = scalar(node.optional(1)), scalar(node.optional(2))
        return None if low is None or high is None else (node[0], low, high)
    for x, other in (node.operands, node.operands[::-1]) if len(node.inputs) == 2 else ():
        if (limit := scalar(other)) is not None:
            return (x, limit, math.inf) if node.op == "Max" else (x, -math.inf, limit)
    return None
