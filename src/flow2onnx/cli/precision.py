"""The rows of the summary that tell what a lower precision gained and cost."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flow2onnx.cli.rows import readable_size, shortened

if TYPE_CHECKING:
    from flow2onnx.precision.evidence import Evidence, Survey

_MOST_LAYERS = 8  # without --verbose, the rows "in 8 bits" and "in float32" each list at most this many


def precision_rows(evidence: Evidence, size: int, *, verbose: bool) -> dict[str, list[str]]:
    """Return the summary's rows on a lower precision, as texts by label. `size` is that of the new file."""
    kept = [f"{layer.name} ({layer.op}): {layer.kept}" for layer in evidence.kept_layers]
    widened = [f"{layer.name} ({layer.op})" for layer in evidence.widened_layers]
    if not verbose:
        kept, widened = shortened(kept, _MOST_LAYERS), shortened(widened, _MOST_LAYERS)
    samples = f"against {evidence.reference}, on {_counted(evidence.samples, 'sample')}"
    if evidence.samples_are_generated:
        samples += " of generated inputs"
    if evidence.calibration_samples:
        samples += f" besides the {evidence.calibration_samples} that calibrated"
    if evidence.calls_in_a_row:
        samples += f", in {evidence.calls_in_a_row} calls in a row"
    latencies = f"{evidence.latency_before:.3g} ms -> {evidence.latency_after:.3g} ms"
    return {
        "precision": [f"{evidence.precision} in {_counted(evidence.lowered_layers, 'layer')}"],
        **({"in 8 bits": widened} if widened else {}),
        "in float32": kept,
        "size": [f"{readable_size(evidence.size_before)} -> {readable_size(size)}"],
        "latency": [f"{latencies} in onnxruntime, on one thread of this CPU"],
        "error": [*map(str, evidence.outputs), samples],
    }


def survey_rows(survey: Survey) -> list[str]:
    """Return the table of what `--precision auto` has tried, and a line on how to get its choice again."""
    rows = [f"{'':13}{'size':>9}{'latency':>11}{'error':>9}"]
    for each in survey.candidates:
        if each.size is None:
            rows.append(f"{each.precision:13}not tried: {each.why_not}")
            continue
        latency = "" if each.latency is None else f"{each.latency:.3g} ms"
        decibels = "" if each.decibels is None else f"{each.decibels:.1f} dB"
        remark = "chosen" if each.precision == survey.chosen else each.why_not
        rows.append(
            f"{each.precision:13}{readable_size(each.size):>9}{latency:>11}{decibels:>9}  {remark}".rstrip()
        )
    again = f"pass {survey.flags}" if survey.flags else "leave out --precision and --min-snr"
    return [*rows, f"timed in {survey.runtime}; timing varies, so to write this very file again, {again}"]


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
