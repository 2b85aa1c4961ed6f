"""The elements of small integer tensors, followed symbolically through shape arithmetic."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flow2onnx.builder.numpy_kernels import MOVES
from flow2onnx.ir import Node, Value, dims
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import BOOL, INT32, INT64, Array

_MOST_ELEMENTS = 64
_TRACKED = frozenset({INT64, INT32, BOOL})


def content_of(value: Value) -> Array | None:
    """An object array with a Dim for each element that is known and None for the others.

    None if the value is no small integer or boolean tensor.
    """
    if value.content is not None:
        return value.content
    shape = value.static_shape
    if value.dtype not in _TRACKED or shape is None or math.prod(shape) > _MOST_ELEMENTS:
        return None
    return value.array().astype(object) if value.is_const else np.full(shape, None, object)


def elements(value: Value) -> list[Dim | None] | None:
    """`content_of`, flattened."""
    content = content_of(value)
    return None if content is None else list(content.flat)


def infer_contents(node: Node) -> list[Array] | None:
    """The content of each output, where something is known of it."""
    op, shape = node.op, node.output.static_shape if node.output.dtype in _TRACKED else None
    if shape is None or math.prod(shape) > _MOST_ELEMENTS:
        return None
    if op in ("Shape", "Size"):
        if (source := node[0].known_shape) is None:
            return None
        span = source[node.attrs.get("start") : node.attrs.get("end")]
        return [_objects(span if op == "Shape" else dims.product(span))]
    if op not in MOVES and op not in _ELEMENTWISE and op not in _REDUCTIONS:
        return None
    if not any(value.content is not None or value.is_const for value in node.operands):
        return None
    data = node.operands[:1] if op != "Concat" and op not in _ELEMENTWISE else node.operands
    contents = [content_of(value) for value in data]
    parameters = node.inputs[len(data) :]
    if any(c is None for c in contents) or not all(v is None or v.is_const for v in parameters):
        return None
    if op in _ELEMENTWISE:
        function = functools.partial(_ELEMENTWISE[op], **node.attrs)
        if op != "Where":
            function = functools.partial(_if_all_known, function)
        result = np.frompyfunc(function, len(contents), 1)(*contents)
    elif op in _REDUCTIONS:
        combine = np.frompyfunc(functools.partial(_if_all_known, _REDUCTIONS[op]), 2, 1)
        result = _objects(contents[0])
        if not result.size:
            return None
        for axis in node.attrs.get("axes", range(result.ndim)):
            result = combine.reduce(result, axis, keepdims=True)
        result = result.reshape(shape)
    else:
        try:
            result = MOVES[op](*contents, *(v and v.const for v in parameters), **node.attrs)
        except (IndexError, ValueError, TypeError, NotImplementedError):
            return None  # the op fails at run time too, or has a form that we do not follow
    results = [_objects(part) for part in (result if op == "Split" else [result])]
    if node.output.dtype == INT32 and any(
        isinstance(e, int) and not -(2**31) <= e < 2**31 for e in results[0].flat
    ):
        return None
    return results


def _objects(items: Any) -> Array:
    return np.array(items, object)


def _if_all_known(function: Callable[..., Any], *operands: Any) -> Any:
    return None if any(operand is None for operand in operands) else function(*operands)


def _truncating_divide(a: Dim, b: Dim) -> Dim | None:
    if b == 0:
        return None
    if (exact := dims.divide_exactly(a, b)) is not None:
        return exact
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    return a // b if min(dims.bounds(a)[0], dims.bounds(b)[0]) >= 0 else dims.opaque("trunc", a, b)


def _modulo(a: Dim, b: Dim, fmod: int = 0) -> Dim | None:
    quotient = _truncating_divide(a, b) if fmod or b == 0 else a // b
    return None if quotient is None else a - b * quotient


def _less(a: Dim, b: Dim) -> bool | None:
    low, high = dims.bounds(a - b)
    return high < 0 if high < 0 or low >= 0 else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return a == b if a == b or _less(a, b) or _less(b, a) else None


def _where(condition: bool | None, a: Dim | None, b: Dim | None) -> Dim | None:
    if condition is None:
        return a if a == b else None
    return a if condition else b


def _cast(a: Dim, to: np.dtype[Any], **_: Any) -> Dim | None:
    if to == BOOL:
        return None if (is_zero := _equal(a, 0)) is None else not is_zero
    return a + 0


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: dims.maximum(a, -a),
    "Add": operator.add,
    "And": operator.and_,
    "Cast": _cast,
    "Div": _truncating_divide,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "Max": lambda *operands: functools.reduce(dims.maximum, operands),
    "Min": lambda *operands: functools.reduce(dims.minimum, operands),
    "Mod": _modulo,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Where": _where,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"ReduceProd": operator.mul, "ReduceSum": operator.add}
