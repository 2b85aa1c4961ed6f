"""The file in a target's runtime, on the samples that it passed in onnxruntime.

A target names a module with `NAME`, `library()` and `Runner(model)`, whose `run` takes and gives arrays by
the file's names. With `COMPARES = False`, the runtime only builds the model for one sample's shapes.
"""

import importlib
from dataclasses import replace

from flow2onnx.verify.compare.comparison import Comparison
from flow2onnx.verify.models.candidate import Candidate
from flow2onnx.verify.runners.child_process import Child, Limits, Missing, RunError, Stopped
from flow2onnx.verify.runners.onnxruntime import Model
from flow2onnx.verify.verdict import Cause, Status, Verdict

_BUILD_LIMITS = Limits(600, 2**32)


def check_in_target(
    runner: str, model: Model, candidate: Candidate, passed: Comparison, verdict: Verdict
) -> Verdict:
    """`verdict`, with what this runtime adds to it."""
    module, samples = importlib.import_module(runner), passed.compared
    name = module.NAME
    cause = Cause("target", f"the file is right in onnxruntime, and wrong in {name}", name)
    try:
        with Child(module.library) as child:
            child.load(module.Runner, model, limits=_BUILD_LIMITS)
            if not getattr(module, "COMPARES", True):
                for sample in samples[:1]:
                    child.call("run", candidate.file_feed(sample.feed), limits=_BUILD_LIMITS)
                return replace(
                    verdict, reason=f"{verdict.reason}; builds in {name}; numbers checked in onnxruntime"
                )
            run = candidate.in_child(child, _BUILD_LIMITS).run
            comparison = Comparison(
                passed.reference, passed.tolerance, passed.noise, run, lambda _: cause, name
            )
            if mismatch := comparison.first_mismatch(samples):
                return replace(mismatch, reason=f"in {name}, {mismatch.reason}")
    except (Missing, Stopped) as error:
        reason = f"the file was not checked in {name}: {error}"
        notes = (f"in onnxruntime, {verdict.status}: {verdict.reason}", *verdict.notes)
        return replace(verdict, status=Status.NOT_VERIFIED, reason=reason, notes=notes)
    except RunError as error:
        return replace(
            verdict, status=Status.MISMATCH, reason=f"{name} cannot load the file: {error}", cause=cause
        )
    return replace(verdict, reason=f"{verdict.reason}; matches in {name} too")
