"""Non-max suppression: ONNX's op where it is the same, and a Loop for the soft kind and given overlaps."""

from collections.abc import Callable

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.handlers.tensorflow.nn.windows import with_rank
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, INT64
from flow2onnx.translate.registry import tf_op


@tf_op("NonMaxSuppression")
def suppress_by_attribute(
    b: Builder, boxes: Value, scores: Value, most: Value, *, iou_threshold: float
) -> Value:
    return suppress(b, boxes, scores, most, b.const(iou_threshold, FLOAT32))


@tf_op("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(
    b: Builder, boxes: Value, scores: Value, most: Value, iou_limit: Value, score_limit: Value | None = None
) -> Value:
    boxes, scores = b.unsqueeze(with_rank(b, boxes, 2), [0]), b.unsqueeze(with_rank(b, scores, 1), [0, 1])
    score_limit = score_limit or b.const(np.finfo(FLOAT32).min)
    return b.gather(_selected(b, boxes, scores, most, iou_limit, score_limit), 2, 1)


@tf_op("NonMaxSuppressionV4")
def suppress_and_count(
    b: Builder, boxes: Value, scores: Value, most: Value, *limits: Value, pad_to_max_output_size: bool
) -> list[Value]:
    kept = suppress(b, boxes, scores, most, *limits)
    return [_padded(b, kept, most) if pad_to_max_output_size else kept, b.dim(kept, 0)]


@tf_op("NonMaxSuppressionV5")
def suppress_softly(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value,
    iou_limit: Value,
    score_limit: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: bool,
    keeps_iou_limit: bool = False,  # as TensorFlow Lite does when the suppression is soft
) -> list[Value]:
    if sigma.is_const and sigma.item() == 0:
        kept = suppress(b, boxes, scores, most, iou_limit, score_limit)
        final = b.gather(scores, kept)
    else:
        overlaps = _overlaps_with(b, b.cast(with_rank(b, boxes, 2), FLOAT32))
        is_soft = b.cast(sigma, FLOAT32) > 0
        decay = b.where(is_soft, -0.5 / b.cast(sigma, FLOAT32), 0)
        hard_limit = b.where(is_soft & (not keeps_iou_limit), np.inf, b.cast(iou_limit, FLOAT32))
        kept, final = _one_by_one(b, scores, most, score_limit, overlaps, hard_limit, decay)
    results = [_padded(b, y, most) if pad_to_max_output_size else y for y in (kept, final)]
    return [*results, b.dim(kept, 0)]


@tf_op("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(
    b: Builder, overlaps: Value, scores: Value, most: Value, overlap_limit: Value, score_limit: Value
) -> Value:
    column = lambda chosen: b.gather(with_rank(b, overlaps, 2), chosen, 1)
    return _one_by_one(b, scores, most, score_limit, column, overlap_limit)[0]


@tf_op("CombinedNonMaxSuppression")
def suppress_per_class(
    b: Builder,
    boxes: Value,
    scores: Value,
    most_per_class: Value,
    most: Value,
    iou_limit: Value,
    score_limit: Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Value]:
    boxes, scores = with_rank(b, boxes, 4), b.transpose(with_rank(b, scores, 3), [0, 2, 1])
    batch, class_count, box_count = b.dims(scores)
    most_per_class, most = b.cast(most_per_class, INT64), b.cast(most, INT64)
    most = b.op("Min", most, most_per_class * class_count) if pad_per_class else most
    owners, classes, corners, found = _detections(b, boxes, scores, most_per_class, iou_limit, score_limit)

    # One row per image: its detections, then `most` blanks. TensorFlow ranks the places that it left
    # unfilled with a score and class of -1, so these come before any lower score.
    is_own, places = b.op("Equal", b.unsqueeze(b.range(batch), [1]), owners), b.range(most)
    counts = b.reduce("Sum", b.pad(b.cast(is_own, INT64), [0, 0], [0, 1]), [1], keepdims=True)
    is_unfilled = places < b.op("Min", most_per_class, box_count) * class_count - counts
    blanks = b.where(is_unfilled, b.const(-1, FLOAT32), -np.inf)
    ranked, order = b.ops("TopK", 2, b.concat([b.where(is_own, found, -np.inf), blanks], 1), b.vector([most]))

    is_valid = places < counts
    corners = b.gather(b.pad(corners, [0, 0], [most, 0]), order)
    classes = b.gather(b.pad(b.cast(classes, FLOAT32), [0], [most], -1), order)
    return [
        b.where(b.unsqueeze(is_valid, [2]), b.op("Clip", corners, 0, 1) if clip_boxes else corners, 0),
        b.where(is_valid, ranked, 0),
        b.where(is_valid, classes, 0),
        b.op("Min", b.squeeze(counts, [1]), most),
    ]


def _selected(b: Builder, boxes: Value, scores: Value, most: Value, *limits: Value) -> Value:
    """Rows of image, class and box."""
    floats = [b.cast(boxes, FLOAT32), b.cast(scores, FLOAT32)]
    thresholds = [b.reshape(b.cast(limit, FLOAT32), [1]) for limit in limits]
    return b.op("NonMaxSuppression", *floats, b.reshape(b.cast(most, INT64), [1]), *thresholds)


def _detections(b: Builder, boxes: Value, scores: Value, most: Value, *limits: Value) -> list[Value]:
    """The image, class, corners and score of each box that survives in its class."""
    batch, class_count, box_count = b.dims(scores)
    are_shared = boxes.shape[2] == 1
    if are_shared:
        boxes = b.squeeze(boxes, [2])
    else:  # ONNX's classes share their boxes, so each class of each image becomes an image
        boxes = b.expand(b.transpose(boxes, [0, 2, 1, 3]), [1, class_count, 1, 1])
        boxes = b.reshape(boxes, [batch * class_count, box_count, 4])
        scores = b.reshape(scores, [batch * class_count, 1, box_count])
    rows = _selected(b, boxes, scores, most, *limits)
    groups, classes, indices = (b.gather(rows, i, 1) for i in range(3))

    def flat(x: Value, *rest: int) -> Value:
        return b.reshape(x, [b.reduce("Prod", b.vector(b.dims(x)[: x.rank - len(rest)])), *rest])

    corners = b.gather(flat(boxes, 4), groups * box_count + indices)
    found = b.gather(flat(scores), (groups * b.dim(scores, 1) + classes) * box_count + indices)
    return [
        *((groups, classes) if are_shared else (groups / class_count, groups % class_count)),
        corners,
        found,
    ]


def _padded(b: Builder, x: Value, length: Value) -> Value:
    return b.pad(x, [0], [b.cast(length, INT64) - b.dim(x, 0)])


def _overlaps_with(b: Builder, boxes: Value) -> Callable[[Value], Value]:
    """A function that gives the intersection over union of every box with one of them."""
    corners = b.gather(boxes, [0, 1], 1), b.gather(boxes, [2, 3], 1)
    low, high = b.op("Min", *corners), b.op("Max", *corners)

    def area(sides: Value) -> Value:
        return b.gather(sides, 0, 1) * b.gather(sides, 1, 1)

    areas = area(high - low)

    def overlaps(chosen: Value) -> Value:
        sides = b.op("Min", high, b.gather(high, chosen)) - b.op("Max", low, b.gather(low, chosen))
        shared = area(b.op("Relu", sides))
        return b.where(shared > 0, shared / (areas + b.gather(areas, chosen) - shared), 0)

    return overlaps


def _one_by_one(
    b: Builder,
    scores: Value,
    most: Value,
    score_limit: Value,
    overlaps: Callable[[Value], Value],
    overlap_limit: Value,
    decay: Value | None = None,
) -> tuple[Value, Value]:
    """The indices and final scores of the boxes that are chosen.

    Each one drops those that overlap it by more than the limit, and scales the scores of the rest by
    exp(decay * overlap²). A box's priority is its score, except that it never rises: TensorFlow
    decays a negative score only when that box's turn has come.
    """
    initial, score_limit = b.cast(with_rank(b, scores, 1), FLOAT32), b.cast(score_limit, FLOAT32)
    indices = b.range(b.dim(initial, 0))

    def best_of(priorities: Value) -> tuple[Value, Value]:
        padded = b.pad(priorities, [0], [1], -np.inf)  # there may be no boxes
        best = b.op("ArgMax", padded, keepdims=0)
        return best, b.gather(padded, best) > score_limit

    def choose(
        _: Value, best: Value, priorities: Value, current: Value, kept: Value, final: Value
    ) -> list[Value]:
        kept = b.concat([kept, b.unsqueeze(best, [0])], 0)
        final = b.concat([final, b.gather(current, b.unsqueeze(best, [0]))], 0)
        overlap = overlaps(best)
        if decay is not None:
            current = current * b.op("Exp", decay * overlap * overlap)
            priorities = b.where(current < priorities, current, priorities)
        priorities = b.where(b.op("Equal", indices, best) | (overlap > overlap_limit), -np.inf, priorities)
        best, goes_on = best_of(priorities)
        return [goes_on, best, priorities, current, kept, final]

    priorities = b.where(initial > score_limit, initial, -np.inf)
    best, has_any = best_of(priorities)
    state = [best, priorities, initial, b.const([], INT64), b.const([], FLOAT32)]
    *_, kept, final = b.loop(choose, state, count=most, condition=has_any)
    return kept, b.cast(final, scores.dtype)
