"""Linear algebra. ONNX has only Det, so each algorithm is a loop over whole rows or columns."""
