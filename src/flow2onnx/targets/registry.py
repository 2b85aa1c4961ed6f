"""Finds the targets that `--target` names, built in or from a plug-in, and combines them into one."""

import importlib
from dataclasses import replace

from flow2onnx.builder import Builder
from flow2onnx.errors import UsageError
from flow2onnx.options import IDLE_TARGETS, Options
from flow2onnx.rewrite import Rules
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.onnxruntime.target import ONNXRUNTIME, RUNNER
from flow2onnx.targets.releases import Releases
from flow2onnx.targets.target import Edit, Passes, Target, target_of
from flow2onnx.translate.plugins import load_plugins

# Where each built-in `Target` or `Releases` stands in this package, as "module:attribute". Its module is
# imported on use.
_BUILT_IN = {
    "onnxruntime": "onnxruntime.by_name:ONNXRUNTIME_RELEASES",
    "tensorrt": "tensorrt:TENSORRT",
    "openvino": "openvino:OPENVINO",
    "opencv": "opencv:OPENCV",
    "tract": "tract:TRACT",
    "web": "web:WEB",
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
    """Return the target of a job: the default one, combined with each that the options name.

    It also carries the losses that the user accepts, such as float32 in place of float64. If it has rules or
    can refuse a node, it gets the rules of `decompositions/` too, which replace ops that a runtime lacks.
    """
    allowances = Allowances(options.allows_float32_for_float64, frozenset(options.fits_int32))
    target = replace(ONNXRUNTIME, allowances=allowances, python=options.target_python)
    names = [name for name in dict.fromkeys(options.targets) if name not in IDLE_TARGETS]
    _refuse_two_versions(names)
    for name in names:
        named = _named(name, options)
        target = target.combined(named)
        if named.when_alone and len(names) == 1:
            target = replace(target.combined(named.when_alone), name=target.name)
    if options.target_python:
        target = _checked_in_other_python(target, names)
    if options.max_rank:
        target = target.combined(Target(f"--max-rank {options.max_rank}", max_rank=options.max_rank))
    if options.fits_int32:
        target = _starting_with(_check_names_of_fits_int32, target)
    if target.can_refuse or target.rules.by_op:
        from flow2onnx.targets.decompositions import DECOMPOSITIONS, UNROLLING

        target = replace(_starting_with(UNROLLING, target), rules=Rules(DECOMPOSITIONS, target.rules))
    return target


def built_in(name: str) -> Target | Releases:
    """Import and return the built-in target of this name."""
    module, attribute = _BUILT_IN[name].split(":")
    found: Target | Releases = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
    return found


def _named(name: str, options: Options) -> Target:
    """Return the target that `--target NAME` or `--target NAME:VERSION` means.

    Installed plug-ins are loaded only if it is not a built-in one.
    """
    runtime, colon, version = name.partition(":")
    if runtime in _BUILT_IN:
        found = built_in(runtime)
        if isinstance(found, Releases):
            opset = options.opset if options.is_opset_settled else None
            return found.target(version, options.releases_left_out, opset)
        if not colon:
            return found
    else:
        load_plugins()
        if name in _registered:
            return _registered[name]
    choices = [*_BUILT_IN, *_registered, *IDLE_TARGETS]
    if runtime in choices:
        raise UsageError(f"the target {runtime} takes no version: write --target {runtime}")
    raise UsageError(f"there is no target {name!r}: choose from {', '.join(choices)}")


def _refuse_two_versions(names: list[str]) -> None:
    """Refuse two names for one runtime, such as "opencv:4.12" and "opencv:5". The older covers both."""
    by_runtime: dict[str, str] = {}
    for name in names:
        runtime = name.partition(":")[0]
        if runtime in _BUILT_IN and by_runtime.setdefault(runtime, name) != name:
            raise UsageError(
                f"--target names both {by_runtime[runtime]} and {name}: name only the oldest release that"
                " has to run the file, or no version for as many as possible"
            )


def _checked_in_other_python(target: Target, names: list[str]) -> Target:
    """Make the check in the environment of `--target-python` run onnxruntime too, where that is meant.

    It is meant if `--target` names onnxruntime, or if no named target has a runtime to check the file in.
    Without `--target-python`, onnxruntime is not among the runners, since verification uses ours anyway.
    """
    if target.runners and not any(name.partition(":")[0] == ONNXRUNTIME.name for name in names):
        return target
    served = [
        replace(each, runners=(RUNNER,)) if each.runtime == ONNXRUNTIME.name else each
        for each in target.served
    ]
    return replace(target, runners=(*target.runners, RUNNER), served=tuple(served))


def _starting_with(edit: Edit, target: Target) -> Target:
    """Return the target with `edit` as the first of the passes that run before its rules."""
    return replace(target, passes=Passes(before_rules=(edit,)).combined(target.passes))


def _check_names_of_fits_int32(b: Builder) -> None:
    """Raise an error if `--fits-int32` names no input, also where no target needs the declaration."""
    target_of(b).allowances.inputs_that_fit_int32(b.model)
