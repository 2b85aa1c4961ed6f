"""Measures the time and the peak memory of a whole Python process, for the benchmarks."""

import compileall
import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak, mapped files included


def compile_packages(*names):
    """Write the bytecode of these packages, so that no measured run pays for compiling them."""
    for name in names:
        compileall.compile_dir(find_spec(name).submodule_search_locations[0], quiet=2)


def run_python(*arguments):
    """Run Python with these arguments, and return its `Cost`, or None if it fails."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    unit = 2**20 if sys.platform == "darwin" else 2**10  # macOS counts bytes, and Linux kilobytes
    return None if status else Cost(time.perf_counter() - start, usage.ru_maxrss / unit)


def cpu_seconds():
    """Return the CPU time so far of this process, and of all descendants that have ended."""
    return sum(os.times()[:4])


def adopt_orphans():
    """On Linux, become the parent of each descendant that outlives its own, so that its time counts."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def reap_orphans():
    """Wait a moment for the adopted processes, which adds them to `cpu_seconds`. Return their peak memory."""
    time.sleep(1)
    kilobytes = 0
    with suppress(ChildProcessError):
        while (ended := os.wait4(-1, os.WNOHANG))[0]:
            kilobytes = max(kilobytes, ended[2].ru_maxrss)
    return kilobytes / 2**10
