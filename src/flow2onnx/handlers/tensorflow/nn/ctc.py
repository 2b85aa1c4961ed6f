"""Decoding connectionist temporal classification (CTC)."""

from typing import Any, NoReturn

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.handlers.tensorflow.nn.windows import with_rank
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import INT64
from flow2onnx.translate.registry import tf_op


@tf_op("CTCGreedyDecoder")
def decode_greedily(
    b: Builder, logits: Value, lengths: Value, *, merge_repeated: bool, blank_index: int
) -> list[Value]:
    """The labels as a sparse tensor's indices, values and shape, and each row's negated score."""
    logits = with_rank(b, logits, 3)
    steps, batch, class_count = b.dims(logits)
    best = b.transpose(b.op("ArgMax", logits, axis=2, keepdims=0), [1, 0])
    is_step = b.range(steps) < b.unsqueeze(b.cast(with_rank(b, lengths, 1), INT64), [1])
    blank = class_count + blank_index if blank_index < 0 else blank_index
    is_label = is_step & ~b.op("Equal", best, blank)
    if merge_repeated:
        previous = b.slice(b.pad(best, [0, 1], [0, 0], -1), [0], [-1], [1])
        is_label &= ~b.op("Equal", best, previous)

    counts = b.op("CumSum", b.cast(is_label, INT64), 1)
    places = b.transpose(b.op("NonZero", is_label), [1, 0])
    at = places @ b.vector([steps, 1])
    columns, labels = (b.gather(b.reshape(x, [-1]), at) for x in (counts - 1, best))
    indices = b.concat([b.gather(places, [0], 1), b.unsqueeze(columns, [1])], 1)
    longest = b.reduce("Max", b.pad(counts, [0, 0], [1, 1]))  # there may be no steps
    scores = b.where(is_step, b.transpose(b.reduce("Max", logits, [2]), [1, 0]), 0)
    return [indices, labels, b.vector([batch, longest]), -b.reduce("Sum", scores, [1], keepdims=True)]


@tf_op("CTCBeamSearchDecoder")
def search_beams(b: Builder, *inputs: Value, **_: Any) -> NoReturn:
    raise UnsupportedError(
        "ONNX has no beam search; decode greedily, or name the scores in --outputs and decode them afterwards"
    )
