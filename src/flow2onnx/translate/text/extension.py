"""The ops that we use of onnxruntime-extensions. We avoid its hashes, which differ from TensorFlow's."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.schemas import ML_DOMAIN
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT64, STRING

DOMAIN = "ai.onnx.contrib"
STRING_OPSET = 20  # the first with StringSplit, StringConcat and RegexFullMatch
BYTES = [bytes([code]).decode(errors="surrogateescape") for code in range(256)]


def has_extension(b: Builder) -> bool:
    return DOMAIN in b.model.domains


def require_extension(b: Builder, limit: str) -> None:
    """`limit` says what standard ONNX cannot do."""
    if not has_extension(b):
        raise UnsupportedError(
            f"standard ONNX {limit}; pass --extra-opset {DOMAIN}:1 to use onnxruntime-extensions,"
            " or do this step before the model"
        )
    b.note(f"the file needs onnxruntime-extensions for the ops of {DOMAIN}")


def note_nul_limit(b: Builder, op: str, way_out: str = "") -> None:
    b.note(f"{op} of onnxruntime-extensions reads a string only up to its first NUL character{way_out}")


def split_into_bytes(b: Builder, strings: Value) -> tuple[Value, Value, Value]:
    """A vector of strings as a sparse tensor of strings of one byte: its indices, values and shape."""
    require_extension(b, "cannot read the bytes of a string")
    indices, values, shape = b.ops("StringSplit", 3, strings, [""], [False], domain=DOMAIN)
    count = b.unknown_dim()
    return (
        b.assume(indices, [count, 2], INT64),
        b.assume(values, [count], STRING),
        b.assume(shape, [2], INT64),
    )


def byte_codes(b: Builder, single_bytes: Value) -> Value:
    codes = {"keys_strings": BYTES[1:], "values_int64s": range(1, 256), "default_int64": 0}
    return b.op("LabelEncoder", single_bytes, domain=ML_DOMAIN, **codes)


def regex_replace(b: Builder, strings: Value, pattern: str, rewrite: str, *, is_global: bool) -> Value:
    """The extension uses RE2, as TensorFlow does."""
    note_nul_limit(b, "StringRegexReplace")
    texts = np.array([pattern], STRING), np.array([rewrite], STRING)
    replaced = b.op("StringRegexReplace", strings, *texts, domain=DOMAIN, global_replace=is_global)
    return b.assume(replaced, strings.known_shape, STRING)
