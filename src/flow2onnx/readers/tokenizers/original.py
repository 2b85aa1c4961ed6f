"""The tokenizer of a Hugging Face folder. Its own tokenizer.json is the source, and KerasHub is not asked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from flow2onnx.files import damaged, parse_json, path_inside, read_json
from flow2onnx.readers.tokenizers.byte_pairs import GPT2_PATTERN
from flow2onnx.readers.tokenizers.check import AWKWARD_TEXTS, PLAIN_TEXTS, checked
from flow2onnx.readers.tokenizers.sentence_pieces import is_run_of_spaces
from flow2onnx.readers.tokenizers.spec import WHOLE_TEXT, Spec, files_of, in_turn, split_by
from flow2onnx.source.tokenizer import SETTINGS_FILE, SPEC_FILE, Tokenizer

_CHAT_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class SourceFolder:
    """A model's folder, and the content of its tokenizer's files."""

    folder: Path
    files: Mapping[str, bytes]

    def kept(self) -> Tokenizer:
        """Return the folder's tokenizer.json, with settings that are filled in."""
        spec = self.json(SPEC_FILE)
        source = Tokenizer(self.files)
        before_each_text = source.encode("")  # which also refuses a file that is no tokenizer
        texts_by_id = _texts_by_id(spec)
        ends = self.end_tokens(texts_by_id)
        start = next((id for id in before_each_text[:1] if [id] == source.encode("a")[:1]), None)
        start_text = None if start is None else texts_by_id[start]
        respelled = _respelled(spec)
        files = files_of(respelled, start_text, texts_by_id.get(ends[0]) if ends else None, self.settings())
        if respelled == spec:
            files[SPEC_FILE] = self.files[SPEC_FILE]
        special = [token["content"] for token in spec.get("added_tokens") or () if token.get("special")]
        texts = [*PLAIN_TEXTS, *AWKWARD_TEXTS, *(f"one{token}two {token}" for token in special[:3])]
        made = Tokenizer(files | self.chat_template(), start, ends)
        return checked(made, {text: source.encode(text) for text in texts})

    def completing(self, made: Tokenizer) -> Tokenizer:
        """Add the folder's chat template and end tokens to a tokenizer that was made of its other files."""
        ends = dict.fromkeys([*self.end_tokens({}), *made.end_tokens])
        files = {**made.files, **self.chat_template()} if made.files else {}
        return replace(made, files=files, end_tokens=tuple(ends))

    def json(self, name: str) -> Spec:
        return parse_json(self.files[name], self.folder / name) if name in self.files else {}

    def settings(self) -> Spec:
        """Return tokenizer_config.json, with the special tokens that older folders list apart.

        Its list of added tokens repeats that of tokenizer.json, and is left out.
        """
        settings = self.json("special_tokens_map.json") | self.json(SETTINGS_FILE)
        settings.pop("added_tokens_decoder", None)
        spelled_out = {
            key: each for key, each in settings.items() if isinstance(each, dict) and "content" in each
        }
        return settings | {key: token["content"] for key, token in spelled_out.items()}

    def chat_template(self) -> dict[str, bytes]:
        """Return the file of the chat template, if there is a template."""
        if _CHAT_TEMPLATE in self.files:
            return {_CHAT_TEMPLATE: self.files[_CHAT_TEMPLATE]}
        template = self.settings().get("chat_template")
        return {_CHAT_TEMPLATE: template.encode()} if isinstance(template, str) else {}

    def end_tokens(self, texts_by_id: Mapping[int, str]) -> tuple[int, ...]:
        """Return the ids at which transformers stops, and that of the tokenizer's own end token."""
        name = "generation_config.json"
        has_file = os.path.lexists(self.folder / name)
        config = read_json(path_inside(self.folder / "config.json", name)) if has_file else {}
        stated = config.get("eos_token_id", self.json("config.json").get("eos_token_id"))
        ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
        if not all(isinstance(id, int) for id in ids):
            raise damaged(self.folder, f"its eos_token_id {stated!r} is no id")
        own = self.settings().get("eos_token")
        return tuple(dict.fromkeys([*ids, *(id for id, text in texts_by_id.items() if text == own)]))


def _texts_by_id(spec: Spec) -> dict[int, str]:
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        texts = {id: text for text, id in vocabulary.items()}
    else:  # a unigram model lists each piece with its score
        texts = {id: text for id, (text, _) in enumerate(vocabulary)}
    return texts | {token["id"]: token["content"] for token in spec.get("added_tokens") or ()}


def _respelled(spec: Spec) -> Spec:
    """Return a spec that gives the same ids, without the spellings that onnxruntime-genai gets wrong."""
    if spec["model"].get("type", "BPE") != "BPE":
        return spec
    pre_tokenizer = spec.get("pre_tokenizer")
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    kinds = {step["type"] for step in steps}
    if "Digits" in kinds:
        return spec | {"pre_tokenizer": in_turn(*(each for step in steps for each in _as_patterns(step)))}
    if not spec["model"].get("byte_fallback"):
        return spec
    # It comes from SentencePiece, and gets two things that `sentence_pieces.py` gives such a model.
    added = [token for token in spec.get("added_tokens") or () if not is_run_of_spaces(token["content"])]
    # Gemma 3 splits at spaces, of which its normalizer has left none.
    is_idle = lambda step: step.get("pattern") == {"String": " "} and bool(spec.get("normalizer"))
    whole = {"pre_tokenizer": split_by(WHOLE_TEXT)} if all(map(is_idle, steps)) else {}
    return spec | {"added_tokens": added} | whole


def _as_patterns(step: Spec) -> list[Spec]:
    """Spell a pre-tokenizer with regular expressions, the only kind that onnxruntime-genai splits by."""
    if step["type"] == "Digits":
        return [split_by(r"\p{N}" if step.get("individual_digits") else r"\p{N}+")]
    if step["type"] == "ByteLevel" and step.get("use_regex", True) and not step.get("add_prefix_space"):
        return [split_by(GPT2_PATTERN), step | {"use_regex": False}]
    return [step]
