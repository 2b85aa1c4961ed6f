"""The folder of a model with its side files: it is replaced as a whole, and only if it is ours."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import held_files
from commands import scratch  # noqa: F401
from flow2onnx.errors import UsageError, WriteError
from flow2onnx.runtimes.onnxruntime import open_session
from flow2onnx.writer.model_folder import model_folder
from graphs import built

OUT = Path("out")
OLD = {"genai_config.json": b"old", "config.json": b"old", "tokenizer.json": b"old"}
NEW = {"genai_config.json": b"new", "config.json": b"new"}
RENAMES = 9  # that it takes to replace OLD by NEW, but for a last one that only shortens the mark


def write(value, files, label="", inputs=()):
    """Write a model that multiplies by `value`."""
    model = built(lambda b, x: b.op("MatMul", x, np.eye(64, dtype=np.float32) * value), [1, 64]).model
    with model_folder(OUT, inputs) as folder:
        folder.write_draft("", model)
        folder.add_files(files)
        assert factor_in(folder.staged_path) == value
        assert all((folder.staged_path / name).read_bytes() == files[name] for name in files)
        return folder.publish(label)


def factor_in(folder):
    session = open_session(folder / "model.onnx")
    return session.run(None, {session.get_inputs()[0].name: np.ones((1, 64), np.float32)})[0][0, 0]


def content(folder=OUT):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def test_a_run_replaces_all_of_an_earlier_one_and_leaves_the_user_s_files(monkeypatch):
    Path("held.txt").touch()
    held_files.watch(Path("held.txt").absolute(), monkeypatch.setattr)
    assert write(1, OLD) == [OUT / "model.onnx", OUT / "model.onnx_data"]
    (OUT / "notes.txt").write_text("mine")
    write(2, NEW)
    assert factor_in(OUT) == 2 and NEW.items() <= content().items()
    assert content().keys() == {*NEW, "model.onnx", "model.onnx_data", "notes.txt", ".flow2onnx"}
    assert not Path("held.txt").read_text()


def test_a_failed_check_leaves_the_earlier_folder():
    write(1, OLD)
    earlier = content()
    for value in (2, 3):
        assert write(value, NEW, "mismatch")[0] == OUT / "mismatch/model.onnx"
        assert content() == earlier | {"mismatch": None} and factor_in(OUT / "mismatch") == value


def test_a_run_that_publishes_nothing_leaves_no_trace():
    with model_folder(Path("a/b")) as folder:
        folder.add_files(NEW)
    assert not Path("a").exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.onnx", "model.onnx_data"])
def test_a_file_that_is_not_ours_is_refused_at_once(name):
    OUT.mkdir()
    (OUT / name).write_text("mine")
    with pytest.raises(UsageError, match=f"has not written out.{name}"), model_folder(OUT):
        pytest.fail("the folder was reserved")
    assert content() == {name: b"mine"}


def test_an_edited_file_an_input_a_link_and_the_data_of_another_model_stay():
    write(1, OLD)
    with pytest.raises(UsageError, match="would overwrite a part of the model"):
        write(2, NEW, inputs=[OUT / "config.json"])
    shutil.copy(OUT / "model.onnx", OUT / "copy.onnx")
    with pytest.raises(UsageError, match=r"copy\.onnx reads its weights"):
        write(2, NEW)
    (OUT / "tokenizer.json").write_text("edited")
    with pytest.raises(UsageError, match=r"tokenizer\.json, or it was changed"):
        write(2, NEW)
    (OUT / "model.onnx").unlink()
    (OUT / "model.onnx").symlink_to("copy.onnx")
    with pytest.raises(UsageError, match=r"has not written out.model\.onnx"):
        write(2, NEW)
    assert factor_in(OUT) == 1
    with pytest.raises(UsageError, match="is no folder"), model_folder(OUT / "copy.onnx"):
        pass


@pytest.mark.parametrize("renames", range(RENAMES))
def test_a_failed_rename_is_undone_and_a_kill_there_leaves_no_mix(renames, monkeypatch):
    write(1, OLD)
    earlier = content()

    def fail(*_):
        shutil.copytree(OUT, "killed")
        raise OSError("the disk is gone")

    calls = [*[os.replace] * renames, fail, *[os.replace] * RENAMES]
    with monkeypatch.context() as patched, pytest.raises(WriteError):
        patched.setattr(os, "replace", lambda *paths: calls.pop(0)(*paths))
        write(2, NEW)
    assert content() == earlier
    shutil.rmtree(OUT)
    os.rename("killed", OUT)
    if content()["model.onnx"]:
        side_files = {content().get(name) for name in OLD} - {b""}
        assert side_files <= {b"old" if factor_in(OUT) == 1 else b"new"}
    write(3, {})
    assert content().keys() == {"model.onnx", "model.onnx_data", ".flow2onnx"}
