"""Rules for ops on element types that ONNX forbids, or for which onnxruntime has no working kernel.

Handlers build an op on whatever type the source has. Here some ops get a form of their own. Any other is cast
to a stand-in, which is a type that has a kernel and gives the same result, and its results are cast back. An
op without a stand-in is refused.

A kernel that only the newer releases have counts as missing too, so that the file loads in the older ones. It
is still used where no stand-in exists.
"""

import numpy as np

from flow2onnx.builder.builder import Builder
from flow2onnx.builder.schemas import Schema, versions
from flow2onnx.errors import OpsetError, UnsupportedError
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, STRING, UNKNOWN, DType, is_float
from flow2onnx.rewrite import ANY_OP, Rules
from flow2onnx.targets.allowances import ALLOW_FLOAT32
from flow2onnx.targets.onnxruntime.kernels import can_run, runs_in_every_release
from flow2onnx.targets.target import may_narrow_float64

missing_kernels = Rules()

# The possible stand-ins, in the order in which they are tried.
_CANDIDATES = [np.dtype(name) for name in ("uint8", "int32", "int64", "float32", "float64")]
# These only move elements, so an integer may travel as another of at least its width, whatever the sign.
_MOVING = frozenset("Compress DepthToSpace Expand Pad SpaceToDepth Split Tile Trilu Unique Where".split())
# The same holds for arithmetic that wraps around, and for equality.
_SIGNLESS = _MOVING | {"Add", "CumProd", "CumSum", "Equal", "MatMul", "Mul", "Neg", "Sub"}
# These give one of their input's elements or an index, so a float that holds every element is exact.
_SELECTING = _MOVING | frozenset(
    "ArgMax ArgMin Clip Equal Greater Less Max MaxPool Min ReduceMax ReduceMin Relu TopK".split()
)
INT64_MIN = -(2**63)


@missing_kernels.rule("Max", "Min")
def _integer_extreme(b: Builder, node: Node) -> Value | None:
    """Before opset 12, where Max and Min take only floats, choose among integers with Where."""
    if node[0].dtype.kind not in "iu" or b.opset >= 12:
        return None
    result = node[0]
    for other in node.operands[1:]:
        wins = other > result if node.op == "Max" else other < result
        result = b.where(wins, other, result)
    return result


@missing_kernels.rule("Clip", "Relu")
def _bounds(b: Builder, node: Node) -> Value | None:
    """Build Clip and Relu from Max and Min, for a type of 32 or 64 bits that they have no kernel for.

    A narrower type is left to `_in_another_type`, since a wider one can stand in for it.
    """
    x = node[0]
    if b.supports(node.op, x.dtype) or x.dtype.itemsize < 4:
        return None
    if node.op == "Relu":
        return b.op("Max", x, 0)
    for op, bound in zip(("Max", "Min"), node.inputs[1:]):
        if bound:
            x = b.op(op, x, bound)
    return x


@missing_kernels.rule("NonZero")
def _non_zero(b: Builder, node: Node) -> Value | None:
    """Cast the input of a NonZero to bool, which keeps all that matters, if its type has no kernel."""
    return None if b.supports(node.op, node[0].dtype) else b.op(node.op, b.cast(node[0], BOOL))


@missing_kernels.rule("ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK")
def _unsigned_order(b: Builder, node: Node) -> list[Value] | None:
    """Compute the ops that order uint64 in int64, since no wider type can stand in.

    Flipping the top bit turns the order of uint64 into that of int64. Adding the lowest int64 flips it.
    """
    if node[0].dtype != np.uint64:
        return None
    signed = b.cast(node[0], INT64) + INT64_MIN
    first, *rest = b.ops(node.op, len(node.outputs), signed, *node.inputs[1:], **node.attrs)
    if node.op in ("ArgMax", "ArgMin"):
        return [first]
    return [b.cast(first + INT64_MIN, np.uint64), *rest]


@missing_kernels.rule("Equal")
def _equal_strings(b: Builder, node: Node) -> Value | None:
    """Compare strings at an opset whose Equal does not take them.

    Unique gives each distinct string of the two sides a number, and Equal compares those numbers.
    """
    if node[0].dtype != STRING or b.supports(node.op, STRING):
        return None
    numbers = b.ops("Unique", 3, b.concat([b.reshape(x, [-1]) for x in node.operands], 0), sorted=0)[2]
    middle = b.op("Size", node[0])
    sides = b.slice(numbers, [0], [middle]), b.slice(numbers, [middle], [b.dim(numbers, 0)])
    return b.op("Equal", *(b.reshape(side, b.shape(x)) for side, x in zip(sides, node.operands)))


@missing_kernels.rule("Gather")
def _gather_strings(b: Builder, node: Node) -> Value | None:
    """Gather strings one by one from the flattened tensor, unless the axis is the last one.

    Along any other axis, onnxruntime copies only the first string of each slice.
    """
    x, axis = node[0], node.attrs["axis"]
    if x.dtype != STRING or axis == -1 or (x.known_shape and axis == x.rank - 1):
        return None
    places = b.reshape(b.range(b.op("Size", x)), b.shape(x))
    return b.gather(b.reshape(x, [-1]), b.gather(places, node[1], axis), -1)


@missing_kernels.rule("Pad")
def _pad_strings(b: Builder, node: Node) -> Value | None:
    """Pad strings, which have no kernel, by padding their positions and gathering from those.

    Pad(x)  ->  Gather([*x, the fill], Pad(the positions of x, with -1 as the fill))
    """
    x = node[0]
    if x.dtype != STRING:
        return None
    choices = b.concat([b.reshape(part, [-1]) for part in (x, node.optional(2) or b.const(""))], 0)
    positions = b.reshape(b.range(b.op("Size", x)), b.shape(x))
    return b.gather(choices, b.op("Pad", positions, node[1], -1, *node.inputs[3:], **node.attrs))


@missing_kernels.rule("LRN")
def _response_norm(b: Builder, node: Node) -> Value | None:
    """Replace an LRN with its formula if alpha or beta is not positive, which the kernel refuses.

    The mean of the squares over neighbouring channels is a pool, for which the channels are moved last.
    """
    x = node[0]
    size, alpha, beta = node.attrs["size"], node.attrs["alpha"], node.attrs["beta"]
    if alpha > 0 and beta > 0:
        return None
    squares = b.pad(b.channels_last(x * x), [0, 0, 0, (size - 1) // 2], [0, 0, 0, size // 2])
    means = b.channels_first(b.op("AveragePool", squares, kernel_shape=[1, size], strides=[1, 1]))
    return x * b.op("Pow", means * alpha + node.attrs["bias"], b.const(-beta, x.dtype))


@missing_kernels.rule("Size")
def _size(b: Builder, node: Node) -> Value | None:
    """Replace a Size with the product of the shape, for float16 and for the types that have no kernel."""
    is_fine = node[0].dtype != np.float16 and b.supports(node.op, node[0].dtype)
    return None if is_fine else b.reduce("Prod", b.shape(node[0]))


@missing_kernels.rule("ConstantOfShape")
def _constant_of_shape(b: Builder, node: Node) -> Value | None:
    """Replace a ConstantOfShape with an Expand of its value, if its type has no kernel."""
    schema, dtype = b.schema(node.op), node.output.dtype
    if schema is None or can_run(schema, schema.output_type(0), dtype):
        return None
    return b.expand(node.attrs["value"].reshape(()), node[0])


@missing_kernels.rule("ScatterElements", "ScatterND")
def _combining_scatter(b: Builder, node: Node) -> Value | None:
    """Compute a scatter with a reduction in float32, if it is on 16-bit floats or on booleans.

    Those types have a kernel, but it fails at run time when it has to combine two values.
    """
    dtype = node[0].dtype
    is_narrow = dtype == BOOL or (is_float(dtype) and dtype.itemsize == 2)
    if node.attrs.get("reduction", "none") == "none" or not is_narrow:
        return None
    start, updates = b.cast(node[0], FLOAT32), b.cast(node[2], FLOAT32)
    return b.cast(b.op(node.op, start, node[1], updates, **node.attrs), dtype)


@missing_kernels.rule("Cast")
def _cast(b: Builder, node: Node) -> None:
    """Refuse a Cast from or to a type that has no kernel. No other cast could get around that."""
    schema = b.schema(node.op)
    for variable, value in (("T1", node[0]), ("T2", node.output)):
        if schema and value.dtype is not UNKNOWN and not can_run(schema, variable, value.dtype):
            raise _refusal(b, node, variable, value.dtype)


@missing_kernels.rule(ANY_OP)
def _in_another_type(b: Builder, node: Node) -> list[Value] | None:
    """Cast each input whose type has no kernel to a stand-in, and cast the results back.

    The stand-ins are chosen by the type variables of the op's schema, since all inputs of one variable must
    keep one type.
    """
    schema = None if node.domain or node.subgraphs or node.op == "Cast" else b.schema(node.op)
    if schema is None:
        return None
    stand_ins = {}
    for i, value in enumerate(node.inputs):
        if value is None or value.dtype is UNKNOWN:
            continue
        variable = schema.input_type(i)
        if not runs_in_every_release(schema, variable, value.dtype):
            stand_in = _stand_in(b, node, schema, variable, value.dtype)
            if stand_in != value.dtype:
                stand_ins[variable] = stand_in
    if not stand_ins:
        return None
    inputs = [
        b.cast(value, stand_ins.get(schema.input_type(i), value.dtype)) if value else None
        for i, value in enumerate(node.inputs)
    ]
    results = b.ops(node.op, len(node.outputs), *inputs, **node.attrs)
    if node.op in ("ReduceMax", "ReduceMin") and node.output.dtype.kind == "i":
        limits = np.iinfo(node.output.dtype)  # the extreme of no elements is the limit of their type
        results = [b.op("Clip", results[0], limits.min, limits.max)]
    return [b.cast(result, output.dtype) for result, output in zip(results, node.outputs)]


def _stand_in(b: Builder, node: Node, schema: Schema, variable: str, dtype: DType) -> DType:
    """Choose a type that has a kernel and gives the same result as `dtype`, or refuse the node.

    That is `dtype` itself if only it will do, and newer releases have its kernel. float32 stands in for
    float64 only if the user allows it.
    """
    exact = [candidate for candidate in _CANDIDATES if _is_exact(node, dtype, candidate)]
    for has_kernel, candidates in ((runs_in_every_release, exact), (can_run, [dtype, *exact])):
        for candidate in candidates:
            if has_kernel(schema, variable, candidate):
                return candidate
    if dtype == FLOAT64 and can_run(schema, variable, FLOAT32):
        if not may_narrow_float64(b):
            raise UnsupportedError(f"onnxruntime cannot run {_described(node, dtype)}; {ALLOW_FLOAT32}")
        b.note(f"{node.op} is computed in float32, because onnxruntime has no float64 kernel for it")
        return FLOAT32
    raise _refusal(b, node, variable, dtype)


def _described(node: Node, dtype: DType) -> str:
    """Return how a message names the op on this type, with the source's node if that is known."""
    what = f"ONNX's {node.op} on {'strings' if dtype == STRING else dtype}"
    return f"{what} (for {node.origin.op} {node.origin.name})" if node.origin.op else what


def _refusal(b: Builder, node: Node, variable: str, dtype: DType) -> UnsupportedError:
    """Make the error for an op that has no kernel. It names another opset if that has one."""
    what = _described(node, dtype)
    for later in versions(node.op):
        if later.since > b.opset and can_run(later, variable, dtype):
            return OpsetError(what, later.since)
    for earlier in reversed(versions(node.op)):
        if earlier.since < b.opset and can_run(earlier, variable, dtype):
            limit = min(version.since for version in versions(node.op) if version.since > earlier.since) - 1
            return UnsupportedError(f"onnxruntime cannot run {what} at this opset; pass --opset {limit}")
    return UnsupportedError(f"onnxruntime cannot run {what}; cast to another type in the model")


def _is_exact(node: Node, dtype: DType, stand_in: DType) -> bool:
    """Tell whether the node gives the same result if it computes in `stand_in` and casts back to `dtype`."""
    if is_float(dtype):
        return stand_in.kind == "f" and stand_in.itemsize > dtype.itemsize
    if dtype.kind not in "biu":
        return False
    if stand_in.kind == "f":
        return node.op in _SELECTING and stand_in.itemsize > dtype.itemsize
    ignores_sign = node.op in _SIGNLESS and (node.op != "Unique" or node.attrs.get("sorted") == 0)
    return np.can_cast(dtype, stand_in) or (ignores_sign and stand_in.itemsize >= dtype.itemsize)
