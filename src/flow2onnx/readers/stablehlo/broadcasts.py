"""StableHLO broadcasts every operand by an op of its own. ONNX's ops broadcast by themselves.

    add(x, broadcast_in_dim(bias))          ->  add(x, bias)
    rsqrt(broadcast_in_dim(variance))       ->  broadcast_in_dim(rsqrt(variance))

This is done here because StableHLO promises that operands have one shape. Later on, two dynamic dims that are
equal might not be known to be.
"""

from typing import NamedTuple

from flow2onnx.readers.stablehlo.program import Op, Program, Tensor, TensorType

ELEMENTWISE = frozenset(
    f"stablehlo.{name}"
    for name in """abs add and atan2 cbrt ceil clamp compare convert cosine count_leading_zeros divide
    exponential exponential_minus_one floor imag is_finite log log_plus_one logistic maximum minimum multiply
    negate not or popcnt power real reduce_precision remainder round_nearest_afz round_nearest_even rsqrt
    select shift_left shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh
    xor""".split()
)
_STATIC, _DYNAMIC = "stablehlo.broadcast_in_dim", "stablehlo.dynamic_broadcast_in_dim"


class _Broadcast(NamedTuple):
    """How a tensor comes from a smaller one, by NumPy's rule."""

    source: Tensor
    axes: frozenset[int]  # those on which the source may be smaller
    size: Tensor | None = None  # the shape, where it is computed


def broadcast_implicitly(program: Program) -> None:
    known: dict[Tensor, _Broadcast] = {}
    for op in list(program.ops):
        found = None
        if op.kind in (_STATIC, _DYNAMIC):
            found = _of_broadcast(program, op, known)
        elif op.kind in ("stablehlo.iota", "stablehlo.dynamic_iota") and len(op.output.shape) > 1:
            found = _of_iota(program, op)
        elif op.kind in ELEMENTWISE and any(tensor in known for tensor in op.inputs):
            found = _of_elementwise(program, op, known)
        if found:
            known[op.output] = found
            _make_broadcast(op, found)


def _of_broadcast(program: Program, op: Op, known: dict[Tensor, _Broadcast]) -> _Broadcast:
    x, shape, places = op.inputs[0], op.output.shape, op.attrs["broadcast_dimensions"]
    inner = known.get(x, _Broadcast(x, frozenset()))
    may_expand = (1,) if program.is_from_jax else (1, None)
    whole = {
        place
        for axis, (dim, place) in enumerate(zip(x.shape, places))
        if axis not in inner.axes and dim not in may_expand
    }
    axes = frozenset(axis for axis, dim in enumerate(shape) if dim != 1 and axis not in whole)
    source = _aligned(program, op, inner.source, places[len(places) - len(inner.source.shape) :])
    return _Broadcast(source, axes, op.inputs[1] if op.kind == _DYNAMIC else None)


def _aligned(program: Program, op: Op, x: Tensor, places: list[int]) -> Tensor:
    """`x` with its axes in these places of the output, counted from the end."""
    rank = len(op.output.shape)
    first = min(places, default=rank)
    if places == list(range(first, rank)):
        return x
    dims = dict(zip(places, x.shape))
    result = TensorType(x.dtype, tuple(dims.get(axis, 1) for axis in range(first, rank)))
    moved = [place - first for place in places]
    return program.add(
        op.block, f"{op.name}/aligned", _STATIC, [x], [result], broadcast_dimensions=moved
    ).output


def _of_iota(program: Program, op: Op) -> _Broadcast:
    shape, along = op.output.shape, op.attrs["iota_dimension"]
    line = TensorType(op.output.dtype, tuple(dim if axis == along else 1 for axis, dim in enumerate(shape)))
    source = program.add(op.block, f"{op.name}/line", op.kind, op.inputs, [line], **op.attrs).output
    axes = frozenset(axis for axis, dim in enumerate(shape) if axis != along and dim != 1)
    return _Broadcast(source, axes, op.inputs[0] if op.inputs else None)


def _of_elementwise(program: Program, op: Op, known: dict[Tensor, _Broadcast]) -> _Broadcast | None:
    """None where the op's result has the whole shape anyway."""
    shape = op.output.shape
    operands = [known.get(tensor, _Broadcast(tensor, frozenset())) for tensor in op.inputs]
    # select and clamp may take scalars.
    whole_rank = [each for each, tensor in zip(operands, op.inputs) if len(tensor.shape) == len(shape)]
    axes = frozenset.intersection(*(operand.axes for operand in whole_rank))
    sources = [operand.source for operand in operands]
    rank = max(len(source.shape) for source in sources)
    if not axes and rank == len(shape):
        op.inputs = sources
        return None
    columns = zip(*((1,) * (rank - len(source.shape)) + source.shape for source in sources))
    dims = tuple(next((dim for dim in column if dim != 1), 1) for column in columns)
    narrow = TensorType(op.output.dtype, dims)
    result = program.add(op.block, f"{op.name}/narrow", op.kind, sources, [narrow], **op.attrs).output
    return _Broadcast(result, axes, next((operand.size for operand in operands if operand.size), None))


def _make_broadcast(op: Op, found: _Broadcast) -> None:
    """The op stays for those that need the whole tensor."""
    shape = op.output.shape
    places = list(range(len(shape) - len(found.source.shape), len(shape)))
    op.kind, op.inputs, op.attrs = _STATIC, [found.source], {"broadcast_dimensions": places}
    if found.size and any(shape[axis] is None for axis in found.axes):
        op.kind = _DYNAMIC
        op.inputs.append(found.size)
        kept = [axis for axis, place in enumerate(places) if place not in found.axes]
        op.attrs["known_nonexpanding_dimensions"] = kept
