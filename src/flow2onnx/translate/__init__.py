"""From the source graph to an ONNX graph: the handler registry, plug-ins, and the walk that calls handlers.

It imports `readers` and `builder`. It knows the handlers only through the registry.
"""
