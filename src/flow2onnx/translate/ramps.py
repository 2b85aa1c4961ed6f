"""Giving evenly spaced points the same last bits as TensorFlow does.

`tf.linspace` multiplies a *step*, such as `length * (1/511)`, by a *ramp*, which is the constant
`[1, 2, ...]`. TensorFlow's graph optimizer multiplies the two constants first, so a point that should be 15
may be 14.999999. That matters where the points are cast to indices, as in KerasHub's non-max suppression.

This pass reorders the product in the same way, whatever numbers the ramp holds. A handler cannot do that,
since it sees only one op. Nor is it left to our optimizer, since the result must not depend on optimizing.
"""

from itertools import zip_longest

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, FLOAT64
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.patterns import ranks_known, sole

_rules = Rules()


def merge_steps_into_ramps(b: Builder) -> None:
    """Reorder each product of a step and a ramp. A graph without one is left exactly as it is."""
    if any(map(_factors, b.model.graph.walk())):
        _rules(b)


@_rules.rule("Mul")
def _step_times_ramp(b: Builder, node: Node) -> Value | None:
    """Multiply the two constants first, where `x * number` is broadcast against a constant tensor.

    (x * number) * ramp  ->  x * (number * ramp)
    """
    if factors := _factors(node):
        x, number, ramp = factors
        return x * (number * ramp)
    return None


def _factors(node: Node) -> tuple[Value, Value, Value] | None:
    """Return x, the number and the ramp, if this node is TensorFlow's product of a step and a ramp."""
    if (node.op, node.origin.op) != ("Mul", "Mul") or node.output.dtype not in (FLOAT32, FLOAT64):
        return None
    step, ramp = _constant_last(node)
    product = sole(step, "Mul")  # TensorFlow leaves a step as it is that other ops read too.
    if product is None or not ramp.is_const or not ranks_known(node):
        return None
    x, number = _constant_last(product)
    sizes = zip_longest(reversed(step.shape), reversed(ramp.shape), fillvalue=1)
    is_broadcast = any(own == 1 and other != 1 for own, other in sizes)
    return (x, number, ramp) if is_broadcast and number.is_const and number.shape == () else None


def _constant_last(product: Node) -> list[Value]:
    return sorted(product.operands, key=lambda operand: operand.is_const)
