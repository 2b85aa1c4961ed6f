"""Measuring how far the source's own outputs move when its inputs change by no more than rounding does.

A deep network magnifies such a change, and a near tie falls either way. The file is no more at fault for that
than the source is. So we run the source on *neighbours* of a sample, whose floats differ by about 1e-5 of
themselves. The furthest that an output value moves among them is its *spread*, and `tolerances.py` lets the
file be off by a few spreads.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.files import release_pages
from flow2onnx.runtimes import Array, Arrays
from flow2onnx.runtimes.child_process import Child, Limits
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.tensorflow import TensorFlowRunner, in_batches
from flow2onnx.verify.instruments.perturbed import PerturbedRunner, has_fractions, perturbed
from flow2onnx.verify.models.onnx_original import onnx_original
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.models.tensorflow.programs import exported_program
from flow2onnx.verify.models.tensorflow.variables import is_large_weight
from flow2onnx.verify.samples.spec import Sample
from flow2onnx.verify.tolerances import ABSENT, spread_of

Spreads = Mapping[str, Array | None]  # For each output. None if rounding changes even its shape.
# Takes a feed, a size and a seed. Runs the source with its weights changed at random by that relative size.
RunPerturbed = Callable[[Arrays, float, int], Arrays]

_INTERPOLATES = re.compile("Resize(?!Nearest)|ScaleAndTranslate|ProjectiveTransform|GridSample")
# Neighbours come in pairs, which change in opposite ways, so that one of the two crosses a near tie.
_PAIRS = 4


class _Neighbourhood(NamedTuple):
    """The source's outputs for a sample, and for the neighbours that have been run so far."""

    base: Arrays
    neighbours: Sequence[Arrays]


class RoundingNoise:
    """Measures spreads, and keeps them for the next file or runtime that is off on the same sample.

    If the source is an ONNX file, the copy of it whose weights are perturbed is loaded once for all samples.
    Its child process lasts until `stack` closes.
    """

    def __init__(
        self,
        reference: Reference,
        stack: ExitStack,
        start_unrounded: Callable[[], Reference | None] = lambda: None,
    ) -> None:
        self.reference = reference
        self._stack = stack
        self._start_unrounded = start_unrounded
        self._complete: list[tuple[Sample, list[Spreads]]] = []

    @cached_property
    def unrounded(self) -> "RoundingNoise | None":
        """The same for a source in bfloat16 when it computes in float32. It is loaded on first use."""
        reference = self._start_unrounded()
        return RoundingNoise(reference, self._stack) if reference else None

    def spreads(self, sample: Sample) -> Iterator[Spreads]:
        """Yield one estimate of the spreads after another, each of which takes two more runs of the source.

        The caller stops at the first that explains its differences. The first estimates come from changed
        inputs, and the later ones from changed weights.
        """
        for known, estimates in self._complete:
            if known is sample:
                yield from estimates
                return
        estimates = []
        by_inputs = _with_perturbed_inputs(self.reference, sample)
        for neighbourhood in chain(by_inputs, self._with_perturbed_weights(sample)):
            estimates.append(_spreads_in(neighbourhood))
            yield estimates[-1]
        self._complete.append((sample, estimates))

    def _with_perturbed_weights(self, sample: Sample) -> Iterator[_Neighbourhood]:
        """Yield the outputs for weights that differ by a rounding error, with one more pair each time.

        This is for a model whose inputs cannot be changed that little, such as tokens or bytes, or whose
        first layers saturate. It needs a second copy of the source, in a child of its own.
        """
        reference, source = self.reference, self.reference.graph.model
        is_onnx = onnx_original(source) is not None
        if not is_onnx and not any(_is_weight(node.attrs.get("value")) for node in source.nodes.values()):
            return
        size = _rounding_error(reference, sample.feed)
        neighbours: list[Arrays] = []
        with suppress(RunError, Flow2OnnxError), ExitStack() as stack:
            reference.progress("verifying: measuring how far rounding moves the source")
            run = self._in_onnxruntime if is_onnx else _load_in_tensorflow(reference, stack)
            # The copy may round otherwise than the source's own runtime, so it is compared with itself.
            base = run(sample.feed, 0, 0)
            for seed in range(_PAIRS):
                neighbours += [run(sample.feed, sign * size, seed) for sign in (1, -1)]
                yield _Neighbourhood(base, neighbours)

    @cached_property
    def _in_onnxruntime(self) -> RunPerturbed:
        reference = self.reference
        child = self._stack.enter_context(Child())
        runner = child.open(PerturbedRunner, onnx_original(reference.graph.model), limits=reference.limits)
        return partial(runner.call, "run_perturbed")


def _spreads_in(neighbourhood: _Neighbourhood) -> Spreads:
    base, neighbours = neighbourhood
    return {name: spread_of(base[name], [each.get(name, ABSENT) for each in neighbours]) for name in base}


def _rounding_error(reference: Reference, feed: Arrays) -> float:
    """Return the size of a rounding error, as a share of a value.

    It is larger in a graph that interpolates, since a coordinate is rounded too, and by more the further
    it is from zero.
    """
    usual = reference.tolerance.perturbation
    if not reference.find(lambda node: bool(_INTERPOLATES.search(node.op))):
        return usual
    arrays = [array for array in feed.values() if not isinstance(array, list)]
    longest_side = max((size for array in arrays for size in array.shape[1:]), default=0)
    return max(usual, 2 * longest_side * float(np.finfo(np.float32).eps))


def _with_perturbed_inputs(reference: Reference, sample: Sample) -> Iterator[_Neighbourhood]:
    """Yield the outputs for inputs that differ by a rounding error, with one more pair each time."""
    neighbours: list[Arrays] = []
    with suppress(RunError):
        for seed in range(_PAIRS):
            feeds = [_perturbed_feed(reference, sample.feed, seed, sign) for sign in (1, -1)]
            if all(feeds[0][name] is array for name, array in sample.feed.items()):
                return  # No input can be changed that little.
            neighbours += map(reference.run, feeds)
            yield _Neighbourhood(sample.expected, neighbours)


def _perturbed_feed(reference: Reference, feed: Arrays, seed: int, sign: int) -> Arrays:
    """Change float inputs by a rounding error, and quantized ones by up to one step."""
    rng = np.random.default_rng(seed)
    size = _rounding_error(reference, feed)
    scales = reference.tolerance.scales
    hints = {spec.name: spec.hint for spec in reference.specs}
    changed = dict(feed)
    for name, array in feed.items():
        if isinstance(array, list):
            continue
        if name in scales:
            steps = np.asarray(sign * rng.integers(-1, 2, array.shape))
            changed[name] = _moved_by_steps(array, steps, scales[name])
        elif has_fractions(array):
            # A value that the graph compares the input with must stay. To move it would excuse `>=` for `>`.
            exact = np.array([value for value, is_exact in hints[name].thresholds if is_exact], array.dtype)
            changed[name] = np.where(np.isin(array, exact), array, perturbed(array, sign * size, rng))
    return changed


def _moved_by_steps(array: Array, steps: Array, scale: float) -> Array:
    """Add steps of quantization to an input, which holds either the integers or the floats they stand for."""
    if array.dtype.kind == "f":
        return np.asarray(array + steps * scale, array.dtype)
    info = np.iinfo(array.dtype)
    return np.asarray(np.clip(array + steps, info.min, info.max), array.dtype)


def _load_in_tensorflow(reference: Reference, stack: ExitStack) -> RunPerturbed:
    """Load the graph, as flow2onnx read it, in a child that lasts until `stack` closes.

    The new values are made and sent a batch at a time, so this process never holds a copy of them all.
    """
    child = stack.enter_context(Child(environment=reference.environment()))
    program = exported_program(reference.graph.model, lambda x: is_large_weight(x) or _is_weight(x))
    runner = child.open(TensorFlowRunner, program, reference.op_libraries, limits=reference.limits)
    weights = [weight for weight in program.weights if _is_weight(weight.value)]
    release_pages()

    def run(feed: Arrays, size: float, seed: int) -> Arrays:
        if size:
            rng = np.random.default_rng(seed)
            changed = (weight._replace(value=perturbed(weight.value, size, rng)) for weight in weights)
            for batch in in_batches(changed):
                runner.call("assign", batch, limits=Limits())
                release_pages()
        return runner.run(feed)

    return run


def _is_weight(value: object) -> bool:
    """Tell whether a constant is a matrix or a kernel of floats.

    A vector may hold sizes or scales instead.
    """
    return isinstance(value, np.ndarray) and value.ndim > 1 and has_fractions(value)
