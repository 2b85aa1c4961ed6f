"""Image files, which onnxruntime can neither read nor write."""

from typing import Any, NoReturn

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.translate.registry import tf_op


@tf_op("DecodeImage", "DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeGif", "DecodeBmp", "DecodeWebP")
def decode(b: Builder, *inputs: Value, **_: Any) -> NoReturn:
    raise UnsupportedError(
        "onnxruntime cannot read image files; decode them before the model, and name the pixels in --inputs"
    )


@tf_op("EncodeJpeg", "EncodeJpegVariableQuality", "EncodePng")
def encode(b: Builder, *inputs: Value, **_: Any) -> NoReturn:
    raise UnsupportedError(
        "ONNX cannot write image files; name the pixels in --outputs and encode them afterwards"
    )
