"""Rules that rebuild an op from others, where its kernel for some type came after onnxruntime 1.18.

`missing_kernels.py` casts most such ops to another type. These are the rest, most of them on a 64-bit type,
whose values no other type can hold. They matter even if the source has no such type, since we use uint64 and
float64 ourselves, for hashes and random numbers.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.formulas.bits import UINT64
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT64, INT32, INT64
from flow2onnx.rewrite import Rules
from flow2onnx.targets.onnxruntime.missing_kernels import INT64_MIN

older_kernels = Rules()


@older_kernels.rule("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def _unsigned_comparison(b: Builder, node: Node) -> Value | None:
    """Compare uint64 as int64 with the top bit flipped, which keeps the order."""
    if node[0].dtype != UINT64:
        return None
    return b.op(node.op, *(b.cast(x, INT64) + INT64_MIN for x in node.operands))


@older_kernels.rule("Div")
def _unsigned_division(b: Builder, node: Node) -> Value | None:
    """Divide uint64 by a shift if the divisor is a power of two, and otherwise with a division of int64.

    Half of x fits int64. Twice the quotient of that half is x / y or 1 less, and the remainder tells which.
    A divisor with its top bit set goes into x at most once, so that first guess is then 0.
    """
    x, y = node.operands
    if x.dtype != UINT64:
        return None
    if y.is_const and all(int(each).bit_count() == 1 for each in y.array().flat):
        places = np.log2(y.array()).astype(UINT64)
        return b.op("BitShift", x, places, direction="RIGHT")
    half = b.cast(b.op("BitShift", x, b.const(1, UINT64), direction="RIGHT"), INT64)
    divisor = b.cast(y, INT64)
    guess = b.where(divisor < 0, 0, half / divisor * 2)
    remainder = b.cast(b.cast(x, INT64) - guess * divisor, UINT64)
    return b.cast(guess + b.cast(remainder >= y, INT64), UINT64)


@older_kernels.rule("ArgMax", "ArgMin")
def _index_of_extreme(b: Builder, node: Node) -> Value | None:
    """Compute an int64 ArgMax or ArgMin by finding the extreme value, and then the index that holds it.

    ArgMin(x)  ->  ArgMax(Cast(x == ReduceMin(x), int32))
    """
    x = node[0]
    if x.dtype != INT64:
        return None
    extreme = b.reduce(node.op.removeprefix("Arg"), x, [node.attrs["axis"]], keepdims=True)
    return b.op("ArgMax", b.cast(b.op("Equal", x, extreme), INT32), **node.attrs)


@older_kernels.rule("Cos")
def _cosine_from_sines(b: Builder, node: Node) -> Value | None:
    """Compute a float64 cosine from sines, by one of two formulas.

    Near the cosine's zeros it is sin(2x) / (2 sin(x)), which keeps the digits that sin(x + pi / 2) would
    lose. Near the sine's zeros that quotient is 0 / 0, and the cosine is 1 - 2 sin(x / 2)**2.
    """
    x = node[0]
    if x.dtype != FLOAT64:
        return None
    sine, of_half = b.op("Sin", x), b.op("Sin", x * 0.5)
    return b.where(b.op("Abs", sine) > 0.5, b.op("Sin", x * 2) / (sine * 2), 1 - of_half * of_half * 2)


@older_kernels.rule("ReduceL1", "ReduceL2", "ReduceLogSum")
def _reduction_from_a_sum(b: Builder, node: Node) -> Value | None:
    """Build a float64 norm, or the logarithm of a sum, from a plain sum."""
    x, axes = node[0], node.inputs[1:]
    if x.dtype != FLOAT64:
        return None
    if node.op == "ReduceL1":
        return b.op("ReduceSum", b.op("Abs", x), *axes, **node.attrs)
    if node.op == "ReduceL2":
        return b.op("Sqrt", b.op("ReduceSumSquare", x, *axes, **node.attrs))
    return b.op("Log", b.op("ReduceSum", x, *axes, **node.attrs))


@older_kernels.rule("BitShift")
def _wider_shift(b: Builder, node: Node) -> Value | None:
    """Shift uint16 as uint32. The cast back drops the bits that a shift to the left has pushed out."""
    if node[0].dtype != np.uint16:
        return None
    return b.cast(b.op(node.op, *(b.cast(x, np.uint32) for x in node.operands), **node.attrs), np.uint16)
