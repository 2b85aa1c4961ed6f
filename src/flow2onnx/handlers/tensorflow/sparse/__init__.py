"""Sparse and ragged tensors, which TensorFlow itself keeps as several ordinary ones."""
