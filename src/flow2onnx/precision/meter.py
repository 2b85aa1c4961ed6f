"""Measuring a variant of the model: as a file, in each runtime that it is for, on the judged samples.

A *variant* is a copy of the float32 model in which some of the layers have the lower precision. The *judged*
samples are those on which the error is measured, as opposed to those that calibrate.
"""

import copy
import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from flow2onnx.builder import Builder
from flow2onnx.files import release_pages
from flow2onnx.precision.calls import Call, Interface
from flow2onnx.precision.measurement import Measurement
from flow2onnx.precision.ready_weights import LARGE_MODEL_BYTES, weight_bytes
from flow2onnx.precision.real_rounding import round_after_every_node
from flow2onnx.precision.verdict import describe_shortfall
from flow2onnx.runtimes import Arrays, Runner
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import Missing, RunError, Stopped
from flow2onnx.runtimes.file_runtime import ONNXRUNTIME, FileRuntime
from flow2onnx.runtimes.latency import latencies, latencies_in
from flow2onnx.runtimes.onnxruntime import FileInterface
from flow2onnx.targets import Target
from flow2onnx.targets.checking import file_runtimes
from flow2onnx.verify import Replay
from flow2onnx.verify.compare.default_settings import note_on_defaults
from flow2onnx.verify.samples.private_errors import withholding_values
from flow2onnx.writer import Draft

# onnxruntime without its optimizer. It is given a file in which each node rounds its result to float16.
REAL_ROUNDING = replace(ONNXRUNTIME, name="onnxruntime, with every node rounded", arguments=(False,))
_MOST_IDLE_BYTES = 2**28  # a child process that holds this much memory is ended after its work


def target_runtimes(target: Target, *, compares: bool) -> list[FileRuntime]:
    """Return the target's runtimes whose results are compared, or with `compares=False` the other ones.

    The others only show whether they can build the file. A runtime counts only if it is installed, in a
    release that the file is for. The check of the float32 file tells the user of any other.
    """
    wanted = [each for each in file_runtimes(target) if each.compares_by_machine or each.compares == compares]
    return [runtime for runtime in map(_if_served, wanted) if runtime and runtime.compares == compares]


def _if_served(runtime: FileRuntime) -> FileRuntime | None:
    """Return the runtime as it is installed, or None unless that is a release which the file is for."""
    with suppress(RunError), runtime.child() as child:
        if runtime.is_served(runtime.version(child)):
            return runtime.as_installed(child)
    return None


class Meter:
    """Holds the judged calls, which wait on disk, and runs files on them in a child process."""

    def __init__(
        self,
        folder: Path,
        child: Child,
        replay: Replay,
        target: Target,
        runtimes: Sequence[FileRuntime],
        interface: Interface,
    ) -> None:
        self._folder, self._child, self._target, self._runtimes = folder, child, target, runtimes
        self._replay = replay
        self.interface = interface
        self._files: list[Path] = []
        self._outputs: list[str] = []

    def with_first(self, runtime: FileRuntime) -> "Meter":
        """Return a meter for the same calls that measures in one more runtime."""
        meter = copy.copy(self)
        meter._runtimes = [runtime, *self._runtimes]
        return meter

    def write(self, b: Builder, name: str, *, rounds: bool = False) -> Draft:
        """Write the model to a file, in place of an earlier one of this name. `b` cannot be used again.

        With `rounds`, each float16 node rounds its result, as the runtime `REAL_ROUNDING` needs it.
        """
        folder = self._folder / name
        self._child.unload()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        # A large model gets external data, which onnxruntime maps into memory. Weights inside the ONNX file
        # would be read and copied, which takes twice the memory and time.
        is_for_onnxruntime = all(each.module == ONNXRUNTIME.module for each in file_runtimes(self._target))
        external_data = is_for_onnxruntime and weight_bytes(b) >= LARGE_MODEL_BYTES
        rounding = round_after_every_node if rounds else None
        return self._replay.write_trial(b, folder, self._target, rounding, external_data=external_data)

    def _free_the_child(self) -> None:
        """End the child if it has grown large. Unloading a model would not give all its memory back."""
        if self._child.memory() >= _MOST_IDLE_BYTES:
            self._child.release()

    def add(self, call: Call) -> None:
        self._files.append(self._folder / f"sample{len(self._files)}")
        self._files[-1].write_bytes(pickle.dumps(call))
        self._outputs = list(call.expected)

    def measure(
        self, variant: Callable[[], Builder], on_batch: Callable[[float], object]
    ) -> list[Measurement]:
        """Measure each output, in the runtime where it is furthest off. `on_batch` is told the share done."""

        def write_trial(rounds: bool) -> Path:
            return self.write(variant(), "rounded" if rounds else "trial", rounds=rounds).path

        return self.measure_file(cache(write_trial), {}, on_batch)

    def measure_file(
        self, path_of: Callable[[bool], Path], names: Mapping[str, str], on_batch: Callable[[float], object]
    ) -> list[Measurement]:
        """Do the same for a file. `path_of` is told whether each node has to round its result to float16.

        `names` holds the file's name for each input and output that the float32 model calls otherwise.
        """
        worst: dict[str, Measurement] = {}
        for index, runtime in enumerate(self._runtimes):
            path = path_of(runtime is REAL_ROUNDING)
            release_pages()
            try:
                run = partial(_run_with_names, runtime.open(self._child, path), names)
                found = self.interface.measure(run, self._calls(index, on_batch))
            except Missing:  # the check of the float32 file has said so
                continue
            except RunError as error:
                found = [Measurement.flawed(name, f"cannot be computed ({error})") for name in self._outputs]
            for output in found:
                if output.name not in worst or output.score < worst[output.name].score:
                    worst[output.name] = replace(output, runtime=runtime.name)
            self._free_the_child()
        return list(worst.values())

    def notes_on_defaults(self, path: Path, names: Mapping[str, str], budget: float) -> list[str]:
        """Return a note for each runtime whose default settings are others than those that were measured.

        It tells whether the file meets the `budget`, in dB, with the defaults too.
        """

        def shortfall(runner: Runner) -> str:
            calls = (pickle.loads(file.read_bytes()) for file in self._files)
            found = self.interface.measure(partial(_run_with_names, runner, names), calls)
            worst = min(found, key=lambda each: each.measured)
            return f"{describe_shortfall(worst)}, which misses --min-snr" if worst.measured < budget else ""

        runtimes = [runtime for runtime in self._runtimes if runtime.has_other_defaults]
        return [note_on_defaults(runtime, self._child, path, shortfall) for runtime in runtimes]

    def interface_of(self, path: Path) -> FileInterface:
        """Return a file's inputs and outputs. Raises `RunError` if onnxruntime does not load the file."""
        interface: FileInterface = ONNXRUNTIME.open(self._child, path).call("interface")
        return interface

    def _calls(self, runtime_index: int, on_batch: Callable[[float], object]) -> Iterator[Call]:
        """Read the calls back from disk for one runtime, and report the share done over all runtimes."""
        for index, file in enumerate(self._files):
            on_batch((runtime_index + index / len(self._files)) / len(self._runtimes))
            yield pickle.loads(file.read_bytes())

    def build_failure(self, path: Path, feed: Arrays, runtimes: Sequence[FileRuntime]) -> str | None:
        """Return why one of these runtimes, which only build the file, rejects it. None if all take it."""
        for runtime in runtimes:
            try:
                _run_privately(runtime.open(self._child, path), feed)
            except (Missing, Stopped):  # the check that the file loads gives a note on this
                continue
            except RunError as error:
                return f"{runtime.name} does not build the file: {error}"
        return None

    def latencies(self, paths: Sequence[Path], feed: Arrays, *, to_choose: bool = False) -> list[float]:
        """Return the milliseconds that each file takes for this feed, on one thread of onnxruntime.

        `to_choose` says that the times decide which file is written, so the timing goes on for longer.
        """
        # Files that take turns are in memory together, so large ones are timed one after the other.
        are_large = any(_size_with_data(path) >= _MOST_IDLE_BYTES for path in paths)
        found = []
        with withholding_values(feed):
            for together in [[path] for path in paths] if are_large else [paths]:
                found += latencies(self._child, together, feed, to_choose=to_choose)
                self._free_the_child()
        return found

    @property
    def final_runtime(self) -> FileRuntime:
        """The runtime that the file is for: the first of the targets that can be run here, or onnxruntime."""
        return next(
            (each for each in self._runtimes if each not in (ONNXRUNTIME, REAL_ROUNDING)), ONNXRUNTIME
        )

    def final_latencies(self, paths: Sequence[Path], feed: Arrays) -> list[float]:
        """Return the milliseconds that each file takes for this feed in `final_runtime`."""
        if self.final_runtime is ONNXRUNTIME:
            return self.latencies(paths, feed, to_choose=True)
        with withholding_values(feed):
            return latencies_in(self.final_runtime, paths, feed)


def _size_with_data(path: Path) -> int:
    """Return the size of a file with its external data. `Meter.write` gives each file its own folder."""
    return sum(file.stat().st_size for file in path.parent.iterdir())


def _run_with_names(runner: Runner, names: Mapping[str, str], feed: Arrays) -> Arrays:
    outputs = _run_privately(runner, {names.get(name, name): array for name, array in feed.items()})
    return outputs | {ours: outputs[theirs] for ours, theirs in names.items() if theirs in outputs}


def _run_privately(runner: Runner, feed: Arrays) -> Arrays:
    """Run a file, and keep the feed's values out of any error, since they may be the user's own data."""
    with withholding_values(feed):
        return runner.run(feed)
