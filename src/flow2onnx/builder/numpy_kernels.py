"""NumPy versions of the ops that weights and shape arithmetic go through. Moves return views."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flow2onnx.ir.dtypes import Array, DType


def slice_index(size: int, start: int, end: int, step: int) -> slice:
    """ONNX's slice as Python's. They differ where a backward slice starts before the first element."""
    return slice(max(start, -size) if step < 0 else start, end, step)


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[i])
        index[axis] = slice_index(x.shape[axis], int(starts[i]), int(ends[i]), step)
    return x[tuple(index)]


def _reshape(x: Array, target: Array, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[i] if dim == 0 and not allowzero else dim for i, dim in enumerate(target)])


def _cast(x: Array, to: DType, **options: Any) -> Array:
    if options or not {x.dtype.kind, to.kind} <= set("biuf"):
        raise NotImplementedError
    return x.astype(to)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind not in "iu" else (a - _modulo(a, b, fmod=1)) // b


def _modulo(a: Array, b: Array, fmod: int = 0) -> Any:
    if a.dtype.kind in "iu" and not b.all():
        raise ZeroDivisionError
    return np.fmod(a, b) if fmod else a % b


def _split(x: Array, *, split: tuple[int, ...], axis: int) -> list[Array]:
    return np.split(x, np.cumsum(split)[:-1], axis)


def _pad(
    x: Array, pads: Array, value: Array | None = None, axes: None = None, mode: str = "constant"
) -> Array:
    if mode != "constant" or axes is not None or (pads < 0).any() or x.ndim == 0:
        raise NotImplementedError
    fill = np.array(0 if value is None else value.item(), x.dtype)  # among dims, it must stay a plain int
    return np.pad(x, pads.reshape(2, -1).T, constant_values=fill)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, axes=None, keepdims=1: function(x, axis=axes, keepdims=bool(keepdims))


# These only move the elements of their first input (Concat: of all), so they work on symbols too.
MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Gather": lambda x, indices, axis: np.take(x, indices, axis),
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, *, axes=None: x.squeeze(axes),
    "Tile": np.tile,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, *, axes: np.expand_dims(x, axes),
}

KERNELS: dict[str, Callable[..., Any]] = MOVES | {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cast": _cast,
    "Ceil": np.ceil,
    "ConstantOfShape": lambda shape, value=0: np.full(shape, np.ravel(value)[0]),
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mod": _modulo,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}
