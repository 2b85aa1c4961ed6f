"""Activations that TensorFlow spells out become one node."""

import math
from itertools import permutations

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32
from flow2onnx.optimizer.fusions.polynomial import ancestors, expand, is_formula
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, scalar, sole

fuse_activations = Rules()

_ROOT_HALF, _SLOPE = math.sqrt(0.5), math.sqrt(2 / math.pi)
# Per function f: its argument as a polynomial of x, and Gelu as one of x and f.
_GELUS: dict[str, tuple[dict[tuple[int, ...], float], dict[tuple[int, ...], float]]] = {
    "Erf": ({(1,): _ROOT_HALF}, {(1, 0): 0.5, (1, 1): 0.5}),
    "Erfc": ({(1,): -_ROOT_HALF}, {(1, 1): 0.5}),
    "Tanh": ({(1,): _SLOPE, (3,): _SLOPE * 0.044715}, {(1, 0): 0.5, (1, 1): 0.5}),
}


def _tolerance(node: Node) -> float | None:
    """How far a constant may be from the formula's: the rounding of the type. None for other types."""
    return {FLOAT32: 2e-6, FLOAT16: 2e-3}.get(node.output.dtype) if ranks_known(node) else None


@fuse_activations.rule("Mul", "Div")
def _gelu(b: Builder, node: Node) -> Value | None:
    if (tolerance := _tolerance(node)) is None:
        return None
    for function in filter(None, (value.made_by(*_GELUS) for value in ancestors(node, 4))):
        argument, result = _GELUS[function.op]
        for x in ancestors(function, 6):
            if (
                x.known_shape == node.output.shape
                and is_formula(expand(function[0], x), argument, tolerance)
                and is_formula(expand(node.output, x, function.output), result, tolerance)
            ):
                return b.op("Gelu", x, approximate="tanh" if function.op == "Tanh" else None)
    return None


@fuse_activations.rule("Mul", "Div")
def _hard_sigmoid_or_swish(b: Builder, node: Node) -> Value | None:
    """Clip(x + 3, 0, 6) / 6, and that times x."""
    if (tolerance := _tolerance(node)) is None:
        return None
    for gate in filter(None, (value.made_by("Clip", "HardSigmoid") for value in ancestors(node, 2))):
        if gate.op == "HardSigmoid":
            x, scale = gate[0], 1.0
            if gate.attrs.get("beta", 0.5) != 0.5 or not math.isclose(
                gate.attrs.get("alpha", 0), 1 / 6, rel_tol=2e-6
            ):
                continue
        else:
            shifted = gate[0].made_by("Add")
            if shifted is None or [scalar(gate.optional(i)) for i in (1, 2)] != [0, 6]:
                continue
            x, scale = next(ancestors(shifted, 1), shifted[0]), 1 / 6
            if not is_formula(expand(gate[0], x), {(0,): 3, (1,): 1}):
                continue
        result = expand(node.output, x, gate.output) if x.known_shape == node.output.shape else None
        is_swish = is_formula(result, {(1, 1): scale}, tolerance)
        if is_swish and b.supports("HardSwish"):
            return b.op("HardSwish", x)
        if gate.op == "Clip" and (is_swish or is_formula(result, {(0, 1): scale}, tolerance)):
            sigmoid = b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            return x * sigmoid if is_swish else sigmoid
    return None


@fuse_activations.rule("Add", "Sub")
def _parametric_relu(b: Builder, node: Node) -> Value | None:
    """Relu(x) - slope * Relu(-x)"""
    rectifiers = [relu for value in ancestors(node, 2) if (relu := value.made_by("Relu"))]
    for above, below in permutations(rectifiers, 2) if _tolerance(node) else ():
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
def _leaky_relu(b: Builder, node: Node) -> Value | None:
    """Max(x, slope * x)"""
    for x, other in permutations(node.operands) if len(node.inputs) == 2 and _tolerance(node) else ():
        scaled = other.made_by("Mul")
        if scaled and x in scaled.operands and x.shape == node.output.shape:
            slope = scalar(scaled[scaled[0] is x])
            if slope is not None and 0 < slope < 1:
                return b.op("LeakyRelu", x, alpha=slope)
    return None


@fuse_activations.rule("Min", "Max", "Clip")
def _clip(b: Builder, node: Node) -> Value | None:
    """A lower and then an upper limit, or the other way round."""
    limits = _limits(node)
    inner = limits and sole(limits[0], "Min", "Max", "Relu", "Clip")
    before = inner and _limits(inner)
    if not limits or not before or _tolerance(node) is None:
        return None
    x, low, high = before[0], max(limits[1], before[1]), min(limits[2], before[2])
    is_sound = (
        math.isfinite(low) and math.isfinite(high) and low <= high and x.known_shape == node.output.shape
    )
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
