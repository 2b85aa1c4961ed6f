"""A vocabulary of byte pairs and its merges, as the steps of `tokenizer.json`.

Such a tokenizer splits a text into words by a regular expression, and merges the bytes within each word.
KerasHub does not keep that pattern. In `tf.data` it uses one like GPT-2's for every family, and elsewhere it
does not split at all. So we infer the pattern from the vocabulary. No token spans two words of the pattern
that it was learned with, so the right pattern cuts no token.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flow2onnx.readers.tokenizers.spec import WHOLE_TEXT, Spec, added_token, in_turn, split_by
from flow2onnx.source.tokenizer import tokenizers_library

_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s+(?!\S)|\s+"
GPT2_PATTERN = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
# The patterns of tiktoken's three generations, from which nearly all models take theirs. Llama 3 has the
# second. Qwen's differs from it only in that each digit is a word. That gives the same ids, since Qwen has
# no token of two digits.
_PATTERNS = (
    GPT2_PATTERN,
    rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
    rf"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTION})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTION})?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}",
)
# This finds a token with only a part of a character, or of a contraction, such as "'r". Even the right
# pattern may cut such a token when it stands alone, so it is not counted.
_PART = re.compile("\ufffd|'[lrv]?$", re.IGNORECASE)
# The right pattern may still cut this share of the tokens, since some vocabularies were edited by hand.
_SHARE_OF_EXCEPTIONS = 1e-3


def byte_level(*, adds_space: bool = False) -> Spec:
    """Return the step that writes each byte as a printable character, and splits nothing."""
    return {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": False, "use_regex": False}


def byte_pair_steps(
    vocabulary: Mapping[str, int],
    merges: Sequence[Sequence[str]],
    special_tokens: Collection[str],
    pattern: str,
    *,
    adds_space: bool,
) -> Spec:
    """Return the steps of a tokenizer that splits by `pattern`."""
    return {
        "added_tokens": [added_token(token, vocabulary[token]) for token in special_tokens],
        "pre_tokenizer": in_turn(split_by(pattern), byte_level(adds_space=adds_space)),
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": dict(vocabulary), "merges": merges},
    }


def learned_pattern(merges: Sequence[Sequence[str]]) -> str:
    """Return the known pattern that leaves most tokens whole, or `WHOLE_TEXT` if each cuts too many."""
    decoder = tokenizers_library().decoders.ByteLevel()
    tokens = [decoder.decode([token]) for token in {left + right for left, right in merges}]
    tokens = [token for token in tokens if not _PART.search(token)]
    best, most_cuts = WHOLE_TEXT, int(len(tokens) * _SHARE_OF_EXCEPTIONS)
    for pattern in _PATTERNS:
        splitter, cuts = _splitter(pattern), 0
        for token in tokens:
            cuts += len(splitter.pre_tokenize_str(token)) > 1
            if cuts > most_cuts:
                break
        if cuts <= most_cuts:
            best, most_cuts = pattern, cuts - 1  # A later pattern must cut fewer tokens to win.
    return best


def words_of(text: str, pattern: str) -> list[str]:
    return [word for word, _ in _splitter(pattern).pre_tokenize_str(text)]


def _splitter(pattern: str) -> Any:
    library = tokenizers_library()
    return library.pre_tokenizers.Split(library.Regex(pattern), "isolated")
