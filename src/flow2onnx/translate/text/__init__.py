"""Text ops whose ONNX form depends on their neighbours, or that are cheaper for all columns at once.

A handler adds one of the private ops of `private_ops`. When the whole graph is translated, `expansion`
replaces them with standard ops, or with those of onnxruntime-extensions where the user allows it.
"""
