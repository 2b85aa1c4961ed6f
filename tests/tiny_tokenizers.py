"""Tiny SentencePiece models, trained on text that every Python has."""

import argparse
import inspect
import io

import sentencepiece

from flow2onnx.readers.tokenizers import check

LINES = [*inspect.getsource(argparse).splitlines(keepends=True), *check.AWKWARD_TEXTS[:2] * 40]
AS_LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
AS_LLAMA |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
AS_GEMMA = AS_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<x>", "\n", "▁▁", "▁▁▁", "▁▁▁▁"]}
AS_GEMMA |= {"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}


def sentence_pieces(**settings):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=proto, vocab_size=600, minloglevel=2, **settings
    )
    return proto.getvalue()
