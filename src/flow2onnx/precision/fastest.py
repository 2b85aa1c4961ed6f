"""`--precision auto`: trying each precision that applies, and keeping the fastest within the budget."""

from collections.abc import Sequence

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.options import FLOAT32
from flow2onnx.precision.evidence import Candidate, Survey
from flow2onnx.precision.judging import Judge, Prepared
from flow2onnx.precision.one_scheme import Lowered, lower_to_scheme
from flow2onnx.precision.schemes import refuse_what_cannot_be_lowered
from flow2onnx.precision.shared_weights import SharedWeights

# int8-weights is not among them, since it computes just as float32 does.
_TRIED = ("float16", "int8", "int8-dynamic", "int4-weights")
_LEAST_GAIN = 1.05  # a file has to be this much faster than float32, or the gain may be the timing's noise


def fastest(judge: Judge, prepared: Prepared, watched: Sequence[Value], shared: SharedWeights) -> Lowered:
    """Return the fastest model that meets the budget, which may be the float32 one, with a table of all."""
    results: dict[str, Lowered] = {}
    why_not: dict[str, str] = {}
    for name in _TRIED:
        try:
            results[name] = _lowered(judge.for_precision(name), prepared, watched, shared)
        except UnsupportedError as error:
            why_not[name] = str(error).partition("\n")[0]

    # The files are timed together and in turns, so that other load on the machine slows them all alike.
    judge.progress("timing")
    drafts = {FLOAT32: prepared.plain} | {name: each.draft for name, each in results.items() if each.draft}
    timed = [FLOAT32, *(name for name, each in results.items() if each.meets_budget)]
    feed = next(prepared.samples.feeds(prepared.samples.judged[:1]))
    latencies = dict(zip(timed, judge.meter.final_latencies([drafts[name].path for name in timed], feed)))
    chosen = min(timed, key=lambda name: latencies[name] * (1 if name == FLOAT32 else _LEAST_GAIN))

    candidates = [Candidate(FLOAT32, prepared.plain.size, latencies[FLOAT32])]
    for name in _TRIED:
        if name in why_not:
            candidates.append(Candidate(name, why_not=why_not[name]))
        else:
            missed = "" if name in timed else "it is not shown to meet the budget"
            candidates.append(
                Candidate(name, drafts[name].size, latencies.get(name), _decibels(results[name]), missed)
            )
    budget = judge.precision.budget
    flags = "" if chosen == FLOAT32 else f"--precision {chosen} --min-snr {budget:g}"
    survey = Survey(chosen, flags, budget, judge.meter.final_runtime.name, candidates)
    return results.get(chosen, Lowered(judge.b, prepared.samples.verdict))._replace(survey=survey)


def _lowered(judge: Judge, prepared: Prepared, watched: Sequence[Value], shared: SharedWeights) -> Lowered:
    """Lower the model to the judge's precision, or raise an error that says why that does not apply."""
    refuse_what_cannot_be_lowered(judge.b, judge.target, judge.precision.name)
    if judge.precision.name == "int8" and not prepared.samples.holds_out:
        raise UnsupportedError("it needs --sample-inputs, with at least 16 samples")
    notes = list(judge.b.model.notes)
    lowered = lower_to_scheme(judge, prepared, watched, shared)
    if lowered.evidence is None:
        judge.b.model.notes[:] = notes  # the table says it instead
        raise UnsupportedError("the model has no layer that it can lower")
    return lowered


def _decibels(lowered: Lowered) -> float | None:
    """Return the lowest signal-to-noise ratio among the outputs, or None if no output has one."""
    outputs = lowered.evidence.outputs if lowered.evidence else ()
    return min((each.decibels for each in outputs if each.decibels is not None), default=None)
