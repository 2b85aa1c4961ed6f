"""The Builder, which infers types and shapes, folds constants and shares equal nodes as ops are added.

It imports `ir`. What a runtime can do, it learns from the `Runtime` that it is given.
"""

from flow2onnx.builder.builder import Builder

__all__ = ["Builder"]
