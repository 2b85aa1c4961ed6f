"""The source and the ONNX file as things to run. Imports the runners, tolerances and samples."""
