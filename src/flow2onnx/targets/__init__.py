"""Targets: the opset and the runtime or device that a file is for, and the lowering to what they have.

It imports `rewrite`, `onnx_file` and `translate`. A module that is particular to a runtime is named after it,
and is imported only when the user names that runtime. docs/targets.md shows how the parts fit.
"""

from flow2onnx.targets.lower import lower
from flow2onnx.targets.onnxruntime.target import ONNXRUNTIME
from flow2onnx.targets.registry import register_target, target_for
from flow2onnx.targets.target import Gap, Target

__all__ = ["ONNXRUNTIME", "Gap", "Target", "lower", "register_target", "target_for"]
