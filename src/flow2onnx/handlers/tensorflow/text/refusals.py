"""String ops that standard ONNX cannot express, each with the reason."""

import functools
from typing import Any, NoReturn

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.text.strings import OUTSIDE
from flow2onnx.translate.registry import tf_op

REASONS = {
    "ONNX cannot read or write the single bytes or characters of a string": (
        "DecodeBase64 DecodePaddedRaw DecodeRaw EncodeBase64 Substr UnicodeDecode UnicodeDecodeWithOffsets "
        "UnicodeEncode UnicodeTranscode"
    ),
    "ONNX cannot hash a string or a feature cross": "Fingerprint SparseCrossHashed",
    "ONNX has no op for a cross of sparse features": "RaggedCross SparseCross SparseCrossV2",
    "ONNX cannot parse serialized examples or tensors": (
        "ParseExample ParseExampleV2 ParseSequenceExampleV2 ParseSingleExample ParseTensor"
    ),
}


def _refuse(reason: str, b: Builder, *inputs: Any, **attrs: Any) -> NoReturn:
    raise UnsupportedError(f"{reason}; {OUTSIDE}")


for _reason, _ops in REASONS.items():
    tf_op(*_ops.split())(functools.partial(_refuse, _reason))
