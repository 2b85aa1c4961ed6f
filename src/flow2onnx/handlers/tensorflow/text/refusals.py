"""String ops that are not converted, each with the reason."""

from flow2onnx.handlers.tensorflow.text.strings import OUTSIDE
from flow2onnx.translate.registry import refuse

refuse(
    "DecodePaddedRaw DecodeRaw EncodeBase64 ParseTensor UnicodeTranscode",
    f"ONNX's strings hold UTF-8 text, and no other bytes; {OUTSIDE}",
)
refuse("UnicodeDecodeWithOffsets", "offsets are not supported; use tf.strings.unicode_decode")
refuse("Fingerprint", "it is not supported; use tf.strings.to_hash_bucket_fast")
refuse("SparseCrossHashed", "a cross with a salt is not supported; use tf.sparse.cross_hashed")
