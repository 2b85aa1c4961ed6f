"""Tokenizers in Hugging Face's format, and the configs beside them, as onnxruntime-genai runs them.

These need KerasHub, so `make test-oldest` runs them.
"""

import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import keras_hub
import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import sentencepiece
import tokenizers
from keras_hub import models
from tokenizers import pre_tokenizers

import flow2onnx
from commands import scratch  # noqa: F401
from flow2onnx.errors import ModelError
from flow2onnx.readers.tokenizers import byte_pairs, check, tokenizer_of_model, tokenizer_of_preset
from flow2onnx.runtimes import genai_tokenizer
from flow2onnx.source.tokenizer import Tokenizer
from flow2onnx.writer.generation_configs import DecoderDescription, config_files
from tiny_tokenizers import AS_GEMMA, AS_LLAMA, LINES, sentence_pieces

TEXTS = [*check.PLAIN_TEXTS, *check.AWKWARD_TEXTS]
LLAMA3_TOKENS = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
]
GPT2, LLAMA3, O200K = byte_pairs._PATTERNS


@pytest.fixture(autouse=True)
def genai_in_process(request, monkeypatch):
    """Save most tests the start of a child process."""

    class InProcess:
        __enter__, __exit__ = lambda self: self, lambda *_: None

        def open(self, _, folder, **limits):
            runner = genai_tokenizer.Runner(folder)
            return SimpleNamespace(call=lambda method, argument: getattr(runner, method)(argument))

    if not request.node.get_closest_marker("own_children"):
        monkeypatch.setattr(check, "Child", InProcess)


@cache
def trained(pattern, *special_tokens):
    """Train a byte-pair tokenizer that splits by this pattern, as a model's makers do."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    made.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    made.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=list(special_tokens), initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(["".join(LINES)], trainer)
    return made


def in_keras_hub(kind, original, **settings):
    model = json.loads(original.to_str())["model"]
    return kind(model["vocab"], [" ".join(merge) for merge in model["merges"]], **settings)


def of(tokenizer, add_start_token=True):
    preprocessor = SimpleNamespace(tokenizer=tokenizer, add_start_token=add_start_token)
    return tokenizer_of_model(SimpleNamespace(preprocessor=preprocessor))


def write(folder, files):
    Path(folder).mkdir(exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
    return Path(folder)


def assert_right_in_both(made, encode, texts=TEXTS):
    """Assert that both libraries give the ids of `encode` after the start token, and the text back."""
    assert made.difference is None and made.checked_texts >= len(TEXTS)
    runner = genai_tokenizer.Runner(write("made", {**made.files, **genai_tokenizer.LEAST_CONFIG}))
    for text in texts:
        ids = [*([] if made.start_token is None else [made.start_token]), *encode(text)]
        assert made.encode(text) == runner.encode([text])[0] == ids, text
        assert made.decode(ids) == text and (not text or runner.decode(ids) in (text, f" {text}"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Gemma", AS_GEMMA), ("Llama", AS_LLAMA), ("Mistral", AS_LLAMA | {"split_digits": True})],
)
def test_sentencepiece_with_byte_fallback_is_exact(kind, settings):
    proto = sentence_pieces(**settings)
    made = of(getattr(keras_hub.tokenizers, f"{kind}Tokenizer")(proto, sequence_length=3))
    assert (made.start_token, made.end_tokens, len(made.notes)) == (1, (2,), 1)
    encode = sentencepiece.SentencePieceProcessor(model_proto=proto).encode
    assert_right_in_both(made, encode, [*TEXTS, "some  words, and " * 8000, "日本語のテキスト\n" * 4000])


def test_own_pieces_after_a_dummy_prefix_get_a_note():
    proto = sentence_pieces(**AS_LLAMA, user_defined_symbols=["<|endoftext|>", "<x>"])
    made = of(keras_hub.tokenizers.Phi3Tokenizer(proto), add_start_token=False)
    encode = sentencepiece.SentencePieceProcessor(model_proto=proto).encode
    assert_right_in_both(made, encode)
    assert made.encode("a<x>b") == encode("a<x> b")
    assert [note.split(",")[0] for note in made.notes] == ["after a piece such as '<x>'"]


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("add_start_token", [False, True])
def test_sentencepiece_with_its_default_normalizer(model_type, add_start_token):
    proto = sentence_pieces(model_type=model_type)
    made = of(keras_hub.tokenizers.LlamaTokenizer(proto), add_start_token)
    encode = sentencepiece.SentencePieceProcessor(model_proto=proto).encode
    assert_right_in_both(made, encode, check.PLAIN_TEXTS)
    assert [made.encode(text)[add_start_token:] for text in TEXTS] == encode(TEXTS)
    assert made.notes[-1].startswith("onnxruntime-genai encodes")  # since it skips a part of the work


@pytest.mark.parametrize(
    ("kind", "pattern", "special_tokens", "start", "ends"),
    [
        ("GPT2", GPT2, ["<|endoftext|>"], 0, (0,)),
        ("Llama3", LLAMA3, LLAMA3_TOKENS, 0, (1, 2)),
        ("Qwen", LLAMA3.replace("{1,3}", ""), ["<|endoftext|>"], None, (0,)),
        ("Qwen", O200K, ["<|endoftext|>"], None, (0,)),
        ("Qwen", r"[\s\S]+", ["<|endoftext|>"], None, (0,)),
    ],
    ids=["gpt2", "llama3", "qwen", "o200k", "unsplit"],
)
def test_byte_pairs_are_split_as_they_were_learned(kind, pattern, special_tokens, start, ends):
    original = trained(pattern, *special_tokens)
    made = of(in_keras_hub(getattr(keras_hub.tokenizers, f"{kind}Tokenizer"), original))
    assert (made.start_token, made.end_tokens) == (start, ends)
    assert_right_in_both(made, lambda text: original.encode(text).ids)
    assert made.encode(f"a{special_tokens[0]}")[-1] == 0


def test_a_tokenizer_that_does_more_than_its_vocabulary_says_is_a_difference():
    class Shouting(keras_hub.tokenizers.GPT2Tokenizer):
        def tokenize(self, texts):
            return super().tokenize([text.upper() for text in texts])

    made = of(in_keras_hub(Shouting, trained(GPT2, "<|endoftext|>")))
    assert made.difference.startswith("the tokenizer encodes 'The three primary colours are' with [")


def test_plain_text_that_the_runtime_gets_wrong_is_a_difference():
    original = trained(GPT2, "<|endoftext|>")
    made = of(in_keras_hub(keras_hub.tokenizers.GPT2Tokenizer, original, add_prefix_space=True))
    assert made.encode("one")[1:] == original.encode(" one").ids
    assert made.difference.startswith("onnxruntime-genai encodes 'The three primary colours are'")


def test_a_tokenizer_of_another_kind_gives_a_note_and_no_files():
    made = of(keras_hub.tokenizers.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]))
    assert (made.files, made.end_tokens, made.difference) == ({}, (3,), None)
    assert "cannot express this BertTokenizer" in made.notes[0]
    assert tokenizer_of_model(SimpleNamespace(preprocessor=None)) is None


def test_a_model_with_such_a_tokenizer_is_verified_without_it():
    words = keras_hub.tokenizers.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    backbone = models.GPT2Backbone(20, num_layers=1, num_heads=2, hidden_dim=16, intermediate_dim=16)
    model = models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(words))
    report = flow2onnx.export(model, "out/", task="text-generation")
    assert report["verification"]["status"] == "verified"
    assert any("has no tokenizer" in note for note in report["notes"])
    assert json.loads(Path("out/genai_config.json").read_text())["model"]["eos_token_id"] == [3]
    assert not Path("out/tokenizer.json").exists()


def save_preset(preprocessor):
    preprocessor.save_to_preset("preset")
    return write("preset", {"config.json": {"registered_name": "keras_hub>Backbone"}})


@pytest.mark.own_children
def test_a_preset_gives_the_same_as_its_model():
    tokenizer = keras_hub.tokenizers.GemmaTokenizer(sentence_pieces(**AS_GEMMA))
    preset = save_preset(models.GemmaCausalLMPreprocessor(tokenizer, add_start_token=False))
    assert tokenizer_of_preset(preset) == of(tokenizer, add_start_token=False)
    Path("preset/assets/tokenizer/vocabulary.spm").write_text("damaged")
    with pytest.raises(ModelError, match="KerasHub cannot load the tokenizer"):
        tokenizer_of_preset(preset)
    write(preset, {"tokenizer.json": {"registered_name": "keras_hub>GemmaBackbone", "config": {}}})
    with pytest.raises(ModelError, match="which KerasHub does not have"):
        tokenizer_of_preset(preset)
    assert tokenizer_of_preset(write("bare", {"config.json": {"registered_name": "x"}})) is None


def test_a_preset_whose_special_tokens_keras_hub_has_lost():
    original = trained(GPT2, "<|endoftext|>")
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "misc_special_tokens": set()}
    tokenizer = in_keras_hub(keras_hub.tokenizers.Llama3Tokenizer, original, **special)
    made = tokenizer_of_preset(save_preset(models.Llama3CausalLMPreprocessor(tokenizer)))
    assert (made.start_token, made.end_tokens) == (None, (0,))
    assert made.notes[0].endswith("generation stops at <|endoftext|>")
    assert_right_in_both(made, lambda text: original.encode(text).ids)


def test_an_original_is_kept_with_its_chat_template_and_its_end_tokens():
    original = trained(LLAMA3, *LLAMA3_TOKENS)
    starting = tokenizers.Tokenizer.from_str(original.to_str())
    starting.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 0)]
    )
    files = {"config.json": {"model_type": "llama"}, "tokenizer.json": starting.to_str(pretty=True).encode()}
    files["generation_config.json"] = {"eos_token_id": [2]}
    files["tokenizer_config.json"] = {"eos_token": {"content": "<|end_of_text|>"}, "chat_template": "hello"}
    made = tokenizer_of_preset(write("hf", files))
    assert (made.start_token, made.end_tokens) == (0, (2, 1))
    assert (made.files["tokenizer.json"], made.files["chat_template.jinja"]) == (
        files["tokenizer.json"],
        b"hello",
    )
    assert_right_in_both(made, lambda text: original.encode(text).ids)
    with pytest.raises(ModelError, match=r"cannot read tokenizer\.json"):
        tokenizer_of_preset(write("hf", {"tokenizer.json": {"model": 3}}))


def test_an_original_that_splits_digits_is_spelled_so_that_the_runtime_does_too():
    original = tokenizers.Tokenizer.from_str(trained(GPT2, "<|endoftext|>").to_str())
    original.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]
    )
    files = {"config.json": {"eos_token_id": 0}, "tokenizer.json": original.to_str().encode()}
    assert_right_in_both(tokenizer_of_preset(write("hf", files)), lambda text: original.encode(text).ids)


def test_an_original_from_sentencepiece_is_spelled_so_that_the_runtime_keeps_runs_of_spaces():
    proto = sentence_pieces(**AS_GEMMA)
    spec = json.loads(of(keras_hub.tokenizers.GemmaTokenizer(proto)).files["tokenizer.json"])
    indent = {"id": spec["model"]["vocab"]["▁▁"], "content": "▁▁", "special": False}
    spec["added_tokens"].append(spec["added_tokens"][0] | indent)
    spec["pre_tokenizer"] |= {"pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    files = {"config.json": {"eos_token_id": 2}, "tokenizer.json": spec}
    made = tokenizer_of_preset(write("hf", files))
    assert_right_in_both(made, sentencepiece.SentencePieceProcessor(model_proto=proto).encode)


def test_a_hugging_face_folder_with_only_a_sentencepiece_model():
    proto = sentence_pieces(**AS_LLAMA)
    files = {"config.json": {"model_type": "mistral", "eos_token_id": 5}, "tokenizer.model": proto}
    made = tokenizer_of_preset(write("hf", files))
    assert (made.start_token, made.end_tokens) == (1, (5, 2))
    assert_right_in_both(made, sentencepiece.SentencePieceProcessor(model_proto=proto).encode)


@pytest.mark.parametrize(
    ("kind", "settings", "turn"),
    [("Gemma3", {"has_vision_tokens": False}, "<end_of_turn>"), ("Phi3", {}, "<|end|>")],
)
def test_generation_stops_at_the_end_of_a_turn_as_in_keras_hub(kind, settings, turn):
    family = AS_GEMMA if kind == "Gemma3" else AS_LLAMA
    proto = sentence_pieces(**family | {"user_defined_symbols": ["<|endoftext|>", turn]})
    tokenizer = getattr(keras_hub.tokenizers, f"{kind}Tokenizer")(proto, **settings)
    assert of(tokenizer).end_tokens == (tokenizer.end_token_id, tokenizer.token_to_id(turn))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["preset", "original", "merges"])
def test_files_as_windows_saves_them_give_the_same(kind, encoding):
    original = trained(GPT2, "<|endoftext|>")
    folder = write("hf", {"config.json": {"model_type": "gpt2"}, "chat_template.jinja": b"one\ntwo"})
    if kind == "preset":
        tokenizer = in_keras_hub(keras_hub.tokenizers.GPT2Tokenizer, original)
        folder = save_preset(models.GPT2CausalLMPreprocessor(tokenizer))
    elif kind == "original":
        original.save("hf/tokenizer.json")
    else:
        original.model.save("hf")
    clean = tokenizer_of_preset(folder)
    for file in folder.rglob("*.*"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert tokenizer_of_preset(folder) == clean
    (folder / "tokenizer_config.json").write_text('{"eos_token": "é"}', "cp1252")
    with pytest.raises(ModelError, match=r"tokenizer_config\.json .* no text in UTF-8"):
        tokenizer_of_preset(folder)


def as_llama_2():
    """Return a tokenizer of the library that is spelled as the tokenizer.json of Llama 2."""
    made = of(keras_hub.tokenizers.LlamaTokenizer(sentence_pieces(**AS_LLAMA)))
    spec = json.loads(made.files["tokenizer.json"]) | {"pre_tokenizer": None}
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def kept(original, **settings):
    files = {"config.json": {"eos_token_id": 2}, "tokenizer.json": original.to_str().encode()}
    return tokenizer_of_preset(write("hf", files | {"tokenizer_config.json": settings}))


def test_an_original_that_was_saved_for_training_does_not_end_a_prompt():
    original = as_llama_2()
    original.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    made = kept(original, add_eos_token=True)
    assert_right_in_both(made, lambda text: original.encode(text).ids[1:-1])
    assert made.start_token == 1 and "no end token after a prompt" in made.notes[0]


def test_of_several_chat_templates_the_default_is_kept():
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "hello"}]
    made = kept(as_llama_2(), chat_template=templates)
    assert (made.difference, made.files["chat_template.jinja"]) == (None, b"hello")
    assert "only the one called" in made.notes[0]


# Its next token is the number of tokens that the mask lets through.
COUNTER = """
<ir_version: 8, opset_import: ["" : 18]>
counter (int64[B, S] input_ids, int64[B, T] attention_mask, float[B, 1, P, 2] "past_key_values.0.key",
    float[B, 1, P, 2] "past_key_values.0.value")
    => (float[B, S, 8] logits, float[B, 1, T, 2] "present.0.key", float[B, 1, T, 2] "present.0.value")
    <int64[1] one = {1}, int64[2] odd = {1, 3}, int64 eight = {8}, float[2] bits = {0, 1}> {
    count = ReduceSum(attention_mask, one)
    shape = Shape(input_ids)
    counts = Expand(count, shape)
    logits = OneHot(counts, eight, bits)
    ids = Cast<to = 1>(input_ids)
    column = Unsqueeze(ids, odd)
    new = Mul(column, bits)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", new)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", new)
}"""


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        (None, [0, 1, 2, 3, 4, 5, 6]),
        (Tokenizer({}, 0, (0, 5, 99)), [0, 1, 2, 3, 4]),  # as in GPT-2, the start token is an end token too
    ],
    ids=["no_end_token", "stopping"],
)
def test_generation_sees_the_whole_prompt_and_stops_at_an_end_token(tokenizer, expected):
    description = DecoderDescription(1, 1, 1, 2, 2, 8, 8, False, False, "Counter")
    model = {"model.onnx": onnx.parser.parse_model(COUNTER).SerializeToString()}
    model = genai.Model(str(write("folder", model | config_files(description, tokenizer))))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(min_length=4)
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array([0, 1], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    assert list(generator.get_sequence(0)) == expected
