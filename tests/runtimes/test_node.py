"""Tensors travel to Node.js and back unchanged, and no process of it is left behind."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from flow2onnx.runtimes.errors import Crashed, Missing, RunError
from flow2onnx.runtimes.node import NodeProcess

pytestmark = pytest.mark.own_children

SCRIPT = """
serve({
  echo({ tensors }) { console.log("chatter"); return { tensors }; },
  pid: () => ({ pid: process.pid }),
  fail() { throw new Error("no\\n such luck"); },
  exit: () => process.exit(3),
  spin() { fs.writeFileSync("spinning", `${process.pid}`); for (;;); },
});
"""


def started():
    Path("script.js").write_text(SCRIPT)
    return NodeProcess(Path("script.js"), "Toy", "path")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_tensors_come_back_unchanged():
    tensors = [
        np.float16([[np.nan, -np.inf, 1e-7]]),
        np.array(2**63 - 1),
        np.zeros((0, 3), bool),
        np.arange(2**21, dtype=np.float32).reshape(2, -1).T,  # larger than a pipe, and not contiguous
        np.array([["a\nb", "größer 🙂"]], object),
        np.array([], object),
    ]
    for sent, received in zip(tensors, started().ask("echo", tensors).tensors, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_an_error_leaves_the_process_alive_and_a_crash_is_told_apart():
    node = started()
    with pytest.raises(RunError, match=r"^no such luck$"):
        node.ask("fail")
    assert node.ask("echo").tensors == []
    for function in ("exit", "echo"):
        with pytest.raises(Crashed):
            node.ask(function)


def test_a_missing_package_is_named():
    Path("script.js").write_text(SCRIPT)
    with pytest.raises(Missing, match=r"Toy is not installed: .* npm install \./absent "):
        NodeProcess(Path("script.js"), "Toy", "./absent")


def test_the_process_ends_with_its_object():
    node = started()
    pid = node.ask("pid").fields["pid"]
    assert is_running(pid)
    del node
    assert not psutil.pid_exists(pid)


def test_a_busy_process_ends_when_its_parent_is_killed():
    Path("script.js").write_text(SCRIPT)
    code = "from flow2onnx.runtimes.node import *; NodeProcess(Path('script.js'), 'Toy', 'path').ask('spin')"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        is_spinning = soon(lambda: Path("spinning").exists() and Path("spinning").read_text())
        parent.kill()
    assert is_spinning and soon(lambda: not is_running(int(is_spinning)))
