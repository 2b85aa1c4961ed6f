"""Targets: the opset and the runtime or device that a file is for, and the lowering to what they have.

It imports `rewrite` and `onnx_file`. A module that is particular to a runtime is named after it.
"""

from functools import reduce

from flow2onnx.options import RANK_LIMITS, Options
from flow2onnx.targets.lower import lower
from flow2onnx.targets.onnxruntime.target import ONNXRUNTIME
from flow2onnx.targets.target import Target

__all__ = ["ONNXRUNTIME", "Target", "lower", "target_for"]


def target_for(options: Options) -> Target:
    """What onnxruntime and all the targets that the user named support."""
    targets = [Target(name, max_rank=RANK_LIMITS.get(name)) for name in options.targets]
    if options.max_rank:
        targets.append(Target(f"--max-rank {options.max_rank}", max_rank=options.max_rank))
    return reduce(Target.combined, targets, ONNXRUNTIME)
