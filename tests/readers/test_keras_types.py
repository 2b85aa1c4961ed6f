"""Keras models that are quantized, in bfloat16, or have LoRA. Keras itself is the oracle."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import flow2onnx
from converting import converted
from flow2onnx.readers.in_memory import read_keras_model
from flow2onnx.runtimes.onnxruntime import open_session
from graphs import assert_same, checked_session, op_counts
from oracle import noise

TOKENS = np.int32([[3, 0, 49, 7, 7], [1, 2, 30, 4, 5]])


def stirred(model):
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign((noise(*weight.shape, seed=seed) * 0.2).astype(weight.dtype))
    return model


def language_model(dtype=None):
    tokens = keras.Input((None,), dtype="int32", name="x")
    embedding = layers.ReversibleEmbedding(50, 32, dtype=dtype)
    x = layers.EinsumDense("abc,cde->abde", (None, 3, 11), bias_axes="de", dtype=dtype)(embedding(tokens))
    x = layers.EinsumDense("abde,dec->abc", (None, 40), activation="relu", dtype=dtype)(x)
    return stirred(keras.Model(tokens, embedding(layers.Dense(32, dtype=dtype)(x), reverse=True)))


def with_lora(model):
    for layer in model.layers[1:]:
        layer.enable_lora(2, lora_alpha=3)
    return stirred(model)


def checked(model, x, opsets, tolerance=1e-5):
    """Compare the file with Keras at each opset, and return it by opset."""
    source, expected = read_keras_model(model, None), np.asarray(model(x)).astype(np.float32)
    files = {opset: converted(source, opset) for opset in opsets}
    for encoded in files.values():
        assert_same(checked_session(encoded).run(None, {"x": x}), [expected], tolerance)
    return files


def stored_bytes(encoded, element_type):
    tensors = onnx.load_from_string(encoded).graph.initializer
    return sum(len(each.raw_data) for each in tensors if each.data_type == element_type)


def test_int8_multiplies_integers(opsets):
    model = language_model()
    model.quantize("int8")
    for encoded in checked(model, TOKENS, opsets).values():
        counts = op_counts(encoded)
        assert (counts["MatMulInteger"], counts["MatMul"], counts["Gemm"]) == (4, 0, 0)
        assert stored_bytes(encoded, onnx.TensorProto.INT8) == 0  # The tied table is stored once.
        assert stored_bytes(encoded, onnx.TensorProto.UINT8) == 50 * 32 + 32 * 33 + 33 * 40 + 40 * 32 + 1


def test_lora_on_int4_stays_beside_the_packed_weights():
    model = language_model()
    model.quantize("int4")
    files = checked(with_lora(model), TOKENS, [11, 21])
    assert stored_bytes(files[21], onnx.TensorProto.INT4) >= (32 * 33 + 33 * 40 + 40 * 32) / 2


def test_float8():
    model = language_model()
    model.quantize("float8")
    files = checked(model, TOKENS, [18, 19])
    assert stored_bytes(files[19], onnx.TensorProto.FLOAT8E4M3FN) == 32 * 33 + 33 * 40 + 40 * 32


def test_lora_is_merged_into_bfloat16_weights():
    encoded = checked(with_lora(language_model("bfloat16")), TOKENS, [18], tolerance=5e-2)[18]
    counts = op_counts(encoded)
    assert counts["MatMul"] + counts["Gemm"] == 4
    assert stored_bytes(encoded, onnx.TensorProto.BFLOAT16) == 2 * (50 * 32 + 32 * 33 + 33 * 40 + 40 * 32)


def test_lora_is_merged_into_a_convolution():
    x = keras.Input((5, 5, 48), name="x")
    model = with_lora(keras.Model(x, layers.Conv2D(48, 3)(x)))
    assert set(op_counts(checked(model, noise(2, 5, 5, 48), [18])[18])) == {"Conv", "Transpose"}


@pytest.mark.parametrize("units", [129, 130])
def test_int4_in_external_data(units, tmp_path):
    x = keras.Input((131,), name="x")
    model = keras.Model(x, layers.Dense(units)(x))
    model.quantize("int4")
    flow2onnx.export(model, tmp_path / "m.onnx", opset=21, large_model=True, verify=False)
    tensors = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer
    (kernel,) = (each for each in tensors if each.data_type == onnx.TensorProto.INT4 and each.dims[0] == 131)
    assert {each.key: each.value for each in kernel.external_data}["length"] == str((131 * units + 1) // 2)
    x = noise(2, 131)
    assert_same(open_session(tmp_path / "m.onnx").run(None, {"x": x}), [np.asarray(model(x))])
