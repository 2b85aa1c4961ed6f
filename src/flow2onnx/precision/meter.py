"""Measuring a variant of the model: as a file, in each runtime that it is for, on the held-out samples."""

import importlib
import pickle
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.precision.evidence import OutputError
from flow2onnx.precision.real_rounding import round_after_every_node
from flow2onnx.targets import Target, lower
from flow2onnx.targets.onnxruntime.session import open_session
from flow2onnx.verify.compare.agreement import Agreement
from flow2onnx.verify.runners import Arrays, onnxruntime
from flow2onnx.verify.runners.child_process import Child, Limits, Missing, RunError, Stopped
from flow2onnx.verify.runners.targets import LIMITS
from flow2onnx.writer import Draft, write_draft
from flow2onnx.writer.atomic_files import Staging

DECIBEL_LIMIT = 200.0  # stands for equality, and its negative for NaN or a failure: JSON has no infinity
_TIMED_RUNS = 7


class Runtime(NamedTuple):
    name: str
    runner: Callable[..., object] = onnxruntime.Runner
    rounds: bool = False  # whether it is given the file with real float16 rounding
    limits: Limits | None = None


ONNXRUNTIME = Runtime("onnxruntime")
REAL_ROUNDING = Runtime(
    "onnxruntime, with every node rounded", partial(onnxruntime.Runner, optimized=False), rounds=True
)


def target_runtimes(target: Target, *, compares: bool) -> list[Runtime]:
    """Those that compute, or else those that only build the file."""
    modules = map(importlib.import_module, target.runners)
    return [
        Runtime(m.NAME, m.Runner, limits=LIMITS) for m in modules if getattr(m, "COMPARES", True) == compares
    ]


def compare(pairs: Iterable[tuple[Arrays, Arrays]], runtime: str = "") -> list[OutputError]:
    """Each pair is what a variant gave for one batch, and what was expected."""
    floats: dict[str, Agreement] = {}
    equal: dict[str, list[float]] = {}
    misshapen = set()  # as when a detector finds one box more
    for actual, expected in pairs:
        for name, wanted in expected.items():
            fits = name in actual and actual[name].shape == wanted.shape
            if wanted.dtype.kind != "f":
                if wanted.size or not fits:
                    equal.setdefault(name, []).append(float(fits and np.mean(actual[name] == wanted)))
            elif not fits:
                misshapen.add(name)
                floats.setdefault(name, Agreement())
            elif wanted.size:
                floats.setdefault(name, Agreement()).add(actual[name], wanted)
    errors = [
        OutputError(name, -DECIBEL_LIMIT if name in misshapen else found.decibels, found.top1, runtime)
        for name, found in floats.items()
    ]
    return errors + [OutputError(name, None, statistics.mean(x), runtime) for name, x in equal.items()]


def least_decibels(errors: Iterable[OutputError]) -> float:
    return min((error.decibels for error in errors if error.decibels is not None), default=DECIBEL_LIMIT)


class Meter:
    """The samples and what is expected of them wait on disk, in the file's names and layout."""

    def __init__(self, folder: Path, child: Child, target: Target, runtimes: Sequence[Runtime]) -> None:
        self._folder, self._child, self._target, self._runtimes = folder, child, target, runtimes
        self._files: list[Path] = []
        self._outputs: list[str] = []

    def write(self, b: Builder, name: str, *, rounds: bool = False) -> Draft:
        """Uses `b` up, and replaces an earlier file of this name."""
        lower(b, self._target)
        if rounds:
            round_after_every_node(b)
        folder = self._folder / name
        shutil.rmtree(folder, ignore_errors=True)  # a runtime may still have the earlier file mapped
        folder.mkdir(exist_ok=True)
        return write_draft(b.model, Staging(folder / "model.onnx", folder, ()))

    def add(self, feed: Arrays, expected: Arrays) -> None:
        self._files.append(self._folder / f"sample{len(self._files)}")
        self._files[-1].write_bytes(pickle.dumps((feed, expected)))
        self._outputs = list(expected)

    def measure(
        self, variant: Callable[[], Builder], on_batch: Callable[[float], object]
    ) -> list[OutputError]:
        """Each output, in the runtime where it is furthest off. `on_batch` is told the share that is done."""
        worst: dict[str, OutputError] = {}
        paths: dict[bool, Path] = {}
        for index, runtime in enumerate(self._runtimes):
            if runtime.rounds not in paths:
                paths[runtime.rounds] = self.write(variant(), f"trial{index}", rounds=runtime.rounds).path
            try:
                self._child.load(runtime.runner, paths[runtime.rounds], limits=runtime.limits)
                errors = compare(self._pairs(index, on_batch), runtime.name)
            except Missing:  # the check of the float32 file has said so
                continue
            except RunError as error:
                failing = f"{runtime.name}, which fails ({error})"
                errors = [OutputError(name, -DECIBEL_LIMIT, None, failing) for name in self._outputs]
            for found in errors:
                if found.name not in worst or least_decibels([found]) < least_decibels([worst[found.name]]):
                    worst[found.name] = found
        return list(worst.values())

    def _pairs(self, runtime: int, on_batch: Callable[[float], object]) -> Iterator[tuple[Arrays, Arrays]]:
        for index, file in enumerate(self._files):
            on_batch((runtime + index / len(self._files)) / len(self._runtimes))
            feed, expected = pickle.loads(file.read_bytes())
            yield self._child.call("run", feed), expected

    def build_failure(self, path: Path, feed: Arrays, runtimes: Sequence[Runtime]) -> str | None:
        """For runtimes that can only be seen to take the file."""
        for runtime in runtimes:
            try:
                self._child.load(runtime.runner, path, limits=runtime.limits)
                self._child.call("run", feed, limits=runtime.limits)
            except (Missing, Stopped):  # of which a note on the loading tells
                continue
            except RunError as error:
                return f"{runtime.name} does not build the file: {error}"
        return None


def latencies(paths: Sequence[Path], feed: Mapping[str, object]) -> list[float]:
    """Milliseconds, on one thread. The files take turns, so that other load on the machine hits all alike."""
    sessions = [open_session(path, threads=1) for path in paths]
    times: list[list[float]] = [[] for _ in paths]
    for _ in range(_TIMED_RUNS):
        for session, own in zip(sessions, times):
            start = time.perf_counter()
            session.run(None, feed)
            own.append(1000 * (time.perf_counter() - start))
    return [min(own) for own in times]
