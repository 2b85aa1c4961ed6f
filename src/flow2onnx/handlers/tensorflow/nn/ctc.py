"""Decoding connectionist temporal classification (CTC)."""

from flow2onnx.builder import Builder
from flow2onnx.errors import ModelError
from flow2onnx.handlers.tensorflow.nn.beam_search import beam_search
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
    steps, _, class_count = b.dims(logits)
    best = b.transpose(b.op("ArgMax", logits, axis=2, keepdims=0), [1, 0])
    is_step = b.range(steps) < b.unsqueeze(b.cast(with_rank(b, lengths, 1), INT64), [1])
    blank = class_count + blank_index if blank_index < 0 else blank_index
    is_label = is_step & ~b.op("Equal", best, blank)
    scores = b.where(is_step, b.transpose(b.reduce("Max", logits, [2]), [1, 0]), 0)
    return [*_sparse(b, best, is_label, merge_repeated), -b.reduce("Sum", scores, [1], keepdims=True)]


@tf_op("CTCBeamSearchDecoder")
def decode_by_beams(
    b: Builder, logits: Value, lengths: Value, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> list[Value]:
    """The indices of each path's sparse labels, then all their values, their shapes, and the scores."""
    if not 1 <= top_paths <= beam_width:
        raise ModelError(f"it asks for {top_paths} paths from a beam of width {beam_width}")
    logs = b.op("LogSoftmax", with_rank(b, logits, 3), axis=2)
    steps, batch, _ = b.dims(logs)

    def search(row: Value) -> list[Value | None]:
        beams = beam_search(b, b.gather(logs, row, 1), b.gather(with_rank(b, lengths, 1), row), beam_width)
        return [None, *(b.slice(part, [0], [top_paths], [0]) for part in (beams.labels, beams.total))]

    labels, scores = b.loop(search, [], count=batch)
    labels = b.reshape(labels, [batch, top_paths, steps + 1])
    paths = (b.gather(labels, i, 1) for i in range(top_paths))
    parts = zip(*(_sparse(b, path, path >= 0, merge_repeated) for path in paths))
    return [*(value for part in parts for value in part), b.reshape(scores, [batch, top_paths])]


def _sparse(b: Builder, labels: Value, is_label: Value, merge_repeated: bool) -> list[Value]:
    """The indices, values and shape of the labels that count, moved to the front of their rows."""
    batch, steps = b.dims(labels)
    if merge_repeated:
        previous = b.slice(b.pad(labels, [0, 1], [0, 0], -1), [0], [-1], [1])
        is_label &= ~b.op("Equal", labels, previous)
    counts = b.op("CumSum", b.cast(is_label, INT64), 1)
    places = b.transpose(b.op("NonZero", is_label), [1, 0])
    at = places @ b.vector([steps, 1])
    columns, values = (b.gather(b.reshape(x, [-1]), at) for x in (counts - 1, labels))
    indices = b.concat([b.gather(places, [0], 1), b.unsqueeze(columns, [1])], 1)
    longest = b.reduce("Max", b.pad(counts, [0, 0], [1, 1]))  # there may be no steps
    return [indices, values, b.vector([batch, longest])]
