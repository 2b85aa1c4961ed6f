"""Constraints on input sizes that cannot be solved symbolically, and the search for sizes that meet them.

A mask that is halved twice and added to 64 by 64 features must have `floor(height/4) = 64`. Audio that
passes three strided convolutions must be long enough for the last. Such a *demand* has many solutions, but
its expression is monotonic in the size, so a bisection finds one.
"""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flow2onnx.ir import Node
from flow2onnx.ir.dims import Dim, substituted, symbols_in

_SIZES = range(1, 2**16)  # those that are searched
_LEAST_WINDOWS = 3  # With fewer, a fault in the stride or the padding might not show.
_SLIDING_OPS = ("Conv", "MaxPool", "AveragePool")


class Demand(NamedTuple):
    """The constraint `dim == 0`, or `dim >= 0` if `is_exact` is false. `dim` is an expression in sizes."""

    dim: Dim
    is_exact: bool = True
    margin: int = 0  # If sizes must be changed to meet an inequality, the search aims for `dim >= margin`.

    def is_met(self, sizes: Mapping[str, int]) -> bool:
        """Tell whether these sizes meet the demand. They do if the dim cannot be computed from them."""
        value = substituted(self.dim, sizes)
        return not isinstance(value, int) or (value == 0 if self.is_exact else value >= 0)


def demands_of(node: Node) -> Iterator[Demand]:
    """Yield the bounds that a node sets: a window must fit into its input, and updates into their target."""
    if node.op in _SLIDING_OPS:
        for dim in (node.outputs[0].known_shape or ())[2:]:
            yield Demand(dim - 1, is_exact=False, margin=_LEAST_WINDOWS - 1)
    elif node.op == "ScatterElements" and not node.attrs.get("reduction"):
        target, _, updates = (operand.known_shape for operand in node.operands)
        if target and updates:  # More updates than rows are valid, but would overwrite each other.
            axis = node.attrs.get("axis", 0)
            yield Demand(target[axis] - updates[axis], is_exact=False)


def meeting(demands: Sequence[Demand], sizes: Mapping[str, int], order: Sequence[str]) -> dict[str, int]:
    """Change the sizes so that they meet the demands, as far as one change for each demand can.

    `order` lists the symbols that may change, the first choice first. No change may break an earlier demand.
    A size of 0 is meant as an edge case, so it stays, and so do the sizes that share a demand with it.
    """
    sizes = dict(sizes)
    for index, demand in enumerate(demands):
        symbols = symbols_in(demand.dim)
        if demand.is_met(sizes) or not all(sizes[symbol] for symbol in symbols):
            continue
        kept = [demand, *(earlier for earlier in demands[:index] if earlier.is_met(sizes))]
        for symbol in (each for each in order if each in symbols):
            changed = sizes | {symbol: _bisected_size(demand, sizes, symbol)}
            if all(each.is_met(changed) for each in kept):
                sizes = changed
                break
    return sizes


def _bisected_size(demand: Demand, sizes: Mapping[str, int], symbol: str) -> int:
    """Bisect for a size of `symbol` that meets the demand. The demand's dim must be monotonic in it.

    An equation gets its smallest solution. An upper bound gets the largest size that keeps the margin. A
    lower bound gets the smallest such size plus the current one. The caller must check the result, since
    there may be no solution.
    """

    def value_at(size: int) -> int:
        value = substituted(demand.dim, {**sizes, symbol: size})
        return value if isinstance(value, int) else 0

    if value_at(_SIZES[0]) <= value_at(_SIZES[-1]):
        index = bisect.bisect_left(_SIZES, demand.margin, key=value_at)
        if not demand.is_exact:  # Any larger size will do, and the samples should differ in theirs.
            index += sizes[symbol]
    elif demand.is_exact:
        index = bisect.bisect_left(_SIZES, 0, key=lambda size: -value_at(size))
    else:
        index = bisect.bisect_right(_SIZES, -demand.margin, key=lambda size: -value_at(size)) - 1
    return _SIZES[min(max(index, 0), len(_SIZES) - 1)]
