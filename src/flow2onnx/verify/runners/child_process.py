"""Runners in a process of their own, so that a crash, a hang or log noise stays there."""

import contextlib
import ctypes
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any, Self

PATIENCE_SECONDS = 600.0
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "-1",  # a GPU multiplies with fewer bits
    "OPENBLAS_NUM_THREADS": "1",
}


class RunError(Exception):
    """A runtime refused a model or an input."""


class Crashed(RunError):
    """A runtime took its process down."""


class Stopped(RunError):
    """A runtime ran out of time or memory, which says nothing about the model."""


class Missing(RunError):
    """A runtime is not installed. The message says how to get it."""


class Child:
    """A process that holds one runner. After a crash, the next call starts it again."""

    def __init__(
        self, preload: Callable[[], object] | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        self._environment = os.environ | _ENVIRONMENT | dict(environment or {})
        self._lock = threading.Lock()
        self._is_closed = False
        self._loaded: tuple[Any, ...] | None = None
        self._process = self._start()
        with contextlib.suppress(OSError):
            _send(self._process.stdin, ("preload", preload, ()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            _end(self._process)

    def load(self, runner: Callable[..., object], *arguments: object) -> None:
        """Make the runner there, in place of the last one."""
        self._loaded = None
        self._revive()
        self._ask(("load", runner, arguments), PATIENCE_SECONDS)
        self._loaded = ("load", runner, arguments)

    def call(self, method: str, *arguments: object, patience: float = PATIENCE_SECONDS) -> Any:
        self._revive()
        return self._ask(("call", method, arguments), patience)

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=self._environment,
        )

    def _revive(self) -> None:
        with self._lock:
            if self._is_closed:
                raise Stopped("was stopped")
            if self._process.poll() is None:
                return
            _end(self._process)
            self._process = self._start()
        if self._loaded:
            self._ask(self._loaded, PATIENCE_SECONDS)

    def _ask(self, request: tuple[Any, ...], patience: float) -> Any:
        process = self._process
        assert process.stdout
        watchdog = threading.Timer(patience, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            _send(process.stdin, request)
            error, result = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            code = process.wait()
            if code == -9 or not watchdog.is_alive():
                raise Stopped("ran out of time or memory") from None
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise Crashed(f"crashed ({how})") from None
        finally:
            watchdog.cancel()
        if error:
            raise error
        return result


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def die_with_parent() -> None:
    """Have the kernel end this process, where it can: native code may keep Python from noticing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def as_run_error(error: Exception) -> RunError:
    if isinstance(error, RunError):
        return error
    if isinstance(error, MemoryError):
        return Stopped("ran out of memory")
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : |\[\[.*\]\]", "", " ".join(str(error).split()))
    return RunError(text.strip()[:400] or type(error).__name__)


def serve() -> None:
    """The child's side. It ends when its standard input does, even in the middle of a run."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print is no reply
    requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    runner = None
    while True:
        kind, target, arguments = requests.get()
        reply: tuple[RunError | None, object] = (None, None)
        try:
            if kind == "preload":
                die_with_parent()  # which is the thread that made this child, and outlives it
                if target:
                    target()
            elif kind == "load":
                runner = None  # frees the last model first
                runner = target(*arguments)
            else:
                reply = (None, getattr(runner, target)(*arguments))
        except Exception as error:
            reply = (as_run_error(error), None)
        if kind != "preload":  # the load that follows fails in the same way
            _send(replies, reply)
