"""The tokenizer's files in a model's folder, and the tokenizer that a Hugging Face folder has in them.

If such a folder has a tokenizer.json, that file is the source, and KerasHub's tokenizers are not used.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from flow2onnx.files import damaged, parse_json, path_inside, read_json
from flow2onnx.readers.sniffing import text_of
from flow2onnx.readers.tokenizers.byte_pairs import GPT2_PATTERN
from flow2onnx.readers.tokenizers.check import AWKWARD_TEXTS, PLAIN_TEXTS, checked
from flow2onnx.readers.tokenizers.sentence_pieces import is_run_of_spaces
from flow2onnx.readers.tokenizers.spec import WHOLE_TEXT, Spec, files_of, in_turn, split_by, starting_with
from flow2onnx.source.tokenizer import SETTINGS_FILE, SPEC_FILE, Tokenizer

_CHAT_TEMPLATE = "chat_template.jinja"
_TEXT_SUFFIXES = (".json", ".txt", ".jinja")


@dataclass(frozen=True)
class SourceFolder:
    """A model's folder, and the content of its tokenizer's files."""

    folder: Path
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, folder: Path, files: Mapping[str, bytes]) -> Self:
        """Take these files, with each text file in plain UTF-8 and with line feeds.

        An editor or Git on Windows may have saved them otherwise. The libraries refuse a byte order mark in
        most of these files, and would copy it from a chat template into every prompt.
        """
        plain = dict(files)
        for name in files:
            try:
                if name.endswith(_TEXT_SUFFIXES):
                    plain[name] = text_of(files[name]).encode()
            except UnicodeError as error:
                raise damaged(folder / name, "it is no text in UTF-8") from error
        return cls(folder, plain)

    @contextmanager
    def copied(self) -> Iterator[Path]:
        """Write the files into a temporary folder for KerasHub, and yield its path until the block ends."""
        with tempfile.TemporaryDirectory(prefix="flow2onnx-") as scratch:
            for name, content in self.files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(content)
            yield Path(scratch)

    def kept(self) -> Tokenizer:
        """Return the folder's own tokenizer, changed only where the runtimes need it, and check it."""
        spec = self.json(SPEC_FILE)
        source = Tokenizer(self.files)
        added_ids = source.encode("")  # This also refuses a file that is no tokenizer.
        texts_by_id = _texts_by_id(spec)
        ends = self.end_tokens(texts_by_id)
        # An empty text has only the ids that are added to every text. A letter shows on which side they go.
        of_letter = source.encode("a")
        start = of_letter[0] if added_ids and added_ids[:1] == of_letter[:1] else None
        adds_end = bool(added_ids) and added_ids[-1:] == of_letter[-1:]
        start_text = None if start is None else texts_by_id[start]
        respelled, notes = _respelled(spec), []
        if adds_end:  # It was saved for training, and would end each prompt before the model could go on.
            post_processor = None if start is None else starting_with(texts_by_id[start], start)
            respelled = respelled | {"post_processor": post_processor}
            notes.append("the tokenizer puts no end token after a prompt, although the source's does")
        if isinstance(self.json(SETTINGS_FILE).get("chat_template"), list):
            notes.append('of the named chat templates, the folder has only the one called "default"')
        files = files_of(respelled, start_text, texts_by_id.get(ends[0]) if ends else None, self.settings())
        if respelled == spec:
            files[SPEC_FILE] = self.files[SPEC_FILE]
        special = [token["content"] for token in spec.get("added_tokens") or () if token.get("special")]
        texts = [*PLAIN_TEXTS, *AWKWARD_TEXTS, *(f"one{token}two {token}" for token in special[:3])]
        made = Tokenizer(files | self.chat_template(), start, ends, tuple(notes))
        return checked(made, {text: source.encode(text)[: -1 if adds_end else None] for text in texts})

    def completing(self, made: Tokenizer) -> Tokenizer:
        """Add the folder's chat template and end tokens to a tokenizer that was made of its other files."""
        ends = dict.fromkeys([*self.end_tokens({}), *made.end_tokens])
        files = {**made.files, **self.chat_template()} if made.files else {}
        return replace(made, files=files, end_tokens=tuple(ends))

    def json(self, name: str) -> Spec:
        """Return the content of a JSON file, or an empty dict if the folder has no such file."""
        return parse_json(self.files[name], self.folder / name) if name in self.files else {}

    def settings(self) -> Spec:
        """Return tokenizer_config.json, with the special tokens that older folders list apart.

        Its list of added tokens repeats that of tokenizer.json, and is left out. Of a list of chat templates
        only the default stays, since onnxruntime-genai refuses a list.
        """
        settings = self.json("special_tokens_map.json") | self.json(SETTINGS_FILE)
        settings.pop("added_tokens_decoder", None)
        if isinstance(templates := settings.get("chat_template"), list):
            settings["chat_template"] = {each["name"]: each["template"] for each in templates}.get("default")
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
        """Return the ids at which transformers stops, and that of the tokenizer's own end token.

        The settings name that token by its text, so it is found only if `texts_by_id` has it.
        """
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
    """Return a spec that gives the same ids, but avoids the steps that onnxruntime-genai runs wrongly."""
    if spec["model"].get("type", "BPE") != "BPE":
        return spec
    pre_tokenizer = spec.get("pre_tokenizer")
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    kinds = {step["type"] for step in steps}
    if "Digits" in kinds:
        return spec | {"pre_tokenizer": in_turn(*(each for step in steps for each in _as_patterns(step)))}
    if not spec["model"].get("byte_fallback"):
        return spec
    # This model comes from SentencePiece, so we change it as `sentence_pieces.py` does. Runs of spaces are no
    # added tokens any more, and a model that does not split the text says so with `WHOLE_TEXT`.
    added = [token for token in spec.get("added_tokens") or () if not is_run_of_spaces(token["content"])]
    # Gemma 3 has a step that splits at spaces. It does nothing, since the normalizer has replaced them all.
    is_idle = lambda step: step.get("pattern") == {"String": " "} and bool(spec.get("normalizer"))
    whole = {"pre_tokenizer": split_by(WHOLE_TEXT)} if all(map(is_idle, steps)) else {}
    return spec | {"added_tokens": added} | whole


def _as_patterns(step: Spec) -> list[Spec]:
    """Rewrite a pre-tokenizer as steps with regular expressions. onnxruntime-genai splits by no others."""
    if step["type"] == "Digits":
        return [split_by(r"\p{N}" if step.get("individual_digits") else r"\p{N}+")]
    if step["type"] == "ByteLevel" and step.get("use_regex", True) and not step.get("add_prefix_space"):
        return [split_by(GPT2_PATTERN), step | {"use_regex": False}]
    return [step]
