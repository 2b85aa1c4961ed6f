"""Holding a finished file to an error budget, for `flow2onnx verify`.

The file is measured just as `--precision` measures its own result. That needs the source as a float32 graph,
which shows which outputs are labels, which of their elements are masked, and which inputs are state. For a
model with state, that graph also gives the expected outputs of consecutive calls. So the source is converted
once more, and only then is the file measured.
"""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from flow2onnx.ir.dtypes import is_float
from flow2onnx.onnx_file.importer import import_model
from flow2onnx.precision.evidence import Judgement
from flow2onnx.precision.judging import Judge, Prepared
from flow2onnx.precision.measurement import Measurement
from flow2onnx.precision.outputs import not_floats, outputs_behind
from flow2onnx.precision.verdict import output_error, within_budget
from flow2onnx.runtimes.errors import RunError
from flow2onnx.verify import Status, Verdict
from flow2onnx.verify.models.candidate import find_ports


class NotMeasurable(Exception):
    """The file's error cannot be put in dB, for a reason that the ordinary check of a file will show."""


def judge_file(judge: Judge, file: Path, *, needs_real_samples: bool) -> Verdict:
    """Return the verdict on a file that is to stay within the judge's budget.

    `needs_real_samples` is for a file whose budget was met on the user's samples. Such a file promises
    nothing for other kinds of input: int8 clips what lies outside its calibrated ranges, and float16 may
    overflow. So if it misses the budget on generated inputs, that is no mismatch.
    """
    names = _names_in_the_file(judge, file)
    prepared = judge.prepare(())
    if isinstance(prepared, Verdict):
        raise NotMeasurable(f"the source's conversion to float32 is a mismatch too: {prepared.reason}")
    outputs = _measure(judge, file, names)
    judgement = _judgement(judge, prepared, outputs)
    verdict = within_budget(judgement, outputs, (), prepared.samples.verdict)
    assert verdict is not None
    if verdict.status == Status.MISMATCH and judgement.samples_are_generated and needs_real_samples:
        reason = (
            f"the {judgement.precision} file was made for real data, so generated inputs cannot judge it;"
            " pass such data with --sample-inputs"
        )
        notes = (f"on generated inputs, {verdict.reason}",)
        return replace(verdict, status=Status.NOT_VERIFIED, reason=reason, notes=notes)
    if verdict.status == Status.VERIFIED:
        notes_on_defaults = judge.meter.notes_on_defaults(file, names, judgement.min_snr)
        verdict = replace(verdict, notes=(*verdict.notes, *notes_on_defaults))
        # The coverage was measured on our float32 conversion, and says nothing about this file.
        return replace(verdict, reason=_what_was_met(judgement), coverage=None)
    return verdict


def _names_in_the_file(judge: Judge, file: Path) -> dict[str, str]:
    """Return the file's name for each input and output. Another converter may have added `:0` to it."""
    inputs = [value.name for value in judge.flow.graph.inputs]
    try:
        interface = judge.meter.interface_of(file)
        ports = find_ports(inputs, {}, interface.inputs + interface.defaults, "input")
        ports |= find_ports(judge.flow.outputs, {}, interface.outputs, "output")
    except RunError as error:
        raise NotMeasurable(str(error)) from error
    return {name: port.name for name, port in ports.items()}


def _measure(judge: Judge, file: Path, names: dict[str, str]) -> list[Measurement]:
    """Measure each output of the file on the samples that `Judge.prepare` has given to the meter."""

    def path_of(rounds: bool) -> Path:
        if not rounds:
            return file
        return judge.meter.write(import_model(file, judge.target, None).builder, "rounded", rounds=True).path

    outputs = judge.meter.measure_file(cache(path_of), names, partial(judge.progress, "measuring the error"))
    # An output that is equal on all samples usually makes the verdict "not verified". One that depends on
    # no float, such as a size, is exempt, since no precision can change it.
    giving_floats = [node for node in judge.flow.graph.walk() if any(is_float(y.dtype) for y in node.outputs)]
    reached = outputs_behind(judge.flow, giving_floats)
    return [each if each.name in reached or not reached else each.untouched() for each in outputs]


def _judgement(judge: Judge, prepared: Prepared, outputs: list[Measurement]) -> Judgement:
    samples, labels = prepared.samples, not_floats(judge.flow)
    return Judgement(
        precision=judge.precision.name,
        min_snr=judge.precision.budget,
        reference=samples.reference,
        samples=samples.count(samples.judged),
        calibration_samples=0,
        samples_are_generated=judge.precision.sample_inputs is None,
        outputs=[output_error(each, is_float=each.name not in labels) for each in outputs],
    )


def _what_was_met(judgement: Judgement) -> str:
    """Return the reason of a verified file, with the figures of its worst output."""
    with_a_figure = [each for each in judgement.outputs if each.least_decibels is not None]
    worst = min(with_a_figure, key=lambda each: each.least_decibels or 0)
    kind = "generated" if judgement.samples_are_generated else "given"
    return (
        f"{judgement.precision} meets --min-snr {judgement.min_snr:g} against {judgement.reference},"
        f" on {judgement.samples} {kind} samples; the worst output is {worst}"
    )
