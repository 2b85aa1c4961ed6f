"""How far the source's own outputs move when its inputs change by no more than rounding does.

A deep network magnifies such a change, and a near tie falls either way. The file is no more at fault for
that than the source is.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.readers.source import SourceNode
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.models.tensorflow_graph import exported_program
from flow2onnx.verify.runners import Array, Arrays, onnxruntime
from flow2onnx.verify.runners.child_process import Child, RunError
from flow2onnx.verify.runners.tensorflow import TensorFlowRunner
from flow2onnx.verify.samples.search import Sample
from flow2onnx.verify.tolerances import ABSENT, spread_of

Spreads = Mapping[str, Array | None]  # how far rounding moves each value of each output
Neighbourhood = tuple[Arrays, Sequence[Arrays]]  # outputs, and others that lie close by
_INTERPOLATES = re.compile("Resize(?!Nearest)|ScaleAndTranslate|ProjectiveTransform|GridSample")
_PAIRS = 4
_MOST_PARAMETERS = 8  # a shorter vector may hold the scales of a Resize, and is no weight


class RoundingNoise:
    """Keeps what it has measured, for the next file or runtime that is off on the same sample."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._complete: list[tuple[Sample, list[Spreads]]] = []

    def spreads(self, sample: Sample) -> Iterator[Spreads]:
        """Estimates that take ever more runs of the source."""
        for known, estimates in self._complete:
            if known is sample:
                yield from estimates
                return
        estimates = []
        for base, others in _neighbourhoods(self._reference, sample):
            estimates.append(
                {name: spread_of(base[name], [n.get(name, ABSENT) for n in others]) for name in base}
            )
            yield estimates[-1]
        self._complete.append((sample, estimates))


def _neighbourhoods(reference: Reference, sample: Sample) -> Iterator[Neighbourhood]:
    """Each has more neighbours than the last. They come in opposite pairs, so that one crosses a tie."""
    neighbours: list[Arrays] = []
    with suppress(RunError):
        for seed in range(_PAIRS):
            feeds = [_perturbed_feed(reference, sample.feed, seed, sign) for sign in (1, -1)]
            if all(feeds[0][name] is array for name, array in sample.feed.items()):
                break
            neighbours += map(reference.run, feeds)
            yield sample.expected, neighbours
    yield from _with_perturbed_weights(reference, sample)


def _rounding_error(reference: Reference, feed: Arrays) -> float:
    """As a share of a value. Interpolation rounds a coordinate too, by more the further it is from zero."""
    usual = reference.tolerance.perturbation
    if not reference.find(lambda node: bool(_INTERPOLATES.search(node.op))):
        return usual
    longest = max((size for x in feed.values() if not isinstance(x, list) for size in x.shape[1:]), default=0)
    return max(usual, 2 * longest * float(np.finfo(np.float32).eps))


def _perturbed_feed(reference: Reference, feed: Arrays, seed: int, sign: int) -> Arrays:
    rng, tolerance, perturbed = np.random.default_rng(seed), reference.tolerance, dict(feed)
    size = _rounding_error(reference, feed)
    hints = {spec.name: spec.hint for spec in reference.specs}
    for name, array in feed.items():
        if isinstance(array, list):
            continue
        if name in tolerance.scales:
            steps = sign * rng.integers(-1, 2, array.shape)
            if array.dtype.kind == "f":
                perturbed[name] = np.asarray(array + steps * tolerance.scales[name], array.dtype)
            else:
                info = np.iinfo(array.dtype)
                perturbed[name] = np.asarray(np.clip(array + steps, info.min, info.max), array.dtype)
        elif _has_fractions(array):
            # A value that the graph compares the input with is no result of rounding.
            moved = _perturbed(array, sign * size, rng)
            exact = np.array([value for value, is_exact in hints[name].thresholds if is_exact], array.dtype)
            perturbed[name] = np.where(np.isin(array, exact), array, moved)
    return perturbed


def _has_fractions(array: Array) -> bool:
    """Whole numbers may be ids or a mask, which no rounding touches."""
    return array.dtype.kind == "f" and bool((array != np.rint(array)).any())


def _perturbed(array: Array, size: float, rng: np.random.Generator) -> Array:
    return np.asarray(array * (1 + size * rng.standard_normal(array.shape, np.float32)), array.dtype)


def _with_perturbed_weights(reference: Reference, sample: Sample) -> Iterator[Neighbourhood]:
    """For a model whose inputs are tokens or bytes, or whose first layers saturate."""

    def run(size: float, seed: int) -> Arrays:
        if source.provenance.format == "onnx":
            child.load(
                onnxruntime.Runner, _perturbed_onnx(source.provenance.options["model"], size, seed), False
            )
        else:
            rng, nodes = np.random.default_rng(seed), dict(source.nodes)
            for node in filter(_is_weight, source.nodes.values()):
                value = _perturbed(node.attrs["value"], size, rng)
                nodes[node.name] = replace(node, attrs={**node.attrs, "value": value})
            child.load(TensorFlowRunner, exported_program(replace(source, nodes=nodes)))
        outputs: Arrays = child.call("run", sample.feed, limits=reference.limits)
        return outputs

    source, size = reference.graph.model, _rounding_error(reference, sample.feed)
    if source.provenance.format != "onnx" and not any(map(_is_weight, source.nodes.values())):
        return
    neighbours: list[Arrays] = []
    with suppress(RunError, Flow2OnnxError), Child(environment=reference.environment()) as child:
        base = run(0, 0)
        for seed in range(_PAIRS):
            neighbours += [run(sign * size, seed) for sign in (1, -1)]
            yield base, neighbours


def _is_weight(node: SourceNode) -> bool:
    value = node.attrs.get("value")
    return isinstance(value, np.ndarray) and value.ndim > 1 and _has_fractions(value)


def _perturbed_onnx(model: Path | bytes, size: float, seed: int) -> bytes:
    """Vectors count too, as they are all the floats that a quantized model has."""
    import onnx
    from google.protobuf.message import EncodeError

    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    rng = np.random.default_rng(seed)
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.size > _MOST_PARAMETERS and _has_fractions(array):
            tensor.CopyFrom(onnx.numpy_helper.from_array(_perturbed(array, size, rng), tensor.name))
    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise RunError("the model is too large to be perturbed") from error
