"""The ops of onnxruntime's own domain that we write.

They are allowed only if onnxruntime is the only `--target`, without a version or with the newest one.
"""

from collections.abc import Sequence
from typing import Any

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Shape
from flow2onnx.ir.dtypes import DType

DOMAIN = "com.microsoft"
# The first known release that runs each op in all the forms that we write.
FIRST_RELEASES = {
    "Attention": "1.18",
    "GatherBlockQuantized": "1.23",
    "GroupQueryAttention": "1.23",
    "MatMulNBits": "1.23",
    "SkipSimplifiedLayerNormalization": "1.18",
}


def own_op(b: Builder, op: str, inputs: Sequence[Value], dtype: DType, shape: Shape, **attrs: Any) -> Value:
    """Add one of these ops. The Builder has no schema for it, so the caller gives its type and shape."""
    return own_ops(b, op, inputs, dtype, [shape], **attrs)[0]


def own_ops(
    b: Builder, op: str, inputs: Sequence[Value | None], dtype: DType, shapes: Sequence[Shape], **attrs: Any
) -> list[Value]:
    """Add such an op that has several outputs of one type, one for each of `shapes`."""
    b.model.domains.setdefault(DOMAIN, 1)
    outputs = b.ops(op, len(shapes), *inputs, domain=DOMAIN, **attrs)
    return [b.assume(output, shape, dtype) for output, shape in zip(outputs, shapes)]
