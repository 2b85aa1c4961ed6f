"""The stage between the optimizer and the target: from a float32 model to the smallest within the budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import FLOAT32, is_float
from flow2onnx.ir.edits import dependencies
from flow2onnx.options import Precision, Progress
from flow2onnx.precision.budget import Choice, choose
from flow2onnx.precision.evidence import Evidence, Layer
from flow2onnx.precision.float16 import Float16
from flow2onnx.precision.meter import (
    ONNXRUNTIME,
    REAL_ROUNDING,
    Meter,
    Runtime,
    compare,
    latencies,
    target_runtimes,
)
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.samples import Feeds, Original, Samples
from flow2onnx.precision.scheme import Scheme, watch_name, watching
from flow2onnx.precision.verdict import within_budget
from flow2onnx.precision.weights import Int8Weights
from flow2onnx.targets import Target
from flow2onnx.targets.shared_weights import store_shared_weights_once
from flow2onnx.verify import Status, Verdict
from flow2onnx.verify.runners.child_process import Child, RunError

__all__ = ["Original", "lower_precision"]

_PLOTTED_BATCHES = 4


class Lowered(NamedTuple):
    builder: Builder
    verdict: Verdict | None
    evidence: Evidence | None = None  # None if the model stays as it was, of which a note tells


def lower_precision(
    b: Builder, target: Target, precision: Precision, original: Original, progress: Progress
) -> Lowered:
    """Verify the float32 model, lower it, and hold the result to the budget."""
    _refuse_what_cannot_be_lowered(b, precision)
    store_shared_weights_once(b)
    for constant in b.model.graph.constants():  # or a folded weight is computed anew for each variant
        constant.load = partial(np.asarray, np.asarray(constant.array(), order="C"))
    try:
        with TemporaryDirectory(prefix="flow2onnx-") as folder, Child() as child:
            meter = Meter(Path(folder), child, target, _runtimes(precision, target, original))
            return _lower(b, target, precision, original, meter, progress)
    except RunError as error:
        raise UnsupportedError(
            f"--precision {precision.name} has to run the model, and cannot: {error}"
        ) from error


def _lower(
    b: Builder, target: Target, precision: Precision, original: Original, meter: Meter, progress: Progress
) -> Lowered:
    progress("verifying float32" if original.settings else "making samples")
    plain = meter.write(watching(b, ()).builder, "plain")
    watched = _stand_ins_for_outputs(b)
    run_plain = Probe(watching(b, watched).builder).run
    with Samples(original, precision, plain.path, run_plain, target.runners) as samples:
        if samples.verdict and samples.verdict.status == Status.MISMATCH:
            b.note(f"the file stays in float32, which has to match before {precision.name} can")
            return Lowered(b, samples.verdict)
        for index, (feed, expected) in enumerate(samples.with_expected_outputs()):
            progress("running the samples", index / len(samples.judged))
            meter.add(feed, expected)

    scheme = _scheme(
        b, target, precision, samples.feeds(samples.calibration, partial(progress, "calibrating"))
    )
    if not scheme.layers:
        b.note(f"--precision {precision.name} has no effect: the model has no layer that it can lower")
        return Lowered(b, samples.verdict)
    choice = choose(scheme, precision.budget, meter, samples.feeds(samples.calibration), watched, progress)

    progress("timing")
    judged = samples.feeds(samples.judged)
    (feed,) = judged.some(1)
    result = meter.write(scheme.variant(choice.lowered), "result")
    labels = {watch_name(i): value.node.origin.name for i, value in enumerate(watched) if value.node}
    before, after = latencies([plain.path, result.path], feed)
    evidence = Evidence(
        precision=precision.name,
        min_snr=precision.budget,
        reference=samples.reference,
        samples=samples.count(samples.judged),
        calibration_samples=samples.count(samples.calibration) if precision.name == "int8" else 0,
        samples_are_generated=precision.sample_inputs is None,
        outputs=[replace(output, name=labels.get(output.name, output.name)) for output in choice.outputs],
        lowered_layers=len(choice.lowered),
        kept_layers=[_layer(scheme, node, kept=why) for node, why in _reasons(scheme, choice).items()],
        size_before=plain.size,
        latency_before=before,
        latency_after=after,
        layers=_errors_by_layer(scheme, choice, judged) if precision.is_plotted else (),
    )
    verdict = within_budget(evidence, choice.decibels_with_none_kept, samples.verdict)
    builders = target_runtimes(target, compares=False) if original.settings else []
    if failure := meter.build_failure(result.path, feed, builders):
        verdict = Verdict(Status.MISMATCH, failure)
    return Lowered(scheme.variant(choice.lowered), verdict, evidence)


def _refuse_what_cannot_be_lowered(b: Builder, precision: Precision) -> None:
    if any(node.op in ("QuantizeLinear", "DynamicQuantizeLinear") for node in b.model.graph.walk()):
        raise UnsupportedError(
            "the model is quantized already: leave out --precision, or start from its float version,"
            " which --dequantize makes of a TensorFlow Lite model"
        )
    if precision.name == "int8" and b.model.is_foreign and b.opset < 13:
        raise UnsupportedError(
            f"int8 with a scale per channel needs opset 13, and the model has {b.opset}: raise it with"
            " onnx.version_converter, or pass --precision int8-weights"
        )
    if precision.name == "int8":
        b.require(13, "int8 with a scale per channel")


def _runtimes(precision: Precision, target: Target, original: Original) -> list[Runtime]:
    runtimes = [REAL_ROUNDING, ONNXRUNTIME] if precision.name == "float16" else [ONNXRUNTIME]
    return runtimes + (target_runtimes(target, compares=True) if original.settings else [])


def _scheme(b: Builder, target: Target, precision: Precision, feeds: Feeds) -> Scheme:
    if precision.name == "float16":
        return Float16(b, feeds)
    if precision.name == "int8-weights":
        return Int8Weights(b, target)
    from flow2onnx.precision.int8 import Int8  # onnxruntime's quantization tools are slow to import

    return Int8(b, target, feeds)


def _stand_ins_for_outputs(b: Builder) -> list[Value]:
    """If no output is a float, as with labels, the budget holds for the last floats in front of them."""
    graph = b.model.graph
    if any(is_float(value.dtype) for value in graph.outputs):
        return []
    found = list(graph.outputs)
    for value in found:  # which grows
        if value.node and value.dtype != FLOAT32 and value.node.op not in ("Shape", "Size"):
            found += [source for source in dependencies(value.node) if source not in found]
    return [value for value in found if value.node and value.dtype == FLOAT32 and not value.type_proto]


def _reasons(scheme: Scheme, choice: Choice) -> dict[Node, str]:
    """Why each layer stays in float32."""
    return {
        layer: f"{decibels:.1f} dB alone" for layer, decibels in choice.kept.items()
    } | scheme.out_of_range


def _layer(scheme: Scheme, layer: Node, decibels: float | None = None, kept: str = "") -> Layer:
    node = scheme.main_node(layer)
    return Layer(node.origin.name or node.output.name or node.op, node.op, decibels, kept)


def _errors_by_layer(scheme: Scheme, choice: Choice, feeds: Feeds) -> Sequence[Layer]:
    """Each layer's result in the lowered model, against that in the float32 one."""
    reasons, known = _reasons(scheme, choice), {*scheme.layers, *scheme.out_of_range}
    layers = [node for node in scheme.original.model.graph.nodes if node in known]
    layers = [layer for layer in layers if layer.output.dtype == FLOAT32]
    results = [layer.output for layer in layers]
    lowered, plain = (Probe(scheme.variant(chosen, results)) for chosen in (choice.lowered, ()))
    pairs = ((lowered.run(feed), plain.run(feed)) for feed in feeds.some(_PLOTTED_BATCHES))
    decibels = {error.name: error.decibels for error in compare(pairs)}
    return [
        _layer(scheme, layer, decibels.get(watch_name(index)), reasons.get(layer, ""))
        for index, layer in enumerate(layers)
    ]
