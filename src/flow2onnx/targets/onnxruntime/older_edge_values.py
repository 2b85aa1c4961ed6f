"""Rules for the older kernels that are wrong only for a NaN, an infinity, or an axis without elements.

These workarounds cost time on every input, and in every release. So they apply only if the user names a
release that needs them, as in `--target onnxruntime:1.20`. Each set of rules is named after the last known
release that needs it, so that target gets `up_to_1_20` and `up_to_1_23`.
"""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.value_facts import holds_sizes, may_be_nan
from flow2onnx.ir import Node, Value, dims
from flow2onnx.ir.dtypes import FLOAT16, FLOAT32, INT64
from flow2onnx.rewrite import Rules
from flow2onnx.targets.onnxruntime.cures import cured_copy

up_to_1_18, up_to_1_20, up_to_1_23 = Rules(), Rules(), Rules()

_RUNTIME = "older onnxruntime"


def _is_cured(node: Node) -> bool:
    """Tell whether one of these rules made the node. They keep its op, and would else apply to it again."""
    return _RUNTIME in node.origin.cured_for


def _nan_or_zero(b: Builder, x: Value) -> Value:
    """Return a tensor that has the NaNs of `x`, and 0 everywhere else."""
    return b.op("Clip", x, 0, 0)


def _may_be_zero(size: dims.Dim) -> bool:
    return dims.bounds(size)[0] < 1


@up_to_1_18.rule("Max", "Min")
def _extreme_with_nan(b: Builder, node: Node) -> Value | None:
    """Make a Max or a Min give NaN wherever an operand is NaN, which the kernel may fail to do.

    Max(x, y)  ->  Max(x, y) - Clip(x, 0, 0) - Clip(y, 0, 0), where each Clip gives NaN or 0
    """
    suspects = [x for x in node.operands if may_be_nan(x)]
    if _is_cured(node) or not suspects or any(x.is_const and x.shape == () for x in node.operands):
        return None  # the kernel for a scalar operand is right
    result = cured_copy(b, node, _RUNTIME)
    for x in suspects:
        result = result - _nan_or_zero(b, x)
    return result


@up_to_1_18.rule("MatMul")
def _sum_of_no_products(b: Builder, node: Node) -> Value | None:
    """Give zeros for a product whose inner size is 0, where the kernel leaves its result uninitialized."""
    x, y = node.operands
    if _is_cured(node) or x.known_shape is None or y.known_shape is None:
        return None
    if not (_may_be_zero(x.shape[-1]) and _may_be_zero(y.shape[-min(2, y.rank)])):
        return None
    return b.where(b.dim(x, -1) > 0, cured_copy(b, node, _RUNTIME), 0)


@up_to_1_20.rule("Sqrt")
def _root_of_infinity(b: Builder, node: Node) -> Value | None:
    """Give infinity as the root of infinity, where the kernel for AVX-512 gives NaN."""
    x = node[0]
    if _is_cured(node) or x.dtype not in (FLOAT32, FLOAT16):
        return None
    return b.where(x > float(np.finfo(x.dtype).max), x, cured_copy(b, node, _RUNTIME))


@up_to_1_23.rule("Erf")
def _error_function_of_nan(b: Builder, node: Node) -> Value | None:
    """Give NaN as the Erf of NaN, where the kernel gives 1.

    The Erf in a Gelu is left alone, since the Gelu multiplies by x, which brings the NaN back.
    """
    if _is_cured(node) or not may_be_nan(node[0]) or _is_in_gelu(node):
        return None
    return cured_copy(b, node, _RUNTIME) - _nan_or_zero(b, node[0])


def _is_in_gelu(erf: Node) -> bool:
    """Tell whether the Erf looks like the one in a Gelu, x * (Erf(x / constant) + constant).

    Its input must be x divided or multiplied by a constant, and each node two steps after it a Mul by x. The
    op in between is not checked.
    """
    scaling = erf[0].made_by("Div", "Mul")
    products = [after for each in erf.output.consumers for y in each.outputs for after in y.consumers]
    if scaling is None or not scaling[1].is_const or any(each.op != "Add" for each in erf.output.consumers):
        return False
    return bool(products) and all(each.op == "Mul" and scaling[0] in each.inputs for each in products)


@up_to_1_23.rule("ReduceMax", "ReduceMin")
def _extreme_of_no_integers(b: Builder, node: Node) -> Value | None:
    """Make an integer ReduceMax over an empty axis give the type's minimum, and a ReduceMin its maximum.

    The kernel gives 0 or an error there. So each reduced axis that may be empty is padded with that value.
    """
    x = node[0]
    if _is_cured(node) or x.dtype.kind not in "iu" or x.known_shape is None or node.optional(1):
        return None
    axes = [axis for axis in node.attrs.get("axes", range(x.rank)) if _may_be_zero(x.shape[axis])]
    if not axes or holds_sizes(x):
        return None
    b.origin = node.origin.cured(_RUNTIME)
    limits = np.iinfo(x.dtype)
    fill = b.const(limits.min if node.op == "ReduceMax" else limits.max, x.dtype)
    after = [int(axis in axes) for axis in range(x.rank)]
    return b.op(node.op, b.op("Pad", x, b.const([0] * x.rank + after, INT64), fill), **node.attrs)


@up_to_1_23.rule("TopK")
def _top_of_no_rows(b: Builder, node: Node) -> list[Value] | None:
    """Pad a TopK's input by one along each other axis that may be empty, and slice that off the results.

    The kernel divides by the number of rows that it searches, which must therefore not be 0.
    """
    x = node[0]
    if _is_cured(node) or x.known_shape is None:
        return None
    axes = [axis for axis, size in enumerate(x.shape) if axis != node.attrs["axis"] and _may_be_zero(size)]
    if not axes:
        return None
    b.origin = node.origin.cured(_RUNTIME)
    padded = b.pad(x, [0] * x.rank, [int(axis in axes) for axis in range(x.rank)])
    results = b.ops("TopK", 2, padded, node[1], **node.attrs)
    return [b.slice(each, [0] * len(axes), [-1] * len(axes), axes) for each in results]
