"""Symbolic dims: arithmetic on sizes that are known only at run time.

A `Dim` is a plain int, or an `Expr`: a polynomial with integer coefficients over atoms. An `Atom` is a symbol
such as `batch`, or a function that is no polynomial, such as `floor(h/2)` or `max(m,n)`. With `n` a symbol,

    (n + 1) * 4 - 4     is  4*n
    (6 * n) // 3        is  2*n
    (n // 2) // 2       is  floor(n/4)

Every operation brings its result into one normal form, so that `==` can compare dims. That is how the
optimizer proves that a reshape changes nothing although the batch size is unknown. Two dims that compare
equal are equal at every size. Two that compare unequal may still be equal.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

TYPICAL_SIZE = 128  # what a cost estimate assumes of a size that it does not know
_LONGEST_TEXT = 120  # an atom with a longer text is named by a hash
_MOST_TERMS = 64  # a product with more terms is not multiplied out
_LARGEST_COEFFICIENT = 2**40  # bounds are floats, which hold sums of such numbers exactly


class Atom(str):
    """A variable of the polynomials: a symbol, or a function of other dims such as a floor or a maximum.

    An atom is its own text, so atoms with the same text are equal, and they hash and sort as strings do.
    """

    kind: str  # "symbol", or the name of the function: "floor", "max", "min", "broadcast" and so on
    operands: tuple[Dim, ...]  # the arguments of the function; a symbol has none
    low: float  # the atom is never below this
    high: float  # and never above this
    typical: int  # a plausible value, for cost estimates
    anonymous: bool  # whether it depends on something other than the sizes of the model's inputs
    floor_depth: int  # 0 for a symbol, 1 for `floor(n/2)`, 2 for `floor((m + floor(n/2))/3)`

    def as_dim(self) -> Expr:
        """Return the dim that consists of just this atom."""
        return Expr({(self,): 1})


# The coefficient of each term, by the term's sorted atoms. `2*m*n + 3` is {(m, n): 2, (): 3}.
_Terms: TypeAlias = dict[tuple[Atom, ...], int]


class Expr:
    """A dim that is not a plain int. It takes `+`, `-`, `*`, `//` and `%`, with Python's rounding.

    A result in which all atoms cancel is a plain int again.
    """

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __repr__(self) -> str:
        """Spell the polynomial as in `2*m*n-n+3`: its terms in alphabetical order, and the number last."""
        text = ""
        for atoms in sorted(self.terms, key=lambda atoms: (not atoms, atoms)):
            coefficient = self.terms[atoms]
            factors: list[str] = list(atoms)
            if abs(coefficient) != 1 or not atoms:
                factors.insert(0, str(abs(coefficient)))
            text += ("-" if coefficient < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, coefficient in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + coefficient
        return _from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        """Multiply the polynomials out. A result with too many terms becomes one opaque atom instead."""
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 1:
            return self
        terms: _Terms = {}
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in _terms(other).items():
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + left_coefficient * right_coefficient
        if len(terms) > _MOST_TERMS:
            return opaque("product", *sorted((self, other), key=str))
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, *, anonymous: bool = False) -> Expr:
    """Return a dim that stands for an unknown size of zero or more. Symbols of one name are equal."""
    return _atom(name, "symbol", (), 0, math.inf, TYPICAL_SIZE, anonymous)


def opaque(kind: str, *operands: Dim) -> Expr:
    """Return a function of dims of which we know only that equal operands give equal results."""
    return _function(kind, operands, -math.inf, math.inf, TYPICAL_SIZE)


def product(dims: Iterable[Dim]) -> Dim:
    """Multiply the dims. For a shape, that is the number of elements."""
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def bounds(dim: Dim) -> tuple[float, float]:
    """Return a number that `dim` never falls below, and one that it never rises above.

    The terms are first bounded one by one. That tells nothing of a remainder such as `n - 4 * floor(n/4)`,
    whose terms are both unbounded, so a sum with floors is also bounded with the floors written out.
    """
    low, high = _bounds_of_terms(dim)
    terms = _terms(dim)
    if len(terms) > 1 and any(map(_is_floor_by_number, terms)):
        other_low, other_high = _bounds_with_floors_written_out(dim)
        return max(low, other_low), min(high, other_high)
    return low, high


def _bounds_of_terms(dim: Dim) -> tuple[float, float]:
    """Bound each term by the bounds of its atoms, and add the results up."""
    low = high = 0.0
    for atoms, coefficient in _terms(dim).items():
        term_low: float = coefficient
        term_high: float = coefficient
        for atom in atoms:
            # Zero times infinity would be NaN, and here it is zero.
            corners = [a * b if a and b else 0 for a in (term_low, term_high) for b in (atom.low, atom.high)]
            term_low, term_high = min(corners), max(corners)
        low += term_low
        high += term_high
    return low, high


def _is_floor_by_number(atoms: tuple[Atom, ...]) -> bool:
    """Tell whether the atoms of a term are just `floor(x/d)`, where d is a positive int."""
    if len(atoms) != 1 or atoms[0].kind != "floor":
        return False
    divisor = atoms[0].operands[1]
    return isinstance(divisor, int) and divisor > 0


def _bounds_with_floors_written_out(dim: Dim) -> tuple[float, float]:
    """Bound `dim` after replacing each `floor(x/d)` with `(x - r) / d`, where r lies from 0 to d - 1.

    In `n - 4 * floor(n/4)` the n then cancels, which leaves r, and so the bounds 0 and 3. To keep the
    coefficients whole, the sum is multiplied by each divisor. Outer floors go first, since their operands
    may hold floors that cancel against those of the sum.
    """
    scale = 1
    while floors := [atoms[0] for atoms in _terms(dim) if _is_floor_by_number(atoms)]:
        floor = max(floors, key=lambda atom: atom.floor_depth)
        dividend, divisor = floor.operands
        assert isinstance(divisor, int)
        coefficient = _terms(dim)[(floor,)]
        remainder = _atom(f"remainder<{floor}>", "remainder", (), 0, divisor - 1, 0, floor.anonymous)
        dim = (dim - floor.as_dim() * coefficient) * divisor + (dividend - remainder) * coefficient
        scale *= divisor
        if max(map(abs, (scale, *_terms(dim).values()))) > _LARGEST_COEFFICIENT:
            return -math.inf, math.inf
    low, high = _bounds_of_terms(dim)
    # A dim is a whole number, so the lower bound is rounded up and the upper bound down.
    return -_divide_bound(-low, scale), _divide_bound(high, scale)


def _divide_bound(bound: float, divisor: int) -> float:
    """Divide a bound by a positive number and round down. An infinite bound stays, where `//` gives NaN."""
    return bound // divisor if math.isfinite(bound) else bound


def typical(dim: Dim) -> int:
    """Return a plausible value of `dim`, so that the costs of dynamic shapes can be compared."""
    total = 0
    for atoms, coefficient in _terms(dim).items():
        total += coefficient * math.prod(atom.typical for atom in atoms)
    return total


def is_anonymous(dim: Dim) -> bool:
    """Tell whether `dim` depends on data, or on something not inferred, and not on input sizes alone."""
    return isinstance(dim, Expr) and any(atom.anonymous for atoms in dim.terms for atom in atoms)


def maximum(a: Dim, b: Dim) -> Dim:
    """Return the larger dim if the bounds tell which that is, and else the atom `max(a,b)`."""
    low, high = bounds(a - b)
    if low >= 0:
        return a
    if high <= 0:
        return b
    low, high = map(max, bounds(a), bounds(b))
    return _function("max", sorted((a, b), key=str), low, high, max(typical(a), typical(b)))


def minimum(a: Dim, b: Dim) -> Dim:
    """Return the smaller dim if the bounds tell which that is, and else the atom `min(a,b)`."""
    low, high = bounds(a - b)
    if low >= 0:
        return b
    if high <= 0:
        return a
    low, high = map(min, bounds(a), bounds(b))
    return _function("min", sorted((a, b), key=str), low, high, min(typical(a), typical(b)))


def broadcast(a: Dim, b: Dim) -> Dim | None:
    """Return the dim that `a` and `b` broadcast to, or None if they are numbers that do not fit.

    Either of two different symbols may turn out to be 1, so the result is neither of them but the atom
    `broadcast(a,b)`. Nested broadcasts are flattened, so that their order does not matter.
    """
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int):
        return None if isinstance(b, int) else a
    if isinstance(b, int):
        return b
    operands = sorted({*_operands(a, "broadcast"), *_operands(b, "broadcast")}, key=str)
    return _function("broadcast", operands, 0, math.inf, max(map(typical, operands)))


def broadcast_operands(dim: Dim) -> tuple[Dim, ...]:
    """Return the dims that were broadcast to give `dim`, or else `dim` alone."""
    return _operands(dim, "broadcast")


def symbols_in(dim: Dim) -> set[str]:
    """Return the names of the symbols that a dim depends on, also inside functions such as a floor."""
    names: set[str] = set()
    for atom in {atom for atoms in _terms(dim) for atom in atoms}:
        names.update([atom] if atom.kind == "symbol" else [], *map(symbols_in, atom.operands))
    return names


def substituted(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace each symbol that `values` names, and simplify: with n for m, `max(m,n) + m` is `2*n`."""
    if not values.keys() & symbols_in(dim):
        return dim
    total: Dim = 0
    for atoms, coefficient in _terms(dim).items():
        total = total + product(_substituted_atom(atom, values) for atom in atoms) * coefficient
    return total


def _substituted_atom(atom: Atom, values: Mapping[str, Dim]) -> Dim:
    """Return a symbol's new value, or a function of the new values of its operands."""
    operands = [substituted(operand, values) for operand in atom.operands]
    match atom.kind:
        case "symbol":
            return values.get(atom, atom.as_dim())
        case "floor" if operands[1] != 0:
            return operands[0] // operands[1]
        case "max":
            return maximum(*operands)
        case "min":
            return minimum(*operands)
        case "broadcast":  # numbers that do not fit together have no result, so any will do
            return functools.reduce(lambda a, b: broadcast(a, b) or a, operands)
    return opaque(atom.kind, *operands)


def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """Return `a / b` if that is a polynomial, so that no size leaves a remainder. Otherwise return None.

    This is long division: each step cancels the leading term of `a` with a multiple of `b`. For example,
    `6*m*n + 3*n` divided by `3*n` is `2*m + 1`.
    """
    if b == 0:
        return None
    if b == 1:
        return a
    divisor_atoms = max(_terms(b), key=_term_order)
    divisor_coefficient = _terms(b)[divisor_atoms]
    quotient: Dim = 0
    while a != 0:
        terms = _terms(a)
        leading_atoms = max(terms, key=_term_order)
        remaining_atoms = list(leading_atoms)
        for atom in divisor_atoms:
            if atom not in remaining_atoms:
                return None
            remaining_atoms.remove(atom)
        coefficient, remainder = divmod(terms[leading_atoms], divisor_coefficient)
        if remainder:
            return None
        step = _from_terms({tuple(remaining_atoms): coefficient})
        quotient = quotient + step
        a = a - step * b
    return quotient


def _term_order(atoms: tuple[Atom, ...]) -> tuple[int, tuple[Atom, ...]]:
    """Return the key by which long division picks a leading term: its degree, and then its atoms."""
    return len(atoms), atoms[::-1]


def _floor_divide(a: Dim, b: Dim) -> Dim:
    """Return `a // b`: a polynomial if the division is exact, and else a dim with a `floor` atom."""
    if not isinstance(a, int | Expr) or not isinstance(b, int | Expr):
        return NotImplemented
    if (exact := divide_exactly(a, b)) is not None:
        return exact
    if isinstance(b, int) and b > 0:
        return _floor_divide_by_number(a, b)
    low = 0 if min(bounds(a)[0], bounds(b)[0]) >= 0 else -math.inf
    return _function("floor", (a, b), low, math.inf, typical(a) // (typical(b) or 1))


def _floor_divide_by_number(dim: Dim, divisor: int) -> Dim:
    """Return `dim // divisor` for a positive divisor, in a normal form that gives equal dims one spelling.

    Whole multiples of the divisor leave the floor: `(4*n + m + 7) // 2` is `2*n + 3 + floor((m+1)/2)`.
    A floor within a floor becomes one: `(floor(n/2) + 1) // 3` is `floor((n+2)/6)`.
    """
    whole_terms = {
        atoms: coefficient // divisor
        for atoms, coefficient in _terms(dim).items()
        if not atoms or coefficient % divisor == 0
    }
    whole = _from_terms(whole_terms)
    rest = dim - whole * divisor
    if isinstance(rest, int):
        return whole
    offset = rest.terms.get((), 0)
    match _operands(rest - offset, "floor"):
        case (inner_dividend, int(inner_divisor)) if inner_divisor > 0:
            return whole + (inner_dividend + offset * inner_divisor) // (inner_divisor * divisor)
    low, high = (_divide_bound(bound, divisor) for bound in bounds(rest))
    return whole + _function("floor", (rest, divisor), low, high, typical(rest) // divisor)


def _operands(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """Return the operands of `dim` if it is just one atom of this kind, and else `dim` alone."""
    match list(_terms(dim).items()):
        case [((atom,), 1)] if atom.kind == kind:
            return atom.operands
    return (dim,)


def _function(kind: str, operands: Iterable[Dim], low: float, high: float, typical_value: int) -> Expr:
    """Return the atom for a function of dims, with a text such as `max(m,n)` or `floor((n+1)/2)`."""
    operands = tuple(operands)
    texts = [str(operand) for operand in operands]
    if kind == "floor":
        dividend, divisor = (text if text.isalnum() else f"({text})" for text in texts)
        text = f"floor({dividend}/{divisor})"
    else:
        text = f"{kind}({','.join(texts)})"
    if len(text) > _LONGEST_TEXT:  # `names.dim_name` keeps a text with angle brackets out of the file
        text = f"{kind}<{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}>"
    return _atom(text, kind, operands, low, high, typical_value, any(map(is_anonymous, operands)))


def _atom(
    text: str, kind: str, operands: Shape, low: float, high: float, typical_value: int, anonymous: bool
) -> Expr:
    """Make an `Atom` with these fields, and return it as a dim."""
    atom = Atom(text)
    atom.kind = kind
    atom.operands = operands
    atom.low, atom.high = low, high
    atom.typical = typical_value
    atom.anonymous = anonymous
    atom.floor_depth = 0
    if kind == "floor":
        inner_depths = (inner.floor_depth for atoms in _terms(operands[0]) for inner in atoms)
        atom.floor_depth = 1 + max(inner_depths, default=0)
    return atom.as_dim()


def _terms(dim: Dim) -> _Terms:
    """Return the terms of any dim. A plain int is one term without atoms."""
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def _from_terms(terms: _Terms) -> Dim:
    """Return the dim with these terms, less those that are zero. It is a plain int if no atom is left."""
    terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
    has_atoms = any(terms)
    return Expr(terms) if has_atoms else terms.get((), 0)
