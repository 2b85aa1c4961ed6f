"""A runtime's trouble stays in its child process. Modules such as `os` stand in for runners here."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from commands import python
from flow2onnx.runtimes.child_process import Child, Limits
from flow2onnx.runtimes.errors import Crashed, RunError, Stopped

pytestmark = pytest.mark.own_children


def test_a_runner_outlives_errors_crashes_and_hangs():
    with Child() as child:
        runner = child.open(__import__, "os")
        first = runner.call("getpid")
        with pytest.raises(RunError, match="missing"):
            runner.call("stat", "missing")
        assert runner.call("getpid") == first
        with pytest.raises(Crashed, match=r"Terminated|exit code"):
            runner.call("kill", first, signal.SIGTERM)
        reading, _ = runner.call("pipe")
        with pytest.raises(Stopped):
            runner.call("read", reading, 1, limits=Limits(seconds=0.2))
        last = runner.call("getpid")
    assert not psutil.pid_exists(last)
    with pytest.raises(Stopped):
        runner.call("getpid")


def test_a_runner_loads_its_model_again_only_after_the_child_has_held_another():
    with Child() as child:
        first = child.open(list, [1])
        first.call("append", 2)
        assert first.call("copy") == [1, 2]
        second = child.open("builtins:list", [3])
        assert (first.call("copy"), second.call("copy")) == ([1], [3])
        with pytest.raises(RunError, match="not iterable"):
            child.open(list, 4)
        assert second.call("copy") == [3]


def test_loading_has_limits_of_its_own():
    with Child() as child:
        child.open(time.sleep, 0.3, limits=Limits(seconds=0.01))
        with pytest.raises(Stopped):
            child.open(time.sleep, 60, load_limits=Limits(seconds=0.2))


def test_a_child_that_takes_too_much_memory_is_stopped():
    with Child() as child:
        runner = child.open(__import__, "numpy", limits=Limits(memory=2**28))
        assert runner.call("ones", 3).tolist() == [1, 1, 1]
        with pytest.raises(Stopped):
            runner.call("ones", 2**26)


def test_a_child_that_waits_uses_no_cpu_time():
    with Child() as child:
        runner = child.open(__import__, "builtins", limits=Limits(seconds=0.3, is_cpu_time=True))
        runner.call("exec", "__import__('time').sleep(0.5)", {})
        with pytest.raises(Stopped):
            runner.call("exec", "while True: pass", {})


def test_a_busy_child_ends_with_a_parent_that_is_killed():
    script = (
        "import os; from flow2onnx.runtimes.child_process import Child\n"
        "runner = Child().open(__import__, 'os'); print(runner.call('getpid'), flush=True)\n"
        "pipe, _ = runner.call('pipe'); import threading\n"
        "threading.Timer(0.2, os._exit, [1]).start(); runner.call('read', pipe, 1)"
    )
    pid = int(python("-c", script).out)
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
