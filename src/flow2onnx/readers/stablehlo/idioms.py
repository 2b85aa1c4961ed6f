"""Recognizing short runs of StableHLO ops that stand for one op, before the program is translated.

A handler sees only the values of its operands, and not the ops that made them. What can be told only from
those ops is therefore found here. An op is then changed in place, either into one of our own (`jax.*`) or by
a further attribute. The ops that only it needed drop out when the program is written.
"""

from functools import cache

import numpy as np

from flow2onnx.readers.stablehlo.program import CONSTANT, Block, HloOp, HloProgram, HloTensor

_EIGH = ("custom_call.lapack_ssyevd_ffi", "custom_call.lapack_dsyevd_ffi")


def raise_idioms(program: HloProgram) -> None:
    """Rewrite each op of the program that ends one of the idioms below."""
    used = cache(lambda: _used_tensors(program.main))
    for op in list(program.ops):
        if op.kind in ("stablehlo.reduce", "stablehlo.sort"):
            _mark_positions(op)
        elif op.kind == "stablehlo.real_dynamic_slice" and program.is_from_jax:
            _clamped_slice(op)
        elif op.kind == "stablehlo.select" and op.output.shape == () and op.output.dtype.kind == "i":
            _floor_division(op)
        elif op.kind in _EIGH and op.outputs[0] not in used():
            op.attrs["mode"] = ord("N")  # JAX always asks for the vectors, even in `eigvalsh`.


def _used_tensors(block: Block) -> set[HloTensor]:
    """Return the tensors that a block's results depend on, also those inside the regions of its ops."""
    used = set(block.uses())
    ops = {tensor.op for tensor in used if tensor.op and tensor.op.block is block}
    return used.union(*(_used_tensors(region) for op in ops for region in op.regions))


def empty_results_as_constants(program: HloProgram) -> None:
    """Replace each op whose one result has a static shape without elements by an empty constant.

    Runtimes refuse a convolution or a pool with an empty result, and such a result is known anyway.
    """
    for op in program.ops:
        if len(op.outputs) != 1:
            continue
        shape = op.output.shape
        if 0 in shape and None not in shape:
            op.kind = CONSTANT
            op.inputs = []
            op.attrs = {"value": np.zeros(shape, op.output.dtype)}


def _mark_positions(op: HloOp) -> None:
    """List in the attribute `positions` the operands of a reduce or a sort that count along its axis.

    JAX writes argmax and argsort as a reduce or a sort of two operands: the values, and an iota that holds
    each element's index. A handler that knows this can use ArgMax or TopK, which give the indices by
    themselves.
    """
    axes = op.attrs.get("dimensions", [op.attrs.get("dimension")])
    iotas = [tensor.made_by("stablehlo.iota", "stablehlo.dynamic_iota") for tensor in op.inputs]
    op.attrs["positions"] = [
        i for i, iota in enumerate(iotas) if iota and [iota.attrs["iota_dimension"]] == axes
    ]


def _clamped_slice(op: HloOp) -> None:
    """Turn a slice whose start is clamped to fit back into a dynamic slice, which clamps by itself.

    This is how JAX writes a `dynamic_slice` whose sizes are symbolic:

        start = clamp(0, wanted, shape - sizes)
        real_dynamic_slice(x, start, start + sizes, 1)    ->    jax.dynamic_slice(x, wanted, sizes)
    """
    x, start, limit, strides = op.inputs
    clamp = start.made_by("stablehlo.clamp")
    total = limit.made_by("stablehlo.add")
    if not clamp or not total:
        return
    lowest, wanted, highest = clamp.inputs
    room = highest.made_by("stablehlo.subtract")
    if not room:
        return
    sizes = room.inputs[1]
    if total.inputs == [start, sizes] and _holds_only(lowest, 0) and _holds_only(strides, 1):
        op.kind = "jax.dynamic_slice"
        op.inputs = [x, wanted, sizes]


def _holds_only(vector: HloTensor, number: int) -> bool:
    """Tell whether every element of a vector is `number`. JAX may join the vector from scalar constants."""
    joined = vector.made_by("stablehlo.concatenate", "stablehlo.reshape")
    return all(_holds_only(part, number) for part in joined.inputs) if joined else vector.is_all(number)


def _floor_division(op: HloOp) -> None:
    """Turn JAX's formula for `x // n` into one op, if `n` is a constant above 0.

    StableHLO's division rounds towards zero, so JAX corrects it:

        select(sign(x) != sign(n) and x % n != 0, x / n - 1, x / n)    ->    jax.floor_divide(x, n)

    A size that is computed by the one op stays a symbolic dim. Behind a choice, it would be unknown.
    """
    condition, corrected, uncorrected = op.inputs
    quotient = uncorrected.made_by("stablehlo.divide")
    if not quotient:
        return
    x, n = quotient.inputs
    divisor = n.made_by(CONSTANT)
    if not divisor or divisor.attrs["value"] <= 0:
        return
    is_rounded_up = ("and", ("NE", ("sign", x), ("sign", n)), ("NE", ("remainder", x, n), 0))
    if _matches(condition, is_rounded_up) and _matches(corrected, ("subtract", uncorrected, 1)):
        op.kind = "jax.floor_divide"
        op.inputs = [x, n]


def _matches(tensor: HloTensor, formula: object) -> bool:
    """Tell whether `tensor` is computed as `formula` says.

    A formula is that very tensor, a number for a constant, or a tuple of an op's name and the formulas of its
    operands. A comparison goes by its direction, so `("NE", ("sign", x), 0)` is `sign(x) != 0`.
    """
    if isinstance(formula, int):
        return tensor.is_all(formula)
    if not isinstance(formula, tuple):
        return tensor is formula
    op = tensor.op
    if op is None:
        return False
    name, *operands = formula
    if name not in (op.kind.removeprefix("stablehlo."), op.attrs.get("comparison_direction")):
        return False
    return all(map(_matches, op.inputs, operands))
