"""The parts of `tokenizer.json` and `tokenizer_config.json` that all kinds of tokenizer have.

We write both as plain JSON. transformers, transformers.js and onnxruntime-genai read them. The format has
several ways to say the same thing, and we choose those that onnxruntime-genai understands.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from flow2onnx.source.tokenizer import SETTINGS_FILE, SPEC_FILE

Spec: TypeAlias = dict[str, Any]  # the content of tokenizer.json, or one of its steps

# The class that takes tokenizer.json as it is, in transformers, transformers.js and onnxruntime-genai.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# onnxruntime-genai runs a unigram model only under a few class names. With this one it adds no end token.
_UNIGRAM_CLASS = "XLMRobertaTokenizer"
# The pattern for a tokenizer that does not split a text. Without a pattern, onnxruntime-genai would split by
# one of its own. But it runs out of stack on a match of many thousand characters. So this pattern does cut a
# text of over 1000 characters, at the end of a word or a line, where tokens hardly ever span the cut.
WHOLE_TEXT = r"[\s\S]{1,1000}(?:(?![\s\S])|[a-z](?= |▁)|[^\n](?=\n))|[\s\S]+"


def split_by(pattern: str) -> Spec:
    """Return the pre-tokenizer that makes a word of each match. No token spans two words."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def in_turn(*pre_tokenizers: Spec) -> Spec:
    return {"type": "Sequence", "pretokenizers": list(pre_tokenizers)}


def added_token(text: str, id: int, *, is_special: bool = True, is_normalized: bool = False) -> Spec:
    """Describe a token that is found in the text as a whole, after the normalizer if `is_normalized`.

    Decoding leaves out a special one.
    """
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": is_normalized}
    return {"id": id, "content": text, **matching, "special": is_special}


def whole_spec(steps: Spec, start: tuple[str, int] | None) -> Spec:
    """Complete a spec that has its steps. `start` is the token to put before each text, and its id."""
    added = sorted(steps["added_tokens"], key=lambda token: token["id"])
    unset = dict.fromkeys(("truncation", "padding", "added_tokens", "normalizer", "pre_tokenizer"))
    post_processor = starting_with(*start) if start else None
    return {"version": "1.0", **unset, "post_processor": post_processor, **steps, "added_tokens": added}


def starting_with(token: str, id: int) -> Spec:
    """Return the post-processor that puts this token before each text."""
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }


def files_of(spec: Spec, start: str | None, end: str | None, own: Mapping[str, Any]) -> dict[str, bytes]:
    """Return tokenizer.json and tokenizer_config.json, by their names.

    `start` is the token to put before each text, and `end` the one that ends a text. `own` is the source's
    tokenizer_config.json, if it has one. Its settings stay, except for the tokenizer's class and what is
    added to a text. onnxruntime-genai refuses many classes, and in transformers some ignore the spec's steps.
    """
    model = spec["model"]
    is_unigram = model.get("type") == "Unigram"
    has_unknown_id = is_unigram and model.get("unk_id") is not None
    unknown = model["vocab"][model["unk_id"]][0] if has_unknown_id else model.get("unk_token")
    # onnxruntime-genai reads the other tokens only if there is a `bos_token`, so `end` may stand in for it.
    tokens = {"bos_token": start or end, "eos_token": end, "pad_token": end, "unk_token": unknown}
    settings: Spec = {"clean_up_tokenization_spaces": False}
    settings |= {key: token for key, token in tokens.items() if token}
    settings |= {key: value for key, value in own.items() if value is not None and key != "auto_map"}
    settings |= {"add_bos_token": start is not None, "add_eos_token": False}
    settings |= {"bos_token": start} if start else {}
    settings["tokenizer_class"] = _UNIGRAM_CLASS if is_unigram else _PLAIN_CLASS
    return {SPEC_FILE: _as_json(spec), SETTINGS_FILE: _as_json(settings, indent=2)}


def _as_json(content: Spec, indent: int | None = None) -> bytes:
    return json.dumps(content, ensure_ascii=False, indent=indent).encode()
