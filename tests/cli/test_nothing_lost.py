"""However a run ends, the earlier output is whole."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from commands import WEIGHTS, compute, convert, demo, python, refusal, run, save_dense
from flow2onnx import writer

IDENTITY = np.eye(32, dtype=np.float32)
AGAIN = ["new.pb", "--output", "out.onnx", "--large-model"]


def weights_in(path="out.onnx"):
    (y,) = compute(path, IDENTITY)
    return next(name for name, w in [("old", WEIGHTS), ("new", -WEIGHTS)] if np.allclose(y, w.clip(0) + 1))


def folder_content():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().iterdir()}


@pytest.fixture
def earlier():
    """The files in a folder where out.onnx and its data were made from old.pb."""
    convert(save_dense("old.pb"), "--large-model")
    save_dense("new.pb", -WEIGHTS)
    return folder_content()


def test_a_full_disk(earlier):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    ended = python("-B", "-m", "flow2onnx", *AGAIN, "--no-verify", preexec_fn=limit)
    assert ended.code == 1 and ended.err.startswith("error: cannot write") and ended.err.count("\n") == 1
    assert folder_content() == earlier


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_leaves_no_child_and_no_damage(earlier, number, tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "slow.py"
    plugin.write_text(
        "import time, flow2onnx\n"
        "flow2onnx.tf_op('Relu', replace=True)(lambda b, x: (print(flush=True), time.sleep(60)))"
    )
    with subprocess.Popen(
        [sys.executable, "-m", "flow2onnx", *AGAIN, "--plugin", plugin],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        process.stdout.readline()
        children = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
        process.send_signal(number)
        message = process.stderr.read()
    deadline = time.monotonic() + 60
    assert children.stdout
    while any(map(is_running, children.stdout.split())):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    if number == signal.SIGKILL:
        assert earlier.items() <= folder_content().items()
        convert("old.pb", "--large-model")  # which clears up after the killed run
    else:
        assert (process.returncode, message) == (128 + number, "error: interrupted\n")
    assert folder_content() == earlier


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kill_between_the_renames_of_a_model_and_its_data(earlier, renames):
    program = f"""
        import os
        from flow2onnx.convert import main
        calls = [os.replace] * {renames} + [lambda *_: os._exit(9)]
        os.replace = lambda *paths: calls.pop(0)(*paths)
        main()
    """
    assert python("-c", textwrap.dedent(program), *AGAIN, "--no-verify").code == 9
    assert weights_in() == ("new" if renames else "old")
    assert run("old.pb", "--output", "out.onnx", "--no-verify", "--inputs-as-nchw", "x").code == 2
    assert weights_in() == ("new" if renames else "old")
    convert("old.pb", "--large-model")
    assert folder_content() == earlier


def test_replacing_a_model_and_its_data(earlier):
    Path("out.onnx").chmod(0o640)
    convert("new.pb", "--large-model")
    assert weights_in() == "new" and folder_content().keys() == earlier.keys()
    assert Path("out.onnx").stat().st_mode & 0o777 == 0o640


def test_weights_that_one_file_cannot_hold_go_beside_it(monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FILE", WEIGHTS.nbytes)
    assert "out.onnx and out.onnx.data" in convert(save_dense())
    assert weights_in() == "old"
    monkeypatch.setattr(writer, "LARGEST_FILE", 10)
    assert "exceed the 2 GB" in refusal("model.pb", "--no-verify", code=1)


def test_an_output_that_is_a_link_stays_one():
    os.symlink("store/real.onnx", "out.onnx")
    convert(save_dense())
    assert Path("out.onnx").is_symlink() and weights_in("store/real.onnx") == "old"


@pytest.mark.parametrize("flag", ["--output", "--report", "--output_frozen_graph"])
@pytest.mark.parametrize("place", ["demo/saved_model.pb", "demo/variables/variables.index", "link", "twin"])
def test_no_output_overwrites_an_input(flag, place):
    shutil.copytree(demo(), "demo")
    os.symlink("demo/saved_model.pb", "link")
    os.link("demo/saved_model.pb", "twin")
    before = Path(place).read_bytes()
    assert "would overwrite" in refusal("demo", "--no-verify", flag, place)
    assert Path(place).read_bytes() == before


def test_external_data_overwrites_no_input():
    words = ["--graphdef", save_dense("out.onnx.data"), "--output", "out.onnx", "--large-model"]
    assert "would overwrite" in refusal(*words, "--no-verify")


@pytest.mark.parametrize(
    "words",
    [
        ["--output", "same", "--report", "./same"],
        ["--report", "model.onnx"],
        ["--output_frozen_graph", "model.onnx"],
        ["--output_frozen_graph", "model.onnx.data", "--large-model"],
    ],
    ids=" ".join,
)
def test_two_outputs_cannot_share_a_place(words):
    ended = run(save_dense(), "--no-verify", *words)
    assert ended.code == 2 and "would overwrite" in ended.err


def test_an_output_must_be_a_file():
    os.mkdir("folder")
    os.mkfifo("pipe")
    assert "is a folder" in refusal(save_dense(), "--output", "folder", "--no-verify")
    assert "no ordinary file" in refusal("model.pb", "--output", "pipe", "--no-verify")
    assert "cannot write" in refusal("model.pb", "--output", "model.pb/out.onnx", "--no-verify", code=1)


def test_an_output_that_ends_in_a_slash_is_a_folder():
    assert run(save_dense(), "--output", "new/", "--no-verify").code == 0
    assert weights_in("new/model.onnx") == "old"


def test_a_zip_in_capitals_is_a_zip():
    assert run(save_dense(), "--output", "OUT.ZIP", "--large-model", "--no-verify").code == 0
    assert zipfile.ZipFile("OUT.ZIP").namelist() == ["__MODEL_PROTO.onnx", "OUT.ZIP.data"]


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_rename_that_fails_is_undone(earlier, renames, monkeypatch):
    def fail(*_):
        raise OSError("the disk is gone")

    calls = [*[os.replace] * renames, fail, *[os.replace] * 3]
    monkeypatch.setattr(os, "replace", lambda *paths: calls.pop(0)(*paths))
    assert "cannot write" in refusal(*AGAIN, "--no-verify", code=1)
    assert folder_content() == earlier
