"""Getting ready to measure: all that has to be known of a float32 model before a lower precision is judged.

The search for a precision and the check of a finished file both start here, so they measure alike.

The *judged* samples are those on which the error is measured, as opposed to those that calibrate. A *call* is
one batch of samples together with the outputs that are expected for it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.options import Precision, Progress
from flow2onnx.precision.baseline import Baseline
from flow2onnx.precision.calls import Interface
from flow2onnx.precision.dataflow import Dataflow
from flow2onnx.precision.masks import Masks
from flow2onnx.precision.meter import REAL_ROUNDING, Meter, target_runtimes
from flow2onnx.precision.needs import needs_of
from flow2onnx.precision.outputs import amounts_among_integers, not_floats, random_sources
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.ready_weights import make_weights_ready
from flow2onnx.precision.samples import Float32File, Samples
from flow2onnx.precision.scheme import watching
from flow2onnx.precision.switches import Switches, find_switches, levels_of_inputs
from flow2onnx.runtimes import Run
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME
from flow2onnx.targets import Target
from flow2onnx.targets.checking import file_runtimes
from flow2onnx.verify import Status, Verdict
from flow2onnx.writer import Draft

_REPEATED_BATCHES = 16  # are run twice, to see whether a model with a random op is random


@dataclass(frozen=True)
class Prepared:
    """What `Judge.prepare` has found out about the float32 model and its samples."""

    plain: Draft  # the float32 file
    samples: Samples
    input_levels: Mapping[str, set[float]]  # the values of each input that has at most two, such as a mask
    switches: Switches  # the tensors that hold only a few different numbers, whatever the data
    masks: Masks  # finds the elements of the outputs that a mask has set, which are no signal
    calls: int  # the number of calls on which a file is measured


@dataclass(frozen=True)
class Judge:
    """A float32 model, its source, and the meter that measures files against them."""

    b: Builder
    flow: Dataflow
    target: Target
    precision: Precision
    baseline: Baseline
    meter: Meter
    progress: Progress

    def for_precision(self, name: str) -> "Judge":
        """Return a judge for one of the precisions that `auto` tries, with the same samples and budget."""
        meter = self.meter.with_first(REAL_ROUNDING) if needs_of(name).is_float16 else self.meter
        return replace(self, precision=replace(self.precision, name=name, is_plotted=False), meter=meter)

    def prepare(self, watched: Sequence[Value], fewest_to_hold_out: float = math.inf) -> Prepared | Verdict:
        """Verify the float32 model, and give the meter the judged calls.

        If the float32 model does not match its source, that verdict is returned in place of a `Prepared`.

        The tensors in `watched` are measured beside the outputs. If the user has given at least
        `fewest_to_hold_out` batches, only some of them judge, and the others are left for calibration.
        """
        b, flow, progress = self.b, self.flow, self.progress
        progress("verifying float32" if self.baseline.settings else "making samples")
        plain = self.meter.write(watching(b, ()).builder, "plain")
        run = Probe(watching(b, watched).builder).run
        file = Float32File(plain.path, run, self.meter.interface, bool(not_floats(flow)))
        # What a runtime's default settings do is measured on the lowered file, which is the one that ships.
        runtimes = [replace(each, has_other_defaults=False) for each in file_runtimes(self.target)]
        with Samples(self.baseline, self.precision, file, runtimes, progress) as samples:
            if samples.verdict and samples.verdict.status == Status.MISMATCH:
                return samples.verdict
            self._refuse_a_random_model(run, samples)
            samples.make_ids_like_text(b)
            samples.divide(fewest_to_hold_out)
            input_levels = levels_of_inputs(samples.feeds(range(len(samples))))
            switches = find_switches(flow.graph, input_levels)
            masks = Masks(b, flow, switches, watched)
            calls = len(samples.groups(samples.judged))
            for index, call in enumerate(samples.judged_calls(masks)):
                progress("running the samples", min(index / calls, 1))
                self.meter.add(call)
        return Prepared(plain, samples, input_levels, switches, masks, calls)

    def _refuse_a_random_model(self, run: Run, samples: Samples) -> None:
        """Refuse a model whose outputs differ between two runs, since its own noise would pass for the error.

        A random op alone is no reason: it may stand in a branch for training, which the samples do not take.
        """
        sources = random_sources(self.flow)
        if not sources:
            return
        for feed in samples.feeds(range(len(samples))[:_REPEATED_BATCHES]):
            first, second = run(feed), run(feed)
            for name, node in sources.items():
                if np.array_equal(first[name], second[name], equal_nan=first[name].dtype.kind == "f"):
                    continue
                raise UnsupportedError(
                    f"the model is random: its output {name!r} depends on the {node.origin.op or node.op} op"
                    f" {node.origin.name!r}, so the error of {self.precision.name} cannot be measured. If"
                    " that is dropout or augmentation, export the model with training=False. Otherwise make"
                    " the random numbers an input, or leave out --precision"
                )


@contextmanager
def judging(
    b: Builder, target: Target, precision: Precision, baseline: Baseline, progress: Progress
) -> Iterator[Judge]:
    """Give a judge for this model. Its child process and its files are gone when the block ends."""
    make_weights_ready(b)
    flow = Dataflow(b.model)
    interface = Interface(b.model.states, amounts_among_integers(flow), baseline.logits)
    runtimes = [REAL_ROUNDING, ONNXRUNTIME] if needs_of(precision.name).is_float16 else [ONNXRUNTIME]
    if baseline.settings:
        runtimes += target_runtimes(target, compares=True)
    try:
        with TemporaryDirectory(prefix="flow2onnx-") as folder, Child() as child:
            meter = Meter(Path(folder), child, baseline.replay, target, runtimes, interface)
            yield Judge(b, flow, target, precision, baseline, meter, progress)
    except RunError as error:
        raise UnsupportedError(
            f"--precision {precision.name} has to run the model, and cannot: {error}"
        ) from error
