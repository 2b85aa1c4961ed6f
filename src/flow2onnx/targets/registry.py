"""From the names after `--target` to one Target."""

import importlib
from dataclasses import replace
from functools import reduce

from flow2onnx.errors import UsageError
from flow2onnx.options import IDLE_TARGETS, Options
from flow2onnx.rewrite import Rules
from flow2onnx.targets.onnxruntime.target import ONNXRUNTIME
from flow2onnx.targets.target import Target
from flow2onnx.translate.plugins import load_plugins

_BUILT_IN = {
    "tensorrt": "tensorrt:TENSORRT",
    "openvino": "openvino:OPENVINO",
    "opencv": "opencv:OPENCV",
    "tract": "tract:TRACT",
    "ethos-n": "devices:ETHOS_N",
    "nnapi": "devices:NNAPI",
    "coreml": "devices:COREML",
}
_registered: dict[str, Target] = {}


def register_target(target: Target) -> None:
    """Make `--target` take this target's name."""
    if target.name in (*_BUILT_IN, *IDLE_TARGETS, *_registered):
        raise UsageError(f"there is a target {target.name!r} already: choose another name")
    _registered[target.name] = target


def target_for(options: Options) -> Target:
    """What onnxruntime and all the targets that the user named support."""
    targets = [_named(name) for name in dict.fromkeys(options.targets) if name not in IDLE_TARGETS]
    if options.max_rank:
        targets.append(Target(f"--max-rank {options.max_rank}", max_rank=options.max_rank))
    target = reduce(Target.combined, targets, ONNXRUNTIME)
    if not target.tables and not target.limits and not target.rules.by_op:
        return target
    from flow2onnx.targets.lowerings import LOWERINGS, UNROLLING

    return replace(
        target, preparations=(UNROLLING, *target.preparations), rules=Rules(LOWERINGS, target.rules)
    )


def _named(name: str) -> Target:
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name].split(":")
        target: Target = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
        return target
    load_plugins()
    if name not in _registered:
        choices = ", ".join([*_BUILT_IN, *_registered, *IDLE_TARGETS])
        raise UsageError(f"there is no target {name!r}: choose from {choices}")
    return _registered[name]
