"""Timing ONNX files against each other, to tell the user what a lower precision gains."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from flow2onnx.runtimes import Arrays
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.file_runtime import FileRuntime
from flow2onnx.runtimes.onnxruntime import open_session

_TIMED_RUNS = 7
_LEAST_SECONDS = 0.02
# A timing that decides which file is written goes on this long, to outlast a burst of other load.
_SECONDS_TO_CHOOSE = 0.5
# A thread's CPU time leaves out other load on the machine. On Windows it ticks only every 16 ms.
_CLOCK_OF_ONE_THREAD = time.perf_counter if sys.platform == "win32" else time.thread_time


def latencies(child: Child, files: Sequence[Path], feed: Arrays, *, to_choose: bool = False) -> list[float]:
    """Return the milliseconds that each file takes for `feed` on one thread, as the best of several runs.

    The files take turns, so that other load on the machine slows them all alike. `to_choose` says that the
    times decide which file is written, so the timing goes on for longer.
    """
    stopwatch = child.open(_Stopwatch, files, feed)
    runs = [partial(stopwatch.call, "milliseconds", index) for index in range(len(files))]
    return _best_in_turns(runs, _SECONDS_TO_CHOOSE if to_choose else _LEAST_SECONDS)


def latencies_in(runtime: FileRuntime, files: Sequence[Path], feed: Arrays) -> list[float]:
    """Return the milliseconds that each file takes for `feed` in `runtime`, with its default threads.

    Each file gets a child of its own. The times include the pipe to it, which costs each file the same.
    """
    with ExitStack() as children:
        runners = [runtime.open(children.enter_context(runtime.child()), file) for file in files]
        runs = [partial(_milliseconds, partial(runner.run, feed)) for runner in runners]
        return _best_in_turns(runs, _SECONDS_TO_CHOOSE)


def _best_in_turns(timed_runs: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    """Call each function in turn, again and again, and return the least time that each has returned.

    A small model takes microseconds, so the turns go on until they have lasted long enough to be steady.
    """
    best, end = [math.inf] * len(timed_runs), time.perf_counter() + seconds
    for turn in itertools.count():
        if turn >= _TIMED_RUNS and time.perf_counter() > end:
            break
        best = [min(earlier, run()) for earlier, run in zip(best, timed_runs)]
    return best


def _milliseconds(run: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    run()
    return 1000 * (clock() - start)


class _Stopwatch:
    """Holds a session for each file inside the child, so that no time in the pipe to it is counted."""

    def __init__(self, files: Sequence[Path], feed: Arrays) -> None:
        self._sessions = [open_session(file, threads=1) for file in files]
        self._feed = feed

    def milliseconds(self, index: int) -> float:
        """Run the file at this position once, and return how long that took."""
        return _milliseconds(partial(self._sessions[index].run, None, self._feed), _CLOCK_OF_ONE_THREAD)
