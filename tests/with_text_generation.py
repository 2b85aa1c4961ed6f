"""`--task text-generation` on KerasHub's own models, from each kind of source to onnxruntime-genai.

These need KerasHub, so `make test-oldest` runs them. `tests/generation/` has the step's many forms.
"""

import json
from pathlib import Path

import keras
import keras_hub
import numpy as np
import onnxruntime_genai as genai
import pytest
from keras_hub import models

import flow2onnx
from commands import ROOT, convert, python, read_report, refusal, run, save_graph, scratch  # noqa: F401
from flow2onnx.cli import inspect, verify
from tiny_decoders import graph_of_folder, logits_by_piece
from tiny_tokenizers import AS_GEMMA, LINES, sentence_pieces

TASK = ("--task", "text-generation", "-o", "out/")
SIZES = {"num_layers": 1, "hidden_dim": 32, "intermediate_dim": 32}
GROUPED = {**SIZES, "num_query_heads": 4, "num_key_value_heads": 2}
IDS = np.random.default_rng(0).integers(50, size=(1, 9))


def stirred(model):
    """Fresh weights are so small that positions and masks would hardly matter."""
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.25, weight.shape) + (weight.ndim == 1))
    return model


def llama(**settings):
    return stirred(models.LlamaCausalLM(models.LlamaBackbone(50, **GROUPED, **settings), None))


def gemma_with_a_tokenizer():
    window = {"use_sliding_window_attention": True, "sliding_window_size": 4}
    backbone = models.GemmaBackbone(600, **GROUPED, head_dim=16, attention_logit_soft_cap=5.0, **window)
    tokenizer = keras_hub.tokenizers.GemmaTokenizer(sentence_pieces(**AS_GEMMA))
    return stirred(models.GemmaCausalLM(backbone, models.GemmaCausalLMPreprocessor(tokenizer)))


def whole_logits(model, ids):
    return np.asarray(model({"token_ids": ids, "padding_mask": np.ones_like(ids)}))


def assert_steps_like(model):
    actual = np.concatenate(logits_by_piece(IDS, np.ones_like(IDS), [5, 6, 9]), axis=1)
    np.testing.assert_allclose(actual, whole_logits(model, IDS), rtol=1e-3, atol=1e-4)


def test_a_preset_becomes_a_verified_folder_that_generates_the_source_s_tokens_in_a_padded_batch():
    model = gemma_with_a_tokenizer()
    model.save_to_preset("preset")
    ended = run("preset", *TASK, "--target", "onnxruntime", "--require-verified", "--report", "report.json")
    assert ended.code == 0, ended
    assert "tokens a second in onnxruntime-genai" in ended.out and "updated in place" in ended.out
    assert "past a window of 4" in ended.out and "the tokenizer agrees" in ended.out
    generation = read_report()["generation"]
    assert (generation["family"], generation["caches"], generation["quality"]) == ("Gemma", 1, None)
    assert generation["continuation"]["prompt"] == "The capital of France is"

    example = python(ROOT / "examples/generate.py", "out", "The capital of France is")
    assert example.out.startswith("The capital of France is" + generation["continuation"]["text"][0])

    loaded = genai.Model("out")
    pad = json.loads(Path("out/genai_config.json").read_text())["model"]["pad_token_id"]
    prompts = [[29, 30, 31, 32, 33, 34], [39, 40], [41, 42, 43]]
    settings = genai.GeneratorParams(loaded)
    settings.set_search_options(batch_size=3, max_length=12)
    generator = genai.Generator(loaded, settings)
    # onnxruntime-genai masks only the pad tokens at the end of a prompt.
    generator.append_tokens(np.array([prompt + [pad] * (6 - len(prompt)) for prompt in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    for row, prompt in enumerate(prompts):
        new = generator.get_sequence(row)[6:].tolist()
        assert new == whole_logits(model, np.array([prompt + new[:-1]]))[0, -6:].argmax(-1).tolist()

    assert run("preset", "--onnx", "out", "--require-verified", command=verify.COMMAND).code == 0
    spec = Path("out/tokenizer.json")
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"post_processor": None}))
    ended = run("preset", "--onnx", "out", command=verify.COMMAND)
    assert ended.code == 3 and "tokenizer.json encodes" in ended.err
    model.backbone.layer_norm.scale.assign_add(np.full(32, 0.01))
    model.save_to_preset("preset")
    ended = run("preset", "--onnx", "out/model.onnx", "--rtol", "1e-4", command=verify.COMMAND)
    assert ended.code == 3 and "mismatch" in ended.out + ended.err


def test_a_text_file_calibrates_and_the_summary_gives_the_change_in_perplexity():
    gemma_with_a_tokenizer().save_to_preset("preset")
    Path("real.txt").write_bytes("\r\n".join(LINES[:150]).encode("utf-8-sig"))
    flags = "--precision", "int4-weights", "--min-snr", "5", "--sample-inputs", "real.txt"
    ended = run("preset", *TASK, *flags, "--target", "onnxruntime", "--require-verified")
    assert ended.code == 0, ended
    assert "perplexity" in ended.out and "tokens of your text" in ended.out
    assert {"MatMulNBits", "GatherBlockQuantized"} <= {node.op_type for node in graph_of_folder().node}


@pytest.mark.parametrize("path", ["preset", "backbone", "model.keras"])
def test_a_tied_model_that_kerashub_cannot_load_again_converts(path):
    model = llama(tie_word_embeddings=True)
    if path == "model.keras":
        model.save(path)
    else:
        (model.backbone if path == "backbone" else model).save_to_preset(path)
    assert run(path, *TASK, "--no-verify").code == 0
    assert_steps_like(model)
    assert {file.name for file in Path("out").glob("*.json")} == {"config.json", "genai_config.json"}


@pytest.mark.parametrize("change", ["lora", "int8"])
def test_a_tuned_or_quantized_model_in_memory_converts_and_stays_as_it_was(change):
    model = llama()
    model.quantize("int8") if change == "int8" else stirred(model.backbone.enable_lora(2) or model)
    sampler = model.sampler
    flow2onnx.export(model, "out", task="text-generation", opset=23, verify=False)
    assert model.sampler is sampler
    assert_steps_like(model)


def test_a_model_whose_two_calls_disagree_is_refused():
    backbone = models.GPTNeoXBackbone(50, **SIZES, num_heads=2, rotary_percentage=0.5)
    with pytest.raises(flow2onnx.UnsupportedError, match="other logits through its cache than for the whole"):
        flow2onnx.export(stirred(models.GPTNeoXCausalLM(backbone, None)), "out", task="text-generation")


def test_without_the_task_a_note_names_it_and_inspect_shows_the_step():
    llama().save_to_preset("preset")
    assert "--task text-generation" in convert("preset")
    ended = run("preset", "--task", "text-generation", command=inspect.COMMAND)
    assert ended.code == 0 and "past_key_values.0.key" in ended.out


def test_what_is_no_language_model_or_does_not_go_with_the_task_is_refused():
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save("dense.keras")
    assert "needs a CausalLM of KerasHub, and this is a Sequential" in refusal("dense.keras", *TASK)
    assert "this is a GraphDef" in refusal(save_graph(lambda x: -x, x=[2]), *TASK)
    assert "there is no task 'chat'" in refusal("dense.keras", "--task", "chat")
    assert "--inputs cannot go with --task" in refusal("dense.keras", *TASK, "--inputs", "x")
    assert "writes a folder" in refusal("dense.keras", "--task", "text-generation", "-o", "model.onnx")
