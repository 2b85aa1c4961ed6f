"""Image files cannot be written. `serialized.py` has the decoders."""

from flow2onnx.translate.registry import refuse

refuse(
    "EncodeJpeg EncodeJpegVariableQuality EncodePng",
    "ONNX cannot write image files; name the pixels in --outputs and encode them afterwards",
)
