"""Presets, Hugging Face folders and Keras files with KerasHub's classes.

KerasHub needs an earlier Keras than the other tests, so `make test-oldest` runs these in an environment of
their own. Only the first test verifies. The others compare the file with KerasHub themselves, which is
quicker.
"""

import json
import shutil
import socket
import zipfile
from pathlib import Path

import huggingface_hub
import keras
import keras_hub
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from keras_hub import models

import flow2onnx
from commands import convert, interface, read_report, refusal, run, scratch  # noqa: F401
from flow2onnx.cli import inspect, verify
from flow2onnx.runtimes.onnxruntime import open_session

RNG = np.random.default_rng(0)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fox"]
TEXT = {"token_ids": np.array([[2, 5, 6, 3], [2, 6, 3, 0]], np.int32)}
TEXT["padding_mask"] = np.sign(TEXT["token_ids"])
BERT_TEXT = {**TEXT, "segment_ids": np.zeros_like(TEXT["token_ids"])}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def assert_computes(feed, expected):
    """Assert that out.onnx gives `expected`, which is one array or a dict of them by name."""
    session = open_session(Path("out.onnx"))
    names = list(expected) if isinstance(expected, dict) else None
    feed = feed if isinstance(feed, dict) else {session.get_inputs()[0].name: feed}
    for actual, wanted in zip(session.run(names, feed), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-5)


def metadata():
    return {entry.key: entry.value for entry in onnx.load("out.onnx").metadata_props}


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def bert():
    return models.BertBackbone(len(WORDS), num_layers=1, num_heads=2, hidden_dim=8, intermediate_dim=8)


def text_classifier():
    preprocessor = models.BertTextClassifierPreprocessor(keras_hub.tokenizers.BertTokenizer(WORDS))
    return models.BertTextClassifier(bert(), 3, preprocessor)


def image_classifier():
    backbone = models.ViTBackbone((8, 8, 3), 4, num_layers=1, num_heads=2, hidden_dim=8, mlp_dim=8)
    converter = keras_hub.layers.ViTImageConverter(image_size=(8, 8), scale=[0.01, 0.02, 0.03], offset=-1.0)
    return models.ViTImageClassifier(backbone, 2, models.ViTImageClassifierPreprocessor(converter))


def save_hugging_face(config, shapes, dtype=np.float32):
    """Write the folder "hf", with random weights of these shapes by name."""
    Path("hf").mkdir()
    Path("hf/config.json").write_text(json.dumps(config | {"torch_dtype": np.dtype(dtype).name}))
    weights = {name: RNG.normal(0, 0.3, shape).astype(dtype) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, "hf/model.safetensors")
    return "hf"


def layers(prefix, names, shape):
    """Return the shapes of the weight and the bias of each of these layers."""
    parts = {"weight": shape, "bias": shape[:1]}
    return {f"{prefix}{name}.{part}": parts[part] for name in names.split() for part in parts}


def hugging_face_bert(architecture, dtype=np.float32, words=7):
    config = {"model_type": "bert", "architectures": [architecture], "id2label": {"0": "no", "1": "yes"}}
    config |= {"vocab_size": words, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    config |= {"intermediate_size": 8, "max_position_embeddings": 512, "type_vocab_size": 2}
    rows = {"word": words, "position": 512, "token_type": 2}
    shapes = {f"embeddings.{kind}_embeddings.weight": (count, 8) for kind, count in rows.items()}
    dense = "attention.self.query attention.self.key attention.self.value attention.output.dense"
    shapes |= layers("encoder.layer.0.", f"{dense} intermediate.dense output.dense", (8, 8))
    shapes |= layers("encoder.layer.0.", "attention.output.LayerNorm output.LayerNorm", (8,))
    shapes |= layers("", "embeddings.LayerNorm", (8,)) | layers("", "pooler.dense", (8, 8))
    return save_hugging_face(config, shapes, dtype)


def hugging_face_vit():
    config = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "image_size": 8}
    config |= {"patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    config |= {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config |= {"qkv_bias": True, "id2label": {"1": "Füchse", "0": "cats"}}
    dense = " ".join(f"attention.attention.{name}" for name in ("query", "key", "value"))
    shapes = {"vit.embeddings.cls_token": (1, 1, 8), "vit.embeddings.position_embeddings": (1, 5, 8)}
    shapes |= layers("vit.embeddings.", "patch_embeddings.projection", (8, 3, 4, 4))
    shapes |= layers("vit.encoder.layer.0.", f"{dense} attention.output.dense", (8, 8))
    shapes |= layers("vit.encoder.layer.0.", "intermediate.dense output.dense", (8, 8))
    shapes |= layers("vit.encoder.layer.0.", "layernorm_before layernorm_after", (8,))
    return save_hugging_face(
        config, shapes | layers("", "vit.layernorm", (8,)) | layers("", "classifier", (2, 8))
    )


def test_the_preset_of_a_task_is_verified_and_brings_its_tokenizer():
    model = text_classifier()
    model.save_to_preset("bert_base_en")  # which is also the name of a preset on Kaggle
    Path("out.tokenizer").mkdir()
    for name in ("vocab.txt", "my notes.txt"):
        Path("out.tokenizer", name).write_text("earlier")
    assert "a tokenizer that flow2onnx has not written" in refusal("bert_base_en", "-o", "out.onnx")
    Path("out.tokenizer/.flow2onnx").touch()
    ended = run("bert_base_en", "-o", "out.onnx", "--require-verified", "--report", "report.json")
    assert ended.code == 0, ended
    assert interface() == (dict.fromkeys(BERT_TEXT, ["batch", "sequence"]), {"logits": ["batch", 3]})  # noqa: RUF024
    assert_computes(BERT_TEXT, model(BERT_TEXT))
    assert (read_report()["source"]["format"], read_report()["tokenizer"]) == ("preset", "out.tokenizer")
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset("out.tokenizer")
    assert list(tokenizer("a fox")) == [5, 6]
    assert Path("out.tokenizer/my notes.txt").exists() and not Path("out.tokenizer/vocab.txt").exists()
    inspection = run("bert_base_en", command=inspect.COMMAND).out
    assert "BertTextClassifier" in inspection and "logits: float32[batch, 3]" in inspection


@pytest.mark.parametrize("kind", ["preset", "keras file", "in memory"])
def test_a_backbones_outputs_have_the_keys_of_their_dict(kind):
    model = bert()
    if kind == "in memory":
        flow2onnx.export(model, "out.onnx", verify=False)
    elif kind == "preset":
        model.save_to_preset("model")
        convert("model")
    else:
        model.save("model.keras")
        convert("model.keras")
    assert_computes(BERT_TEXT, dict(sorted(model(BERT_TEXT).items())))
    assert not Path("out.tokenizer").exists()


def test_a_keras_file_brings_its_tokenizer_too():
    text_classifier().save("model.keras")
    convert("model.keras")
    assert list(keras_hub.tokenizers.Tokenizer.from_preset("out.tokenizer")("fox a")) == [6, 5]
    assert "--plugin" not in run("model.keras", command=inspect.COMMAND).out.partition("note:")[0]


def test_a_layer_of_keras_is_not_taken_for_keras_hubs_of_the_same_name():
    stack = [keras.layers.RMSNormalization(epsilon=0.5), keras_hub.layers.SinePositionEncoding()]
    x = keras.Input((3, 4))
    model = keras.Model(x, stack[0](x) + stack[1](x))
    model.save("model.keras")
    convert("model.keras")
    sample = RNG.normal(size=(2, 3, 4)).astype(np.float32)
    assert_computes(sample, model(sample))


def test_the_preset_of_a_quantized_backbone_stays_quantized():
    model = bert()
    model.quantize("int8")
    model.save_to_preset("preset")
    convert("preset")
    types = {weight.data_type for weight in onnx.load("out.onnx").graph.initializer}
    assert types & {onnx.TensorProto.INT8, onnx.TensorProto.UINT8}


@pytest.mark.parametrize("path", ["preset", "model.keras"])
def test_the_image_converter_goes_into_the_file_by_a_flag(path):
    model = image_classifier()
    (model.save_to_preset if path == "preset" else model.save)(path)
    pixels = RNG.integers(0, 256, (2, 13, 9, 3), np.uint8)
    converted = np.asarray(model.preprocessor(pixels.astype(np.float32)))
    expected = model(converted)
    assert "resized to 8 by 8 and scaled; --image-converter" in convert(path)
    assert_computes(converted, expected)
    convert(path, "--image-converter", "--input-types", "images=uint8")
    assert interface()[0] == {"images": ["batch", "height", "width", 3]}
    assert_computes(pixels, expected)
    if path == "preset":  # the file has recorded the flag
        assert run(path, "--onnx", "out.onnx", "--require-verified", command=verify.COMMAND).code == 0


def test_a_task_without_the_weights_of_its_head_is_its_backbone():
    model = text_classifier()
    model.save_to_preset("preset")
    Path("preset/task.weights.h5").unlink()
    assert "backbone alone, without a head: KerasHub loads no weights" in convert("preset")
    assert_computes(BERT_TEXT, dict(sorted(model.backbone(BERT_TEXT).items())))
    assert "leave out --image-converter" in refusal("preset", "--image-converter")


@pytest.mark.parametrize(
    ("architecture", "why"),
    [
        ("BertForSequenceClassification", "loads no weights for the head"),
        ("BertForMultipleChoice", "no task"),
    ],
)
def test_a_head_that_keras_hub_does_not_load_is_left_out_with_its_labels(architecture, why):
    assert why in convert(hugging_face_bert(architecture))
    assert_computes(BERT_TEXT, dict(sorted(models.Backbone.from_preset("hf")(BERT_TEXT).items())))
    assert "labels" not in metadata()


def test_an_image_classifier_of_hugging_face_is_whole_and_has_its_labels():
    assert "backbone alone" not in convert(hugging_face_vit())
    images = RNG.normal(size=(2, 8, 8, 3)).astype(np.float32)
    assert_computes(images, models.ImageClassifier.from_preset("hf", preprocessor=None)(images))
    assert json.loads(metadata()["labels"]) == ["cats", "Füchse"]


@pytest.mark.parametrize(("last_step", "is_whole"), [("Normalize", True), ("Dense", False)])
def test_an_embedder_is_whole_only_if_keras_hub_has_all_its_steps(last_step, is_whole):
    hugging_face_bert("BertModel")
    steps = [
        {"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling", last_step)
    ]
    Path("hf/modules.json").write_text(json.dumps(steps))
    Path("hf/1_Pooling").mkdir()
    Path("hf/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    assert ("backbone alone" not in convert("hf")) == is_whole
    assert (list(interface()[1].values()) == [["batch", 8]]) == is_whole


def test_a_backbone_with_a_weight_that_keras_hub_leaves_out_is_refused(monkeypatch):
    from keras_hub.src.utils.transformers.safetensor_utils import SafetensorLoader

    port_weight = SafetensorLoader.port_weight

    def forgetful(loader, keras_variable, hf_weight_key, **settings):
        if hf_weight_key != "pooler.dense.weight":
            port_weight(loader, keras_variable, hf_weight_key, **settings)

    monkeypatch.setattr(SafetensorLoader, "port_weight", forgetful)
    assert "pooled_dense/kernel" in refusal(hugging_face_bert("BertModel"), code=1)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_weights_of_16_bits_keep_their_size_and_compute_in_float32(dtype):
    convert(hugging_face_bert("BertModel", dtype, words=99))
    largest = max(onnx.load("out.onnx").graph.initializer, key=lambda weight: len(weight.raw_data))
    assert onnx.numpy_helper.to_array(largest).dtype == dtype
    assert_computes(BERT_TEXT, dict(sorted(models.Backbone.from_preset("hf")(BERT_TEXT).items())))


def test_an_address_is_fetched_and_its_tokenizer_is_copied(monkeypatch):
    hugging_face_bert("BertModel")
    Path("hf/vocab.txt").write_text("\n".join(WORDS))
    asked = []

    def download(repository, revision, allow_patterns):
        asked.append((repository, revision))
        return "hf"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert run("hf://owner/bert.v1@main", "--no-verify").code == 0
    assert set(asked) == {("owner/bert.v1", "main")}
    assert sorted(file.name for file in Path("bert.v1@main.tokenizer").glob("[!.]*")) == [
        "config.json",
        "vocab.txt",
    ]
    assert "write hf://OWNER/NAME" in refusal("hf://bert")


def test_bad_folders_get_one_message_each():
    hugging_face_bert("BertModel")

    def refusal_with(name, content):
        shutil.rmtree("bad", ignore_errors=True)
        shutil.copytree("hf", "bad")
        Path("bad", name).write_bytes(content)
        return refusal("bad", code=1)

    cut = Path("hf/model.safetensors").read_bytes()[:-100]
    outside = json.dumps({"weight_map": {"w": "../hf/model.safetensors"}}).encode()
    assert "git lfs pull" in refusal_with("model.safetensors", b"version https://git-lfs.github.com/spec/v1")
    assert "damaged or only partly downloaded" in refusal_with("model.safetensors", cut)
    assert "leads outside its folder" in refusal_with("model.safetensors.index.json", outside)
    assert "no model for the architecture whisper" in refusal_with(
        "config.json", b'{"model_type": "whisper"}'
    )
    assert "is no preset" in refusal_with("config.json", b"{}")
    assert "modules.json is damaged" in refusal_with("modules.json", b"[1")
    assert "would overwrite a part of the model" in refusal("hf", "-o", "hf/model.safetensors")


def test_a_preset_that_windows_has_saved_again_gives_the_same_file():
    hugging_face_bert("BertModel")
    convert("hf")
    before = onnx.load("out.onnx").graph.initializer
    config = Path("hf/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    convert("hf")
    assert [each.raw_data for each in onnx.load("out.onnx").graph.initializer] == [e.raw_data for e in before]


def test_code_from_a_preset_runs_only_if_it_is_trusted():
    images = keras.Input((4, 4, 3), name="images")
    backbone = keras.Model(images, keras.layers.Lambda(lambda x: x * 2)(images))
    model = models.ImageClassifier(backbone, num_classes=2)
    model.save_to_preset("preset")
    assert "--trust-code" in refusal("preset", code=1)
    convert("preset", "--trust-code")
    sample = RNG.normal(size=(2, 4, 4, 3)).astype(np.float32)
    assert_computes(sample, model(sample))


@pytest.mark.parametrize("module", ["builtins", "keras_hub.tokenizers"])
def test_a_file_cannot_call_keras_hubs_helpers(module, monkeypatch):
    calls = []

    def helper(x):
        calls.append(x)
        return x

    helper.__module__ = "keras_hub.src.utils"
    monkeypatch.setitem(keras.utils.get_custom_objects(), "keras_hub>helper", helper)
    keras.Sequential([keras.Input((2,)), keras.layers.Activation(helper)]).save("model.keras")
    calls.clear()
    with zipfile.ZipFile("model.keras") as archive:
        archive.extractall("model")
    edit_json(
        "model/config.json", lambda c: c["config"]["layers"][1]["config"]["activation"].update(module=module)
    )
    refusal("model", code=1)
    assert not calls and "keras_hub>helper" in keras.utils.get_custom_objects()
