import json
import zipfile
from collections import OrderedDict

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import reader_samples
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.readers.in_memory import read_keras_model
from flow2onnx.readers.keras.config import objects_in, runs_code
from flow2onnx.readers.keras.containers import check_weights
from flow2onnx.readers.keras.reader import read_keras_file
from frozen_graphs import assert_computes, noise

IMAGE = noise(2, 4, 4, 2)
FORMATS = pytest.mark.parametrize(
    ("library", "name"), [(k, n) for k in (keras, tf_keras) for n in ("m.keras", "m.h5")]
)


@FORMATS
def test_each_keras_reads_its_own_files(tmp_path, library, name):
    source = reader_samples.keras_model(library)
    source.save(tmp_path / name)
    model = read_keras_file((tmp_path / name).rename(tmp_path / "any name"))
    assert model.inputs[0].shape == (None, 4, 4, 2)
    assert_computes(model, {"image": IMAGE}, {"scores": source(IMAGE)})


def test_the_weights_of_an_archive_are_not_read_again_for_each_tensor(tmp_path, monkeypatch):
    path, sizes, read = tmp_path / "m.keras", [], zipfile.ZipExtFile.read
    keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64) for _ in range(10))]).save(path)

    def counted_read(*arguments):
        sizes.append(len(content := read(*arguments)))
        return content

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counted_read)
    check_weights(path)
    assert path.stat().st_size < sum(sizes) <= 2 * path.stat().st_size  # for the checksum, and for HDF5


def test_an_archive_that_is_not_zipped(tmp_path):
    source = reader_samples.keras_model(keras)
    source.save(str(tmp_path / "model"), zipped=False)
    assert_computes(read_keras_file(tmp_path / "model"), {"image": IMAGE}, {"scores": source(IMAGE)})


def save_with(library, layer, path):
    x = library.Input([3], name="x")
    library.Model(x, layer(x)).save(path)
    return path


@FORMATS
def test_code_in_a_file_is_not_run(tmp_path, library, name):
    path = save_with(library, library.layers.Lambda(lambda x: x * 2, name="twice"), tmp_path / name)
    with pytest.raises(UnsupportedError, match=r"Lambda 'twice'.*run code.*--trust-code"):
        read_keras_file(path)


@FORMATS
def test_a_custom_layer_is_named_and_can_be_registered(tmp_path, monkeypatch, library, name):
    class Twice(library.layers.Layer):
        def call(self, x):
            return x * 2

    path = save_with(library, Twice(name="y"), tmp_path / name)
    with pytest.raises(UnsupportedError, match=r"custom layers or objects: Twice\..*--plugin"):
        read_keras_file(path)
    monkeypatch.setitem(library.utils.get_custom_objects(), "Custom>Twice", Twice)
    assert_computes(read_keras_file(path), {"x": noise(1, 3)}, {"y": 2 * noise(1, 3)})


def test_op_layers_are_read_if_they_only_compute(tmp_path):
    path = save_with(tf_keras, lambda x: tf.nn.relu(tf.concat([x[:, 1:] * 2, x], 1)), tmp_path / "m.h5")
    model = read_keras_file(path)
    assert_computes(model, {"x": [[1, -2, 3]]}, dict.fromkeys(model.outputs, np.float32([[0, 6, 1, 0, 3]])))
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["config"]["function"] = "io.read_file"
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(UnsupportedError, match="would run code"):
        read_keras_file(path)


def test_weights_alone_are_no_model(tmp_path):
    reader_samples.keras_model(keras).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ModelError, match="weights but no model"):
        read_keras_file(tmp_path / "m.weights.h5")


def test_weights_may_not_come_from_another_file(tmp_path):
    path = reader_samples.keras_hdf5(tmp_path)
    with h5py.File(path, "r+") as file:
        file["model_weights/linked"] = h5py.ExternalLink("other.h5", "/")
    with pytest.raises(ModelError, match="from another file"):
        read_keras_file(path)


def test_a_vocabulary_may_not_come_from_another_folder(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")
    (tmp_path / "model").mkdir()
    x = tf_keras.Input([1], dtype="string")
    lookup = tf_keras.layers.StringLookup(vocabulary=str(tmp_path / "words.txt"))
    tf_keras.Model(x, lookup(x)).save(tmp_path / "model/m.keras")
    with pytest.raises(ModelError, match="outside its folder"):
        read_keras_file(tmp_path / "model/m.keras")


@FORMATS
def test_shared_layers_and_nested_models(tmp_path, library, name):
    x, dense = library.Input([3], name="x"), library.layers.Dense(3)
    inner_input = library.Input([3])
    inner = library.Model(inner_input, library.layers.Dense(3)(inner_input))
    chain = library.Sequential([library.layers.Dense(3)])
    y = library.layers.Add(name="y")([dense(inner(inner(dense(x)))), chain(chain(x))])
    source = library.Model(x, y)
    source.save(tmp_path / name)
    assert_computes(read_keras_file(tmp_path / name), {"x": noise(1, 3)}, {"y": source(noise(1, 3))})


@pytest.mark.parametrize("source", [["nobody", 0, 0], ["image", 1, 0], ["flat", 0, 0]])
def test_a_layer_whose_input_never_comes_is_refused(tmp_path, source):
    path = reader_samples.keras_hdf5(tmp_path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["inbound_nodes"] = [[[*source, {}]]]
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(ModelError, match="layer 'conv' comes from nowhere"):
        read_keras_file(path)


def test_outputs_in_an_ordered_dict_keep_their_own_names():
    x = keras.Input([3], name="x")
    heads = {"b": keras.layers.ReLU(name="b")(x), "a": keras.layers.Rescaling(2, name="a")(x)}
    model = read_keras_model(keras.Model(x, OrderedDict(heads)))
    assert_computes(model, {"x": [[1, -2, 3]]}, {"a": np.float32([[2, -4, 6]]), "b": np.float32([[1, 0, 3]])})


@pytest.mark.parametrize(
    ("kind", "settings", "is_refused"),
    [
        ("InstanceProperty", {"attr_name": "flat_values"}, False),
        ("InstanceMethod", {"attr_name": "nested_row_lengths"}, False),
        ("ClassMethod", {"cls_symbol": "RaggedTensor", "method_name": "from_tensor"}, False),
        ("InstanceProperty", {"attr_name": "graph"}, True),
        ("ClassMethod", {"cls_symbol": "data.Dataset", "method_name": "from_generator"}, True),
    ],
)
def test_a_layer_of_keras_2_may_use_only_the_members_of_tensors(kind, settings, is_refused):
    assert runs_code({"class_name": kind, "config": settings}, {}, lambda name: True) == is_refused


def test_the_loss_of_an_inner_model_is_checked_as_keras_compiles_that():
    loss = {"class_name": "__lambda__", "config": {}}
    inner = {"class_name": "Functional", "config": {}, "compile_config": {"loss": loss}}
    assert loss not in list(objects_in(inner))
    assert loss in list(objects_in({"class_name": "Sequential", "config": {"layers": [inner]}}))


def test_a_compiled_inner_model_needs_no_flag(tmp_path):
    inner = keras.Sequential([keras.Input([3]), keras.layers.ReLU()], name="inner")
    inner.compile("adam", keras.losses.huber, metrics=[keras.metrics.mean_absolute_error, "mse"])
    model = read_keras_file(save_with(keras, inner, tmp_path / "m.keras"))
    assert_computes(model, {"x": [[1, -2, 3]]}, {"inner": np.float32([[1, 0, 3]])})


def test_inputs_in_an_ordered_dict_keep_their_own_names():
    p, q = keras.Input([2], name="p"), keras.Input([2], name="q")
    model = read_keras_model(keras.Model(OrderedDict(z=p, a=q), keras.layers.Subtract(name="y")([p, q])))
    assert_computes(model, {"p": [[5, 7]], "q": [[1, 2]]}, {"y": np.float32([[4, 5]])})
