"""Lowering one model to one precision: the search, and the figures and the verdict on its result."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.precision.budget import Choice, Trials
from flow2onnx.precision.calls import Call, Interface
from flow2onnx.precision.evidence import Evidence, Layer, Survey
from flow2onnx.precision.judging import Judge, Prepared
from flow2onnx.precision.measurement import DECIBEL_LIMIT, Measurement
from flow2onnx.precision.meter import target_runtimes
from flow2onnx.precision.outputs import not_floats
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.scheme import Scheme, watch_name
from flow2onnx.precision.schemes import make_scheme
from flow2onnx.precision.shared_weights import SharedWeights
from flow2onnx.precision.verdict import output_error, within_budget
from flow2onnx.runtimes import Arrays
from flow2onnx.verify import Status, Verdict
from flow2onnx.writer import Draft

_PLOTTED_BATCHES = 4


class Lowered(NamedTuple):
    """The model that is to be written, with the verdict on it."""

    builder: Builder
    verdict: Verdict | None
    evidence: Evidence | None = None  # None if the model stays in float32. A note then says why.
    nodes: Collection[Node] = ()  # the main node of each lowered layer, in the float32 model
    survey: Survey | None = None  # what `--precision auto` has tried
    judged: Sequence[int] = ()  # the numbers of the batches on which it was measured


class Found(NamedTuple):
    """The result of the search for one precision."""

    scheme: Scheme
    choice: Choice
    draft: Draft  # the lowered model as a temporary file, which is removed when the judge is closed
    outputs: Sequence[Measurement]  # the errors of the chosen variant, under the names that the user knows
    build_failure: str | None  # why a target's runtime rejects the file


def lower_to_scheme(
    judge: Judge, prepared: Prepared, watched: Sequence[Value], shared: SharedWeights
) -> Lowered:
    """Search for the layers that can have the judge's precision within the budget, and judge the result.

    The tensors in `watched` are held to the budget beside the outputs.
    """
    found = search_layers(judge, prepared, watched, shared)
    if isinstance(found, str):
        judge.b.note(f"--precision {judge.precision.name} has no effect: {found}")
        return Lowered(judge.b, prepared.samples.verdict)
    return with_verdict(judge, prepared, found)


def search_layers(
    judge: Judge, prepared: Prepared, watched: Sequence[Value], shared: SharedWeights
) -> Found | str:
    """Choose the layers to lower and write their file, or return the reason why no layer can be lowered."""
    precision, meter, samples = judge.precision, judge.meter, prepared.samples
    scheme = make_scheme(judge, prepared, shared)
    scheme.leave_in_float32(shared.is_needed_in_float32, "shares weights that a signature needs in float32")
    if not scheme.layers:
        why = next(iter(scheme.out_of_range.values()), None)
        return "the model has no layer that it can lower" + (f", as the first one {why}" if why else "")
    choice = Trials(
        scheme, judge.flow, watched, samples, prepared.masks, meter, precision.budget, judge.progress
    ).choose()

    draft = meter.write(scheme.variant(choice.lowered, (), choice.widened), precision.name)
    inner_names = {watch_name(i): value.node.origin.name for i, value in enumerate(watched) if value.node}
    # A watched tensor is reported under its node's name. It is no output of the file, so it is marked as not
    # lowered: too few samples for its figure then do not make the verdict "not verified".
    outputs = [
        replace(each, name=inner_names[each.name], is_lowered=False) if each.name in inner_names else each
        for each in choice.outputs
    ]
    build_only_runtimes = target_runtimes(judge.target, compares=False) if judge.baseline.settings else []
    failure = meter.build_failure(draft.path, timed_feed(judge, prepared), build_only_runtimes)
    return Found(scheme, choice, draft, outputs, failure)


def timed_feed(judge: Judge, prepared: Prepared) -> Arrays:
    """Return the batch on which files are timed."""
    return judge.baseline.timed_feed or next(prepared.samples.feeds(prepared.samples.judged[:1]))


def with_verdict(judge: Judge, prepared: Prepared, found: Found, latencies: Sequence[float] = ()) -> Lowered:
    """Build the model that the search has found, with its figures and its verdict.

    `latencies` are those of the float32 file and the lowered one in onnxruntime, if they are known already.
    """
    precision, meter, samples = judge.precision, judge.meter, prepared.samples
    scheme, choice, draft, outputs, build_failure = found
    judge.progress("timing")
    before, after = latencies or meter.latencies(
        [prepared.plain.path, draft.path], timed_feed(judge, prepared)
    )
    plotted = samples.feeds(samples.judged[:_PLOTTED_BATCHES])
    labels = not_floats(judge.flow)
    evidence = Evidence(
        precision=precision.name,
        min_snr=precision.budget,
        reference=samples.reference,
        samples=samples.count(samples.judged),
        calibration_samples=samples.count(samples.calibration) if samples.holds_out else 0,
        samples_are_generated=precision.sample_inputs is None,
        outputs=[output_error(each, is_float=each.name not in labels) for each in outputs],
        lowered_layers=len(choice.lowered),
        kept_layers=[_layer(scheme, node, kept=why) for node, why in _reasons(scheme, choice).items()],
        widened_layers=[_layer(scheme, node) for node in choice.widened],
        size_before=prepared.plain.size,
        latency_before=before,
        latency_after=after,
        calls_in_a_row=prepared.calls if samples.has_state else 0,
        layers=_errors_by_layer(scheme, choice, plotted) if precision.is_plotted else (),
    )
    verdict = within_budget(evidence, outputs, _ways_out(choice), samples.verdict)
    if verdict and verdict.status == Status.VERIFIED:
        notes = meter.notes_on_defaults(draft.path, {}, precision.budget)
        verdict = replace(verdict, notes=(*verdict.notes, *notes))
    if build_failure:
        verdict = Verdict(Status.MISMATCH, build_failure)
    nodes = [scheme.main_node(node) for node in scheme.nodes_of(choice.lowered)]
    return Lowered(scheme.variant(choice.lowered, (), choice.widened), verdict, evidence, nodes)


def _ways_out(choice: Choice) -> list[str]:
    """Return the advice that the verdict shows if the search has missed the budget."""
    lowered = f"that is with {len(choice.lowered)} of the layers lowered"
    if choice.decibels_with_none_kept > -DECIBEL_LIMIT:
        lowered += f"; with all, it is {choice.decibels_with_none_kept:.1f} dB"
    return [lowered, "lower --min-snr, or choose a higher --precision"]


def _reasons(scheme: Scheme, choice: Choice) -> dict[Node, str]:
    """Return each layer that stays in float32, with the reason. Those with the most error come first."""
    return {
        layer: f"{decibels:.1f} dB alone" if decibels > -DECIBEL_LIMIT else "breaks an output alone"
        for layer, decibels in sorted(choice.kept.items(), key=lambda entry: entry[1])
    } | scheme.out_of_range


def _layer(scheme: Scheme, layer: Node, decibels: float | None = None, kept: str = "") -> Layer:
    node = scheme.main_node(layer)
    return Layer(node.origin.name or node.output.name or node.op, node.op, decibels, kept)


def _errors_by_layer(scheme: Scheme, choice: Choice, feeds: Iterable[Arrays]) -> Sequence[Layer]:
    """Measure each layer's result in the lowered model against that in the float32 one, for the plot."""
    reasons, known = _reasons(scheme, choice), {*scheme.layers, *scheme.out_of_range}
    layers = [node for node in scheme.original.model.graph.nodes if node in known]
    layers = [layer for layer in layers if layer.output.dtype == FLOAT32]
    results = [layer.output for layer in layers]
    lowered, plain = (
        Probe(scheme.simulation(choice.lowered, results, choice.widened)),
        Probe(scheme.variant((), results)),
    )
    calls = (Call(feed, plain.run(feed), {}, 0, continues=False) for feed in feeds)
    decibels = {each.name: each.measured for each in Interface({}, ()).measure(lowered.run, calls)}
    return [
        _layer(scheme, layer, decibels.get(watch_name(index)), reasons.get(layer, ""))
        for index, layer in enumerate(layers)
    ]
