"""Runners in a process of their own, so that a crash, a hang or log noise stays there."""

import importlib
import math
import os
import pickle
import pkgutil
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple, Self

import psutil

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "-1",  # a GPU multiplies with fewer bits
    "OPENBLAS_NUM_THREADS": "1",
}
_POLL_SECONDS = 0.03


class RunError(Exception):
    """A runtime refused a model or an input."""


class Crashed(RunError):
    """A runtime took its process down."""


class Stopped(RunError):
    """A runtime ran out of time or memory, which says nothing about the model."""


class Missing(RunError):
    """A runtime is not installed. The message says how to get it."""


class Limits(NamedTuple):
    seconds: float = 600.0
    memory: float = math.inf  # bytes, beyond what the process held once its runner was loaded


class Child:
    """A process that holds one runner. After a crash, the next call starts it again."""

    def __init__(
        self, preload: Callable[[], object] | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        self._environment = os.environ | _ENVIRONMENT | dict(environment or {})
        self._lock = threading.Lock()
        self._is_closed = False
        self._loaded: tuple[Any, ...] | None = None
        self._loaded_memory = 0
        self._process = self._start()
        if preload:
            with suppress(OSError):
                _send(self._process.stdin, ("preload", preload, ()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            _end(self._process)

    def load(
        self, runner: Callable[..., object] | str, *arguments: object, limits: Limits | None = None
    ) -> None:
        """Make the runner there, in place of the last. One named `module:Class` is imported only there."""
        self._loaded = None
        self._ask(("load", runner, arguments), limits or Limits())
        self._loaded = ("load", runner, arguments)
        self._loaded_memory = _memory(_family(self._process))

    def call(self, method: str, *arguments: object, limits: Limits | None = None) -> Any:
        return self._ask(("call", method, arguments), limits or Limits())

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", _START, str(os.getpid()), *map(str, sys.path)]
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=self._environment
        )

    def _revive(self) -> None:
        with self._lock:
            if self._is_closed:
                raise Stopped("was stopped")
            if self._process.poll() is None:
                return
            _end(self._process)
            self._process = self._start()
        if loaded := self._loaded:
            self.load(loaded[1], *loaded[2])

    def _ask(self, request: tuple[Any, ...], limits: Limits) -> Any:
        self._revive()
        process, answered, exceeded = self._process, threading.Event(), threading.Event()
        assert process.stdout
        limits = limits._replace(memory=limits.memory + self._loaded_memory)
        threading.Thread(target=_watch, args=(process, limits, answered, exceeded), daemon=True).start()
        try:
            _send(process.stdin, request)
            error, result = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            code = process.wait()
            if exceeded.is_set() or code == -9:  # SIGKILL, from a system that is out of memory
                raise Stopped("ran out of time or memory") from None
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise Crashed(f"crashed ({how})") from None
        finally:
            answered.set()
        if error:
            raise error
        return result


def _watch(
    process: subprocess.Popen[bytes], limits: Limits, answered: threading.Event, exceeded: threading.Event
) -> None:
    """Kill the process if it passes a limit. Polling works on every system, which resource limits do not."""
    deadline, family = time.monotonic() + limits.seconds, list[psutil.Process]()
    while not answered.wait(_POLL_SECONDS) and not exceeded.is_set():
        family = family or _family(process)
        if time.monotonic() > deadline or _memory(family) > limits.memory:
            exceeded.set()
            _end(process)


def _family(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """The work may be done by a descendant: node, or the interpreter behind a launcher on Windows."""
    with suppress(psutil.Error):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            return [*root.children(recursive=True), root]
    return []


def _memory(family: list[psutil.Process]) -> int:
    with suppress(psutil.Error):
        return sum(each.memory_info().rss for each in family)
    return 0


def _end(process: subprocess.Popen[bytes]) -> None:
    for each in _family(process):
        with suppress(psutil.Error):
            each.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def import_runtime(module: str, name: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Missing(f"{name} is not installed: pip install {package}") from None


def as_run_error(error: Exception) -> RunError:
    if isinstance(error, RunError):
        return error
    if isinstance(error, MemoryError):
        return Stopped("ran out of memory")
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : |\[\[.*\]\]", "", " ".join(str(error).split()))
    return RunError(text.strip()[:400] or type(error).__name__)


def _exit_after(parent: int) -> None:
    with suppress(psutil.Error):
        psutil.Process(parent).wait()
    os._exit(1)


def serve(parent: int) -> None:
    """The child's side. It reads only between requests: on Windows, a pending read hangs a DLL's loading."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print is no reply
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    runner = None
    while True:
        kind, target, arguments = pickle.load(sys.stdin.buffer)
        reply: tuple[RunError | None, object] = (None, None)
        try:
            if kind == "call":
                reply = (None, getattr(runner, target)(*arguments))
            else:
                runner = None  # frees the last model first
                runner = (pkgutil.resolve_name(target) if isinstance(target, str) else target)(*arguments)
        except Exception as error:
            reply = (as_run_error(error), None)
        if kind != "preload":  # the load that follows fails in the same way
            _send(replies, reply)
