"""Matching a formula that is always written in the same way.

A template is a name, which stands for the same value wherever it appears; a number, which every element of a
constant must be; or an op and the templates of its operands: `("Div", 1, ("Add", 1, "x"))`.
"""

import math
from typing import TypeAlias

from flow2onnx.ir import Value
from flow2onnx.rewrite.patterns import scalar

Template: TypeAlias = "str | float | tuple[Template, ...]"
Found: TypeAlias = dict[str, Value]

_COMMUTATIVE = ("Add", "Mul")
_ROUNDING = 2e-7  # of a float32 constant


def match(value: Value, template: Template, found: Found | None = None) -> Found | None:
    """The value for each name, or None if `value` is computed in another way."""
    found = found or {}
    if isinstance(template, str):
        return {**found, template: value} if found.get(template, value) is value else None
    if not isinstance(template, tuple):
        number = scalar(value)
        return found if number is not None and math.isclose(number, template, rel_tol=_ROUNDING) else None
    op, *parts = template
    node = value.made_by(str(op))
    if node is None or len(node.operands) != len(parts):
        return None
    for operands in [node.operands, node.operands[::-1]][: 1 + (op in _COMMUTATIVE)]:
        result: Found | None = found
        for operand, part in zip(operands, parts):
            result = None if result is None else match(operand, part, result)
        if result is not None:
            return result
    return None


def sole_variable(value: Value, template: Template) -> Value | None:
    """The "x" of a template, if its constants leave the shape as it is."""
    found = match(value, template)
    return (
        found["x"]
        if found and value.known_shape is not None and found["x"].known_shape == value.shape
        else None
    )
