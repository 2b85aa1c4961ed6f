"""Image files, which are neither read nor written."""

from flow2onnx.translate.registry import refuse

refuse(
    "DecodeImage DecodeJpeg DecodeAndCropJpeg DecodePng DecodeGif DecodeBmp DecodeWebP",
    "an ONNX model cannot read image files; decode them before the model, and name the pixels in --inputs",
)
refuse(
    "EncodeJpeg EncodeJpegVariableQuality EncodePng",
    "ONNX cannot write image files; name the pixels in --outputs and encode them afterwards",
)
