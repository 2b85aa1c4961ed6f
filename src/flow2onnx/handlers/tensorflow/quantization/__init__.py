"""Quantization: TensorFlow's ops that simulate it, and those that convert to and from integers."""
