"""The one rule for reshapes, in every framework's dialect."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

from flow2onnx.errors import ShapeError
from flow2onnx.ir.dims import Dim, Expr, Shape, divide_exactly, is_anonymous, product, symbol


def infer_reshape(
    shape: Sequence[Dim | SupportsIndex | str],
    target: Sequence[Dim | SupportsIndex | str],
    *,
    offset: int = 0,
    count: int = -1,
    zero_copies: bool = False,
) -> list[Dim]:
    """The shape that results when `target` replaces `count` axes of `shape`, from axis `offset` on.

    A `count` of -1 means to the end. One -1 in `target` is inferred. With `zero_copies`, a 0 keeps the
    input's dim at that place in the span; without, it is a literal 0. A dim may be symbolic: a name, or
    a dim of a `Value`. Raises `ShapeError` where the two cannot fit at any size.
    """
    dims, wanted = [_as_dim(dim) for dim in shape], [_as_dim(dim) for dim in target]

    def mismatch(why: str) -> ShapeError:
        place = f" at offset {offset}, count {count}" if (offset, count) != (0, -1) else ""
        return ShapeError(f"cannot reshape {dims} to {wanted}{place}: {why}")

    end = len(dims) if count == -1 else offset + count
    if not 0 <= offset <= end <= len(dims):
        raise mismatch(f"that span lies outside the input's {len(dims)} dims")
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise mismatch("the input has a negative dim; give an unknown dim a name")
    if any(isinstance(dim, int) and dim < -1 for dim in wanted):
        raise mismatch("no negative size but -1 has a meaning")
    if wanted.count(-1) > 1:
        raise mismatch("only one -1 can be inferred")
    span = dims[offset:end]
    if zero_copies and 0 in wanted[len(span) :]:
        raise mismatch(f"the 0 at place {wanted.index(0, len(span))} has no input dim to copy")
    result = [span[i] if zero_copies and dim == 0 else dim for i, dim in enumerate(wanted)]

    given = [dim for dim in result if dim != -1]
    have, want = product(span), product(given)
    if -1 not in result:
        if isinstance(have, int) and isinstance(want, int) and have != want:
            raise mismatch(f"{have} elements do not fill {want}")
    elif want == 0:
        raise mismatch("the -1 is ambiguous beside a dim of 0")
    elif isinstance(have, int) and isinstance(want, int) and have % want:
        raise mismatch(f"{have} elements are no multiple of {want}")
    else:
        result[result.index(-1)] = _quotient(span, given)
    return [*dims[:offset], *result, *dims[end:]]


def constant_target(source: Shape | None, result: Shape, *, may_infer: bool) -> list[int] | None:
    """A target for ONNX's Reshape, with copying zeros, that turns `source` into `result` at every size.

    A -1 fails when a copied dim beside it is 0. That is accepted for the sizes of the model's inputs,
    and with `may_infer` for any dim; but not for a count that depends on data and is often 0.
    """
    unknown = [i for i, dim in enumerate(result) if isinstance(dim, Expr)]
    copied = [i for i in unknown if source is not None and source[i : i + 1] == (result[i],)]
    if 0 in result or len(unknown) - len(copied) > 1:
        return None
    if len(unknown) == 1:
        copied = []
    if len(unknown) > len(copied) and not may_infer and any(is_anonymous(result[i]) for i in copied):
        return None
    markers = dict.fromkeys(unknown, -1) | dict.fromkeys(copied, 0)
    return [dim if isinstance(dim, int) else markers[i] for i, dim in enumerate(result)]


def axis_groups(source: Shape, result: Shape) -> list[tuple[list[int], list[int]]]:
    """The finest runs of axes that a reshape turns into each other, in order.

    An axis of size 1 with no counterpart is a group with an empty side.
    """
    groups: list[tuple[list[int], list[int]]] = []
    i = j = 0
    while i < len(source) or j < len(result):
        is_unit = source[i : i + 1] == (1,), result[j : j + 1] == (1,)
        if is_unit[0] != is_unit[1]:
            ends = i + is_unit[0], j + is_unit[1]
        else:
            ends = _shortest_equal_runs(source, i, result, j)
        groups.append((list(range(i, ends[0])), list(range(j, ends[1]))))
        i, j = ends
    return groups


def _shortest_equal_runs(source: Shape, i: int, result: Shape, j: int) -> tuple[int, int]:
    ends: dict[Dim, int] = {}
    size: Dim = 1
    for end in range(j, len(result)):
        size = size * result[end]
        ends.setdefault(size, end + 1)
    size = 1
    for end in range(i, len(source)):
        size = size * source[end]
        if size in ends and size != 0:
            return end + 1, ends[size]
    # What follows the last unprovable run may still match from the other end.
    last, other = len(source), len(result)
    while last > i + 1 and other > j + 1 and source[last - 1] == result[other - 1] != 0:
        last, other = last - 1, other - 1
    return last, other


def _quotient(dividend: list[Dim], divisor: list[Dim]) -> Dim:
    left, unmatched = list(dividend), []
    for dim in divisor:
        if dim in left:
            left.remove(dim)
        else:
            unmatched.append(dim)
    exact = divide_exactly(product(left), product(unmatched))
    return product(left) // product(unmatched) if exact is None else exact


def _as_dim(dim: Dim | SupportsIndex | str) -> Dim:
    if isinstance(dim, str):
        return symbol(dim)
    return dim if isinstance(dim, Expr) else operator.index(dim)
