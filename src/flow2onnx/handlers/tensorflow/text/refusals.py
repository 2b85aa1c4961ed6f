"""String ops that standard ONNX cannot express, each with the reason."""

from flow2onnx.handlers.tensorflow.text.strings import OUTSIDE
from flow2onnx.translate.registry import refuse

refuse(
    "DecodeBase64 DecodePaddedRaw DecodeRaw EncodeBase64 Substr UnicodeDecode UnicodeDecodeWithOffsets"
    " UnicodeEncode UnicodeTranscode",
    f"ONNX cannot read or write the single bytes or characters of a string; {OUTSIDE}",
)
refuse("Fingerprint SparseCrossHashed", f"ONNX cannot hash a string or a feature cross; {OUTSIDE}")
refuse("RaggedCross SparseCross SparseCrossV2", f"ONNX has no op for a cross of sparse features; {OUTSIDE}")
refuse(
    "ParseExample ParseExampleV2 ParseSequenceExampleV2 ParseSingleExample ParseTensor",
    f"ONNX cannot parse serialized examples or tensors; {OUTSIDE}",
)
