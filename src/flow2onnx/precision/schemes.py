"""The `Scheme` that stands for each value of `--precision`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.precision.dataflow import Dataflow
from flow2onnx.precision.float16 import Float16
from flow2onnx.precision.growth import find_growth
from flow2onnx.precision.int4 import Int4Weights
from flow2onnx.precision.int8 import Int8
from flow2onnx.precision.int8_dynamic import Int8Dynamic
from flow2onnx.precision.judging import Judge, Prepared
from flow2onnx.precision.needs import needs_of
from flow2onnx.precision.scheme import Scheme
from flow2onnx.precision.shared_weights import SharedWeights
from flow2onnx.precision.weights import Int8Weights
from flow2onnx.runtimes import Arrays
from flow2onnx.targets import Target


def refuse_what_cannot_be_lowered(b: Builder, target: Target, name: str) -> None:
    """Refuse a model that a precision cannot apply to, as far as that shows without running it."""
    if any(node.op in ("QuantizeLinear", "DynamicQuantizeLinear") for node in b.model.graph.walk()):
        raise UnsupportedError(
            "the model is quantized already: leave out --precision, or start from its float version,"
            " which --dequantize makes of a TensorFlow Lite model"
        )
    needs_of(name).check(b, target)


def make_scheme(judge: Judge, prepared: Prepared, shared: SharedWeights) -> Scheme:
    """Return the scheme of the judge's precision, calibrated if it needs that."""
    b, target, precision, samples = judge.b, judge.target, judge.precision, prepared.samples
    has_user_samples = precision.sample_inputs is not None
    bounded_inputs = _bounded_inputs(judge.flow, prepared.input_levels) if has_user_samples else ()
    growth = find_growth(judge.flow, bounded_inputs)
    on_batch = partial(judge.progress, "calibrating")
    feeds = _Repeatable(partial(samples.calibration_feeds, on_batch))
    ordinary = _Repeatable(partial(samples.calibration_feeds, on_batch, with_extremes=False))
    match precision.name:
        case "float16":
            return Float16(b, feeds, growth, prepared.switches)
        case "int8-weights":
            return Int8Weights(b, target, growth, shared.forms)
        case "int8-dynamic":
            return Int8Dynamic(b, target, ordinary, growth, shared.forms, fits_rounding=samples.holds_out)
        case "int4-weights":
            return Int4Weights(b, target, ordinary, growth, shared.constants, fits_rounding=samples.holds_out)
    groups = samples.groups(samples.calibration)
    return Int8(b, target, feeds, growth, groups, shared.forms, samples.keep_outputs)


class _Repeatable:
    """Feeds that can be gone through again and again, and are read anew each time."""

    def __init__(self, read: Callable[[], Iterator[Arrays]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Arrays]:
        return self._read()


def _bounded_inputs(flow: Dataflow, levels: Mapping[str, Collection[float]]) -> set[str]:
    """Return the inputs that are taken to stay within the range of the user's samples: masks and pictures.

    `levels` holds the values of each input that has at most two. A mask holds only 0 and 1, and any input of
    more than two dims counts as a picture.
    """
    masks = {name for name, numbers in levels.items() if set(numbers) <= {0, 1}}
    return masks | {value.name for value in flow.graph.inputs if len(value.known_shape or ()) > 2}
