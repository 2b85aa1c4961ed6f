"""Deleting characters from strings, as TextVectorization does with its 32 punctuation marks.

ONNX has no op that replaces text, so each character takes a split and a join. To be fast, all strings get
one pass for the marks that are common in prose. Only those that still have a mark go on, into a loop.
"""

from collections.abc import Sequence
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.text.pieces import change_if_any, having_any
from flow2onnx.ir import Value

_COMMON = ".,'!?-"
_GROUP = 9  # characters that one test guards
_PIECES = 4  # so one pass deletes a character up to three times


def delete(b: Builder, strings: Value, characters: Sequence[str]) -> Value:
    """`strings` is a vector."""
    common = [character for character in characters if character in _COMMON]
    rare = [character for character in characters if character not in _COMMON]
    groups = [common, *(rare[start : start + _GROUP] for start in range(0, len(rare), _GROUP))]

    def one_round(_: Value, texts: Value, chosen: Value) -> list[Value | None]:
        part = b.gather(texts, chosen)
        for group in filter(None, groups):
            part = change_if_any(b, part, group, partial(_one_pass, b, characters=group))
        left = b.gather(chosen, having_any(b, part, characters))
        return [b.op("Size", left) > 0, b.op("ScatterElements", texts, chosen, part), left]

    texts = _one_pass(b, strings, common) if common else strings
    chosen = having_any(b, texts, characters)
    return b.assume(b.loop(one_round, [texts, chosen], condition=b.op("Size", chosen) > 0)[0], strings.shape)


def _one_pass(b: Builder, strings: Value, characters: Sequence[str]) -> Value:
    # One more string, which has enough of each character, gives every table the same number of columns.
    texts = b.concat([strings, b.const(["".join(characters) * (_PIECES - 1)])], 0)
    for character in characters:
        table = b.ops("StringSplit", 2, texts, delimiter=character, maxsplit=_PIECES - 1)[0]
        *columns, joined = b.ops("Split", _PIECES, table, axis=1, split=[1] * _PIECES)
        for column in reversed(columns):  # so the first, which has most of the text, is copied once
            joined = b.op("StringConcat", column, joined)
        texts = b.reshape(joined, [-1])
    return b.slice(texts, [0], [-1])
