"""`--precision auto`: trying each precision that applies, and keeping the fastest within the budget."""

from collections.abc import Sequence

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.options import FLOAT32
from flow2onnx.precision.evidence import Candidate, Survey
from flow2onnx.precision.judging import Judge, Prepared
from flow2onnx.precision.one_scheme import Found, Lowered, search_layers, timed_feed, with_verdict
from flow2onnx.precision.schemes import refuse_what_cannot_be_lowered
from flow2onnx.precision.shared_weights import SharedWeights
from flow2onnx.precision.verdict import is_shown_to_meet
from flow2onnx.precision.weight_uses import matrix_behind
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME

# int8-weights is not among them, since it computes just as float32 does.
_TRIED = ("float16", "int8", "int8-dynamic", "int4-weights")
# These speed up only matrix products. Of any other layer, they just store the weights in fewer bits.
_FOR_MATRICES = ("int8-dynamic", "int4-weights")
_LEAST_GAIN = 1.05  # a file has to be this much faster than float32, or the gain may be the timing's noise


def fastest(judge: Judge, prepared: Prepared, watched: Sequence[Value], shared: SharedWeights) -> Lowered:
    """Return the fastest model that meets the budget, which may be the float32 one.

    Its `survey` is the table that the user sees, with a row for each precision that was tried.
    """
    budget, meter = judge.precision.budget, judge.meter
    results = {name: _search(judge.for_precision(name), prepared, watched, shared) for name in _TRIED}
    fit = {name: each for name, each in results.items() if isinstance(each, Found) and _meets(each, budget)}

    # The files are timed together and in turns, so that other load on the machine slows them all alike.
    judge.progress("timing")
    paths = {FLOAT32: prepared.plain.path} | {name: each.draft.path for name, each in fit.items()}
    latencies = dict(zip(paths, meter.final_latencies(list(paths.values()), timed_feed(judge, prepared))))
    chosen = min(paths, key=lambda name: latencies[name] * (1 if name == FLOAT32 else _LEAST_GAIN))

    candidates = [Candidate(FLOAT32, prepared.plain.size, latencies[FLOAT32])]
    candidates += [_candidate(name, each, latencies.get(name)) for name, each in results.items()]
    flags = "" if chosen == FLOAT32 else f"--precision {chosen} --min-snr {budget:g}"
    survey = Survey(chosen, flags, budget, meter.final_runtime.name, candidates)
    if chosen == FLOAT32:
        return Lowered(judge.b, prepared.samples.verdict, survey=survey)
    # The report gives onnxruntime's latencies, so those from another runtime cannot be used for it.
    known = (latencies[FLOAT32], latencies[chosen]) if meter.final_runtime is ONNXRUNTIME else ()
    return with_verdict(judge.for_precision(chosen), prepared, fit[chosen], known)._replace(survey=survey)


def _search(judge: Judge, prepared: Prepared, watched: Sequence[Value], shared: SharedWeights) -> Found | str:
    """Search for the layers that can have the judge's precision, or return why that does not apply."""
    try:
        refuse_what_cannot_be_lowered(judge.b, judge.target, judge.precision.name)
        if judge.precision.name == "int8" and not prepared.samples.holds_out:
            return "it needs --sample-inputs, with at least 16 samples"
        if judge.precision.name in _FOR_MATRICES and not any(map(matrix_behind, judge.b.model.graph.walk())):
            return "the model has no matrix product, so it would compute just as float32 does"
        return search_layers(judge, prepared, watched, shared)
    except UnsupportedError as error:
        return str(error).partition("\n")[0]


def _meets(found: Found, budget: float) -> bool:
    return is_shown_to_meet(found.outputs, budget) and not found.build_failure


def _candidate(name: str, result: Found | str, latency: float | None) -> Candidate:
    """Return the table's row for a precision. It has the lowest ratio of signal to error of any output."""
    if isinstance(result, str):
        return Candidate(name, why_not=result)
    figures = [each.stated for each in result.outputs if not each.lack and not each.is_label]
    missed = (result.build_failure or "it is not shown to meet the budget") if latency is None else ""
    return Candidate(name, result.draft.size, latency, min(figures, default=None), missed)
