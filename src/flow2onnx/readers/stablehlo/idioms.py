"""Small runs of ops that stand for one, which a handler could not see from the values alone."""

import numpy as np

from flow2onnx.readers.stablehlo.program import CONSTANT, Op, Program, Tensor


def raise_idioms(program: Program) -> None:
    for op in list(program.ops):
        if op.kind in ("stablehlo.reduce", "stablehlo.sort"):
            _mark_positions(op)
        elif op.kind == "stablehlo.real_dynamic_slice" and program.is_from_jax:
            _clamped_slice(op)
        elif op.kind == "stablehlo.select" and op.output.shape == () and op.output.dtype.kind == "i":
            _floor_division(op)


def empty_results_as_constants(program: Program) -> None:
    """Runtimes refuse to convolve or pool to nothing, and the result is known anyway."""
    for op in program.ops:
        if len(op.outputs) == 1 and 0 in (shape := op.output.shape) and None not in shape:
            op.kind, op.inputs = CONSTANT, []
            op.attrs = {"value": np.zeros(shape, op.output.dtype)}


def _mark_positions(op: Op) -> None:
    """argmax and argsort carry each element's position along, which ArgMax and TopK give by themselves."""
    axes = op.attrs.get("dimensions", [op.attrs.get("dimension")])
    iotas = [tensor.made_by("stablehlo.iota", "stablehlo.dynamic_iota") for tensor in op.inputs]
    op.attrs["positions"] = [
        i for i, iota in enumerate(iotas) if iota and [iota.attrs["iota_dimension"]] == axes
    ]


def _clamped_slice(op: Op) -> None:
    """real_dynamic_slice(x, s, s + sizes, 1), where s = clamp(0, starts, shape - sizes)  ->  dynamic_slice

    That is how JAX writes a dynamic_slice whose sizes are symbolic.
    """
    x, start, limit, strides = op.inputs
    clamp, total = start.made_by("stablehlo.clamp"), limit.made_by("stablehlo.add")
    room = clamp and clamp.inputs[2].made_by("stablehlo.subtract")
    if clamp and total and room and total.inputs == [start, room.inputs[1]]:
        if _holds_only(clamp.inputs[0], 0) and _holds_only(strides, 1):
            op.kind, op.inputs = "jax.dynamic_slice", [x, clamp.inputs[1], room.inputs[1]]


def _holds_only(vector: Tensor, number: int) -> bool:
    joined = vector.made_by("stablehlo.concatenate", "stablehlo.reshape")
    return all(_holds_only(part, number) for part in joined.inputs) if joined else vector.is_all(number)


def _floor_division(op: Op) -> None:
    """select(sign(x) != sign(n) and x % n != 0, x / n - 1, x / n)  ->  x // n, for a constant n above 0

    Sizes that are computed so stay symbolic dims, which a choice that depends on their signs would not.
    """
    quotient = op.inputs[2].made_by("stablehlo.divide")
    divisor = quotient and quotient.inputs[1].made_by(CONSTANT)
    if quotient and divisor and divisor.attrs["value"] > 0:
        x, n = quotient.inputs
        is_inexact = ("and", ("NE", ("sign", x), ("sign", n)), ("NE", ("remainder", x, n), 0))
        if _is(op.inputs[0], is_inexact) and _is(op.inputs[1], ("subtract", quotient.output, 1)):
            op.kind, op.inputs = "jax.floor_divide", [x, n]


def _is(tensor: Tensor, formula: object) -> bool:
    """A formula is a tensor, a number, or an op and the formulas of its operands."""
    if not isinstance(formula, tuple):
        return tensor.is_all(formula) if isinstance(formula, int) else tensor is formula
    op = tensor.op
    if op is None or formula[0] not in (
        op.kind.removeprefix("stablehlo."),
        op.attrs.get("comparison_direction"),
    ):
        return False
    return all(map(_is, op.inputs, formula[1:]))
