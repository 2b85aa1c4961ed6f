"""A SentencePiece model as the steps of `tokenizer.json`.

SentencePiece normalizes a text, writes each space as "▁", and may put one more before the text: the *dummy
prefix*. It then cuts the text into pieces, by byte-pair merges or by a unigram model. A character that has no
piece becomes the unknown token, or with *byte fallback* a piece such as "<0xC3>" for each of its bytes.
"""

import base64
import math
from collections.abc import Collection
from typing import Any

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.frameworks import import_framework
from flow2onnx.readers.tokenizers.spec import WHOLE_TEXT, Spec, added_token, split_by

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # the types of a piece
_UNIGRAM, _BPE = 1, 2  # the types of a model
_AT_THE_START, _AT_THE_END = r"(?<![\s\S])", r"(?![\s\S])"  # JavaScript has no \A, and ^ may match each line


def sentence_piece_steps(serialized: bytes, special_tokens: Collection[str]) -> Spec:
    """Return the steps that do what this model does. `special_tokens` are those that KerasHub names."""
    proto = import_framework("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(serialized)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE):
        raise UnsupportedError("its SentencePiece model cuts by words or by characters")
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise UnsupportedError('its SentencePiece model does not start words with "▁"')
    added = []
    for id, piece in enumerate(proto.pieces):
        if piece.type in (_UNKNOWN, _CONTROL) or piece.piece in special_tokens:
            added.append(added_token(piece.piece, id))
        elif piece.type == _USER_DEFINED and not _is_indent(piece, proto):
            # `tokenizers` normalizes such a token itself, and with a dummy prefix would not find it.
            is_normalized = not normalizer.add_dummy_prefix
            added.append(added_token(piece.piece, id, is_special=False, is_normalized=is_normalized))
    model = _byte_pair_model(proto) if trainer.model_type == _BPE else _unigram_model(proto)
    return {
        "added_tokens": added,
        "normalizer": _normalizer(normalizer),
        "pre_tokenizer": split_by(WHOLE_TEXT),
        "decoder": _decoder(has_prefix=normalizer.add_dummy_prefix),
        "model": model | {"byte_fallback": trainer.byte_fallback},
    }


def is_run_of_spaces(piece: str) -> bool:
    return set(piece) == {_SPACE}


def _is_indent(piece: Any, proto: Any) -> bool:
    """Tell whether a piece is a user-defined run of spaces in a byte-pair model, as Gemma has them.

    We build such a piece by merges, whereas other user-defined pieces become added tokens. If it were an
    added token, onnxruntime-genai would not find it in a text, and would decode it as "▁▁".
    """
    is_byte_pair: bool = proto.trainer_spec.model_type == _BPE
    return is_byte_pair and piece.type == _USER_DEFINED and is_run_of_spaces(piece.piece)


def _normalizer(settings: Any) -> Spec:
    """Return the normalizer, which gives the text that the pieces are cut from."""
    steps: list[Spec] = []
    if settings.precompiled_charsmap:
        table = base64.b64encode(settings.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if settings.remove_extra_whitespaces:
        steps += [
            _replace("Regex", f"{_AT_THE_START} +| +{_AT_THE_END}", ""),
            _replace("Regex", " {2,}", " "),
        ]
    if settings.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": _SPACE})
    steps.append(_replace("String", " ", _SPACE))
    return {"type": "Sequence", "normalizers": steps}


def _decoder(*, has_prefix: bool) -> Spec:
    """Return the decoder. onnxruntime-genai also infers from these steps how it must encode."""
    steps = [_replace("String", _SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if has_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _replace(kind: str, pattern: str, content: str) -> Spec:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _byte_pair_model(proto: Any) -> Spec:
    """Return the model with its merges, which SentencePiece does not store.

    SentencePiece always joins the two neighbours that make the piece with the highest score. So each way to
    cut a piece into two others is a merge, in the order of the scores. User-defined runs of spaces are first.
    """
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _NORMAL}
    scores |= {piece.piece: math.inf for piece in proto.pieces if _is_indent(piece, proto)}
    merges = [
        (text[:cut], text[cut:])
        for text in scores
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    # Of two merges with the same score, SentencePiece takes the one further left in the text. We get that by
    # preferring the longer left part, since in a run of one character the leftmost piece grows first.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    return {
        "type": "BPE",
        "unk_token": proto.pieces[_unknown_id(proto)].piece,
        "fuse_unk": True,
        "vocab": {piece.piece: id for id, piece in enumerate(proto.pieces)},
        "merges": merges,
    }


def _unigram_model(proto: Any) -> Spec:
    vocabulary = [(piece.piece, piece.score) for piece in proto.pieces]
    return {"type": "Unigram", "unk_id": _unknown_id(proto), "vocab": vocabulary}


def _unknown_id(proto: Any) -> int:
    return next(id for id, piece in enumerate(proto.pieces) if piece.type == _UNKNOWN)
