"""The verdict on a file of lower precision: that on its float32 version, and the budget."""

from dataclasses import replace

from flow2onnx.precision.evidence import Evidence
from flow2onnx.precision.meter import least_decibels
from flow2onnx.verify.verdict import Difference, Status, Verdict


def within_budget(evidence: Evidence, with_none_kept: float, plain: Verdict | None) -> Verdict | None:
    """`plain` is None if verification is off. A missed budget is a mismatch even then."""
    budget, precision = evidence.min_snr, evidence.precision
    floats = [output for output in evidence.outputs if output.decibels is not None]
    differences = tuple(
        Difference(output.name, least_decibels([output]) >= budget, None, f"{output.decibels:.1f} dB")
        for output in floats
    )
    worst = min(floats, key=lambda output: least_decibels([output]), default=None)
    if worst and (reached := least_decibels([worst])) < budget:
        reason = (
            f"{precision} misses --min-snr {budget:g}: the output {worst.name!r} reaches {reached:.1f} dB"
            f" in {worst.runtime}"
        )
        notes = [
            f"that is with {evidence.lowered_layers} of the layers lowered; with all, it is"
            f" {with_none_kept:.1f} dB",
            "lower --min-snr, or choose a higher --precision",
        ]
        if evidence.samples_are_generated:
            notes.append("the samples were generated: real ones, by --sample-inputs, may do better")
        return Verdict(
            Status.MISMATCH, reason, evidence.reference, evidence.samples, differences, notes=tuple(notes)
        )
    if plain is None or plain.status != Status.VERIFIED:
        return plain
    if worst is None:
        return replace(plain, status=Status.NOT_VERIFIED, reason="the model has no floats to measure in dB")
    reason = (
        f"{precision} meets --min-snr {budget:g} against {evidence.reference}; in float32, {plain.reason}"
    )
    return replace(plain, reason=reason, samples=evidence.samples, differences=differences)
