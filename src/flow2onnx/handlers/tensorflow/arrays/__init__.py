"""Ops that make tensors or move their elements, and compute nothing on them."""
