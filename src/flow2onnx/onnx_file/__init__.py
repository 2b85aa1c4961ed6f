"""ONNX's protobuf, both ways: `encoder` writes a model, and `importer` reads one from any exporter.

It imports `builder` and `files`.
"""
