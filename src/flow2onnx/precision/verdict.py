"""Giving the verdict on a file of lower precision.

It is "verified" if its float32 version is verified, and each output meets the *budget*. That is the least
ratio of signal to error that the user accepts, given in dB by `--min-snr`.

An output has two figures. The `measured` one is what the samples gave. The `stated` one is what the user is
told, and is lower where the samples leave much doubt. A measured figure below the budget is a mismatch. If
only the stated one is below it, the file is "not verified".
"""

from collections.abc import Sequence
from dataclasses import replace

from flow2onnx.precision.evidence import Judgement, OutputError
from flow2onnx.precision.measurement import (
    FEWEST_CALIBRATING,
    FEWEST_SAMPLES,
    TOO_FEW_SAMPLES,
    TOO_LITTLE_CALIBRATION,
    Measurement,
)
from flow2onnx.verify.verdict import Difference, Status, Verdict


def output_error(output: Measurement, *, is_float: bool) -> OutputError:
    """Return what the user is told of an output: its figures, or why the samples can give none."""
    if output.lack:
        return OutputError(output.name, None, None, output.runtime, None, output.lack, is_float)
    decibels = None if output.is_label else output.stated
    return OutputError(
        output.name, decibels, output.top1, output.runtime, output.least, output.flaw, is_float
    )


def within_budget(
    evidence: Judgement, outputs: Sequence[Measurement], ways_out: Sequence[str], plain: Verdict | None
) -> Verdict | None:
    """Return the verdict on the lowered file. `plain` is that on the float32 one, if verification is on.

    A budget that is missed, or that the samples cannot show to be met, is reported even without verification.
    `ways_out` are suggestions for the user, which become the notes of a mismatch.
    """
    budget = evidence.min_snr
    differences = tuple(
        Difference(each.name, each.measured >= budget, None, shown.figures, shown.decibels, shown.top1)
        for each, shown in zip(outputs, evidence.outputs)
    )
    judged = evidence.reference, evidence.samples, differences
    worst = min(outputs, key=lambda each: each.measured, default=None)
    if worst and worst.measured < budget:
        shortfall = describe_shortfall(worst)
        reason = f"{evidence.precision} misses --min-snr {budget:g}: {shortfall} in {worst.runtime}"
        if evidence.samples_are_generated:
            ways_out = [*ways_out, "the samples were generated: real ones, by --sample-inputs, may do better"]
        return Verdict(Status.MISMATCH, reason, *judged, notes=tuple(ways_out))
    if doubts := _in_doubt(outputs, budget):
        reason = (
            f"{evidence.precision} is not shown to meet --min-snr {budget:g}: {_doubt(doubts[0], evidence)}"
        )
        notes = (f"in float32, {plain.status}: {plain.reason}", *plain.notes) if plain else ()
        return Verdict(Status.NOT_VERIFIED, reason, *judged, notes=notes)
    if plain is None or plain.status != Status.VERIFIED:
        return plain
    reason = f"{evidence.precision} meets --min-snr {budget:g} against {evidence.reference}"
    return replace(
        plain,
        reason=f"{reason}; in float32, {plain.reason}",
        samples=evidence.samples,
        differences=differences,
        notes=(*plain.notes, *_on_uncertain_figures(outputs)),
    )


def is_shown_to_meet(outputs: Sequence[Measurement], budget: float) -> bool:
    """Tell whether each output meets the budget, on samples that leave no doubt about it."""
    return all(each.measured >= budget for each in outputs) and not _in_doubt(outputs, budget)


def _in_doubt(outputs: Sequence[Measurement], budget: float) -> list[Measurement]:
    """Return the outputs for which the samples give no figure, or a stated one below the budget."""
    return [each for each in outputs if each.is_lowered and (each.lack or each.stated < budget)]


def _on_uncertain_figures(outputs: Sequence[Measurement]) -> list[str]:
    """Return a note on each output whose stated figure more samples would raise."""
    return [
        f"the output {each.name!r} reaches {each.measured:.1f} dB on the judged samples, but they are"
        f" too few to promise more than {each.stated:.1f} dB for new inputs; pass more with --sample-inputs"
        for each in outputs
        if each.is_lowered and each.is_uncertain and not each.is_label
    ]


def describe_shortfall(output: Measurement) -> str:
    """Say how the output misses the budget."""
    if output.flaw:
        return f"the output {output.name!r} {output.flaw}"
    if output.is_label:
        return f"only {output.top1:.1%} of the output {output.name!r} are equal ({output.measured:.1f} dB)"
    if output.lack:
        return f"the output {output.name!r} is too far off"
    return f"the output {output.name!r} reaches {output.stated:.1f} dB"


def _doubt(output: Measurement, evidence: Judgement) -> str:
    """Say why the samples do not show that the output meets the budget, and what would."""
    samples = f"{evidence.samples} judged sample{'s' * (evidence.samples != 1)}"
    if evidence.samples_are_generated:
        why = output.lack or "has too uncertain an error"
        return f"the output {output.name!r} {why} on {samples}; pass real data with --sample-inputs"
    if output.lack == TOO_LITTLE_CALIBRATION:  # 3 in 4 samples calibrate, and the others are judged
        return (
            f"{evidence.calibration_samples} samples are too few to tell which ranges new inputs will"
            f" reach; pass more with --sample-inputs, at least {FEWEST_CALIBRATING * 4 // 3} in all"
        )
    if output.lack == TOO_FEW_SAMPLES:
        return (
            f"the output {output.name!r} {output.lack} for a figure; pass more with --sample-inputs, at least"
            f" {FEWEST_SAMPLES} on which it is not empty, stacked along a new first axis"
        )
    if output.lack:
        return f"the output {output.name!r} {output.lack} on {samples}; pass other or more --sample-inputs"
    # Estimate how many more samples would settle it. For labels, ten times as many raise the lower bound by
    # about 20 dB. For floats the bound rises more slowly, so the factor is a fixed guess.
    times = 10 ** ((evidence.min_snr - output.stated) / 20) if output.is_label else 3
    return (
        f"{samples} leave the error of the output {output.name!r} too uncertain; pass more with"
        f" --sample-inputs, about {times + 1:.0f} times as many"
    )
