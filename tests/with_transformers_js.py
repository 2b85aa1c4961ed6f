"""transformers.js runs a folder of `--task text-generation`. `make test-oldest` puts it on NODE_PATH."""

import json
import subprocess
from pathlib import Path

import keras
import keras_hub
import numpy as np
from keras_hub import models

from commands import run, scratch  # noqa: F401
from tiny_tokenizers import AS_GEMMA, sentence_pieces

PROMPTS, STEPS = ["The three primary colours are", "Zoë  paid"], 6


def greedy(model, prompt):
    """Return the ids of a prompt and of the source's continuation, from whole calls."""
    ids = np.pad(prompt, (0, STEPS)).astype(np.int32)[None]
    for end in range(len(prompt), ids.shape[1]):
        ids[0, end] = np.argmax(model({"token_ids": ids, "padding_mask": np.ones_like(ids)})[0, end - 1])
    return ids[0].tolist()


def test_it_generates_the_source_s_tokens_alone_and_in_a_padded_batch():
    keras.utils.set_random_seed(0)
    tokenizer = keras_hub.tokenizers.GemmaTokenizer(sentence_pieces(**AS_GEMMA))
    heads = {"num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    backbone = models.GemmaBackbone(600, num_layers=1, hidden_dim=32, intermediate_dim=32, **heads)
    for weight in backbone.weights:  # or else the model repeats its last token
        weight.assign(keras.random.normal(weight.shape, stddev=0.3))
    model = models.GemmaCausalLM(backbone, models.GemmaCausalLMPreprocessor(tokenizer))
    model.save_to_preset("preset")
    expected = [greedy(model, [tokenizer.start_token_id, *tokenizer(prompt)]) for prompt in PROMPTS]
    assert len(set(expected[0][-STEPS:])) > 2
    folders = {"./portable": [], "./fused": ["--target", "onnxruntime"]}
    for folder, flags in folders.items():
        ended = run("preset", "--task", "text-generation", "-o", f"{folder}/", "--no-verify", *flags)
        assert ended.code == 0, ended.err

    request = json.dumps({"folders": list(folders), "prompts": PROMPTS, "steps": STEPS})
    script = Path(__file__).with_name("generate_in_transformers.js")
    ended = subprocess.run(["node", script, request], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    for result in json.loads(ended.stdout):
        assert result["text"] == tokenizer.detokenize(expected[0])
        assert [row[-len(ids) :] for row, ids in zip(result["ids"], expected, strict=True)] == expected
