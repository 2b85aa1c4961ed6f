"""The two sides of a check, the source and the ONNX file, as things that can be run."""
