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
FIRST_RELEASES = {"Attention": "1.18", "GatherBlockQuantized": "1.23", "MatMulNBits": "1.23"}


def own_op(b: Builder, op: str, inputs: Sequence[Value], dtype: DType, shape: Shape, **attrs: Any) -> Value:
    """Add one of these ops. The Builder has no schema for it, so the caller gives its type and shape."""
    b.model.domains.setdefault(DOMAIN, 1)
    return b.assume(b.op(op, *inputs, domain=DOMAIN, **attrs), shape, dtype)
