"""Sizes as values, in the plainest arithmetic on the inputs' shapes, which a runtime can follow too."""

import functools
import operator

from flow2onnx.builder import Builder
from flow2onnx.ir import Value, dims
from flow2onnx.ir.dims import Atom, Dim
from flow2onnx.ir.dtypes import INT64


class _Inexpressible(Exception):
    pass


def size_value(b: Builder, dim: Dim | None) -> Value | None:
    """`dim` as an int64 scalar. None unless it follows from the inputs' shapes by +, *, /, Min and Max."""
    if dim is None or dims.is_anonymous(dim):
        return None
    try:
        return _polynomial(b, _without_negative_floors(dim))
    except _Inexpressible:
        return None


def positions(b: Builder, count: Value, axis: int, rank: int) -> Value:
    """0, 1, ... below `count`, along one axis of a tensor of `rank` dims."""
    return b.unsqueeze(b.range(count), range(1, rank - axis))


def flipped(b: Builder, x: Value, axis: int) -> Value:
    size = b.dim(x, axis)
    return b.gather(x, size - 1 - b.range(size), axis)


def _without_negative_floors(dim: Dim) -> Dim:
    """Div rounds towards zero, so floor((p - n) / d) must become floor((p + (d - 1) * n) / d) - n."""
    if isinstance(dim, int):
        return dim
    terms = (factor * dims.product(map(_rounded_up, atoms)) for atoms, factor in dim.terms.items())
    return functools.reduce(operator.add, terms)


def _rounded_up(atom: Atom) -> Dim:
    if atom.kind != "floor":
        return atom.as_dim()
    top, bottom = _without_negative_floors(atom.operands[0]), atom.operands[1]
    if isinstance(top, int) or not isinstance(bottom, int):
        raise _Inexpressible
    negative: Dim = 0
    for atoms, factor in top.terms.items():
        negative = negative + max(-factor, 0) * dims.product(each.as_dim() for each in atoms)
    return (top + bottom * negative) // bottom - negative


def _polynomial(b: Builder, dim: Dim) -> Value:
    if isinstance(dim, int):
        return b.const(dim, INT64)
    terms = []
    for atoms, factor in dim.terms.items():
        factors = [_atom(b, atom) for atom in atoms]
        factors += [b.const(factor, INT64)] if factor != 1 or not atoms else []
        terms.append(functools.reduce(operator.mul, factors))
    return functools.reduce(operator.add, terms)


def _atom(b: Builder, atom: Atom) -> Value:
    if atom.kind == "symbol":
        for value in b.model.graph.inputs:
            if atom.as_dim() in (value.known_shape or ()):
                return b.dim(value, value.shape.index(atom.as_dim()))
    if atom.kind == "floor" and dims.bounds(atom.operands[0])[0] >= 0:
        return _polynomial(b, atom.operands[0]) / _polynomial(b, atom.operands[1])
    if atom.kind in ("max", "min"):
        operands = [_polynomial(b, _without_negative_floors(operand)) for operand in atom.operands]
        return b.op(atom.kind.title(), *operands)
    raise _Inexpressible
