"""ONNX's protobuf classes without the rest of the `onnx` package, whose import takes a second."""

import importlib.util
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["AttributeProto", "GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    _folder = Path(importlib.util.find_spec("onnx").origin).parent
    _generated = runpy.run_path(str(_folder / "onnx_ml_pb2.py"))
    globals().update({name: _generated[name] for name in __all__})
