"""Weights without a model are refused with lines that convert them, and those lines work."""

import textwrap
from pathlib import Path

import keras
import numpy as np
import orbax.checkpoint
import pytest
import safetensors.numpy
from flax import nnx

import flow2onnx
from commands import compute, refusal, scratch  # noqa: F401

X = np.ones([1, 3], np.float32)


def run_the_lines_of(message, **names):
    _, _, lines = message.partition("\n")
    libraries = {"flow2onnx": flow2onnx, "safetensors": safetensors, "orbax": orbax, "nnx": nnx}
    exec(textwrap.dedent(lines), {**libraries, **names})
    return compute("model.onnx", X)[0]


def test_a_safetensors_file():
    build = lambda: keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="dense")], name="net")
    trained = build()
    safetensors.numpy.save_file({weight.path: weight.numpy() for weight in trained.weights}, "w.bin")
    message = refusal("w.bin", code=1)
    assert "w.bin holds weights only" in message
    np.testing.assert_allclose(run_the_lines_of(message, model=build()), trained(X), rtol=1e-5)


def test_a_safetensors_file_beside_its_config():
    Path("bert").mkdir()
    Path("bert/config.json").write_text("{}")
    safetensors.numpy.save_file({"w": X}, "bert/model.safetensors")
    assert "name its folder, bert," in refusal("bert/model.safetensors", code=1)


def test_a_folder_of_pickled_weights():
    Path("bert").mkdir()
    for name in ("config.json", "pytorch_model.bin"):
        Path("bert", name).write_text("{}")
    assert "safe_serialization=True" in refusal("bert", code=1)


def test_the_last_step_of_an_orbax_checkpoint():
    with orbax.checkpoint.CheckpointManager(Path("steps").absolute()) as manager:
        for step in (9, 10):
            trained = nnx.Linear(3, 2, rngs=nnx.Rngs(step))
            manager.save(step, args=orbax.checkpoint.args.StandardSave(nnx.state(trained)))
    message = refusal("steps", code=1)
    assert "steps is an Orbax checkpoint" in message
    result = run_the_lines_of(message, model=nnx.Linear(3, 2, rngs=nnx.Rngs(0)), example_input=X)
    np.testing.assert_allclose(result, trained(X), rtol=1e-5)


@pytest.mark.parametrize("source", ["preset", "hf://owner/name"])
def test_a_preset_without_keras_hub_names_the_extra(source):
    Path("preset").mkdir()
    for name in ("config.json", "task.json"):
        Path("preset", name).write_text("{}")
    assert 'pip install "flow2onnx[hub]"' in refusal(source)


def test_a_single_orbax_checkpoint():
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("saved").absolute(), {"kernel": X})
    assert f"restore({str(Path('saved').absolute())!r}," in refusal("saved", code=1)
