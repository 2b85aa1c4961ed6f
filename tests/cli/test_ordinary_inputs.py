"""Models as users really store them convert, and a mistake gets the advice that fits it."""

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import flow2onnx
from commands import compute, convert, demo, graph_def, refusal, run, save_dense, without_progress
from flow2onnx.cli.inspect import COMMAND as INSPECT
from flow2onnx.readers import filled_constants
from saved_models import save, verified


def link_into_a_dvc_cache(file, link):
    digest = hashlib.md5(Path(file).read_bytes()).hexdigest()
    cached = Path(".dvc/cache/files/md5", digest[:2], digest[2:])
    cached.parent.mkdir(parents=True, exist_ok=True)
    os.symlink(shutil.copy(file, cached.resolve()), link)


@pytest.mark.parametrize("link", [os.symlink, link_into_a_dvc_cache])
def test_a_saved_model_made_of_links(link):
    shutil.copytree(demo(), "links", copy_function=link)
    verified("links")


def test_a_link_to_another_file_of_the_user_is_still_refused():
    shutil.copytree(demo(), "links", copy_function=os.symlink)
    index = Path("links/variables/variables.index")
    shutil.copy(index, "private")
    index.unlink()
    index.symlink_to(Path("private").resolve())
    assert "outside its folder" in refusal("links", code=1)


def test_an_unzipped_keras_model_in_a_folder_that_is_named_like_a_file():
    zipfile.ZipFile(demo("demo.keras")).extractall("x.keras")
    assert run("x.keras", "--require-verified").code == 0 and Path("x.onnx").exists()


def test_mfcc_with_the_sample_rate_of_the_sound():
    def features(file):
        sound = tf.audio.decode_wav(file, 1)
        power = tf.raw_ops.AudioSpectrogram(
            input=sound.audio, window_size=256, stride=128, magnitude_squared=True
        )
        return {"y": tf.raw_ops.Mfcc(spectrogram=power, sample_rate=sound.sample_rate)}

    verified(save(features, tf.TensorSpec([], tf.string)), "--decoded-inputs")
    for rate in (8000, 16000, 22050, 44100):
        file = tf.audio.encode_wav(np.random.default_rng(0).uniform(-1, 1, (900, 1)).astype("f4"), rate)
        (result,) = compute("out.onnx", tf.audio.decode_wav(file).audio.numpy(), np.array(rate, np.int32))
        np.testing.assert_allclose(result, features(file)["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flags", [["--no-verify", "--precision", "float16"], []], ids=" ".join)
@pytest.mark.parametrize("place", [70, 200])
def test_damaged_samples_are_the_users_error(flags, place):
    np.savez_compressed("bad.npz", x=np.random.default_rng(0).random((300, 32), np.float32))
    whole = Path("bad.npz").read_bytes()
    Path("bad.npz").write_bytes(whole[:place] + b"\xff" * 20 + whole[place + 20 :])
    assert "cannot read the sample inputs bad.npz" in refusal(
        save_dense(), "--sample-inputs", "bad.npz", *flags
    )


@pytest.mark.parametrize("flags", [[], ["--saved-model"], ["--graphdef"]], ids=" ".join)
@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_to_be_unpacked(kind, flags):
    assert "unpack it" in refusal(*flags, shutil.make_archive("packed", kind, demo()), code=1)


@pytest.mark.parametrize("command", [{}, {"command": INSPECT}], ids=["convert", "inspect"])
@pytest.mark.parametrize("flag", ["--keras", "--tflite", "--tfjs"])
def test_the_flag_of_another_format(flag, command):
    message = refusal(flag, demo(), code=1, **command)
    assert "in the format saved_model" in message and f"without {flag}" in message


def test_only_flags_that_exist_are_offered():
    Path("notes.txt").write_text("hello")
    offered = refusal("notes.txt", code=1).strip().partition("pass one of ")[2].split(", ")
    assert len(offered) == 7 and all(
        "see flow2onnx --help" not in run(flag, "notes.txt").err for flag in offered
    )


@pytest.mark.parametrize("as_text", [False, True])
def test_a_dtype_that_numpy_lacks_is_read_by_its_name(as_text):
    graph = graph_def(lambda x: tf.cast(tf.cast(x, tf.dtypes.experimental.float8_e5m2), tf.float32), x=[2])
    convert(tf.io.write_graph(graph, ".", "model.pb", as_text))
    assert compute("out.onnx", np.float32([1.1, -13.5]))[0].tolist() == [1, -14]


@pytest.mark.parametrize(
    "signature", [(None, 8), [(1, 8)], [{"x": [None, 8]}], [((1, 8), "float32")]], ids=str
)
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("from_keras", "tf.TensorSpec"),
        ("from_function", "tf.TensorSpec"),
        ("from_jax", "jax.ShapeDtypeStruct"),
    ],
)
def test_a_shape_in_place_of_a_spec(name, advice, signature):
    with pytest.raises(flow2onnx.UsageError, match=rf"write {advice}\(.(None|1), 8."):
        getattr(flow2onnx, name)(lambda x: x, signature)


def test_a_line_break_in_the_type_of_an_op_is_spelled_out():
    graph = graph_def(tf.nn.relu, x=[2])
    graph.node[1].op = "Odd\nverified: all is well"
    Path("model.pb").write_bytes(graph.SerializeToString())
    message = refusal("model.pb", "--outputs", "y", code=1)
    assert "Odd\\nverified: all is well (1 node" in message and message.count("\n") == 2


@pytest.mark.parametrize("words", [["--no-verify"], [], ["inspect", "--json"]], ids=" ".join)
@pytest.mark.parametrize("closed", [">&-", ">&- 2>&- <&-"])
def test_closed_standard_streams_are_no_fault(words, closed):
    command = [sys.executable, "-m", "flow2onnx", *words, save_dense()]
    ended = subprocess.run(["sh", "-c", f'"$@" {closed}', "sh", *command], stderr=subprocess.PIPE)
    assert (ended.returncode, without_progress(ended.stderr.decode())) == (0, "")


@pytest.mark.parametrize("flag", ["--report", "--plot"])
def test_a_file_that_cannot_be_written_is_refused_before_the_work(flag):
    assert "cannot write model.pb/r.svg" in refusal(save_dense(), flag, "model.pb/r.svg", code=1)


@pytest.mark.parametrize("listed", [[1.0], [1.0, 2.0]], ids=["one value", "two values"])
def test_the_limit_on_filled_constants_holds_for_their_sum(listed, monkeypatch):
    def save_with(count):
        graph = graph_def(
            lambda x: tf.add_n([x, *(tf.constant(1.0, shape=[1000]) for _ in range(count))]), x=[1000]
        )
        for node in graph.node[1 : 1 + count]:
            node.attr["value"].tensor.float_val[:] = listed
        return tf.io.write_graph(graph, ".", "model.pb", as_text=False)

    monkeypatch.setattr(filled_constants, "MAX_FILLED_BYTES", 10_000)
    assert "all such constants together are past the limit" in refusal(save_with(3), code=1)
    convert(save_with(2))
