"""The post-processing of SSD detectors: decode boxes against their anchors, and suppress overlaps."""

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.builder.builder import END
from flow2onnx.errors import ModelError
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.translate.registry import tf_op


@tf_op("TfliteDetectionPostProcess")
def detection_post_process(
    b: Builder,
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    max_detections: int = 0,
    max_classes_per_detection: int = 0,
    num_classes: int = 0,
    nms_score_threshold: float = 0,
    nms_iou_threshold: float = 0,
    y_scale: float = 0,
    x_scale: float = 0,
    h_scale: float = 0,
    w_scale: float = 0,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Value]:
    """Boxes, classes, scores and their count, for a batch of one. The rows past the count are zeros."""
    if min(max_classes_per_detection, num_classes, y_scale, x_scale, h_scale, w_scale) <= 0:
        raise ModelError("it lacks a count or a scale among its options; export the model again")
    boxes = _decoded(b, encodings, anchors, [y_scale, x_scale], [h_scale, w_scale])
    scores = b.slice(scores, [-num_classes], [END], [2])  # without the background
    # TensorFlow Lite keeps a score that equals the threshold, and ONNX does not.
    limits = [nms_iou_threshold], [np.nextafter(np.float32(nms_score_threshold), np.float32(-np.inf))]
    if use_regular_nms:
        rivals, most = b.transpose(scores, [0, 2, 1]), min(detections_per_class, max_detections)
        rows = b.op("NonMaxSuppression", boxes, rivals, [most], *limits)
        kept = b.op("Min", b.dim(rows, 0), max_detections)
        found, order = b.ops("TopK", 2, b.op("GatherND", rivals, rows), b.vector([kept]))
        rows = b.gather(rows, order)
        classes, indices = b.gather(rows, 1, 1), b.gather(rows, 2, 1)
    else:
        rivals = b.unsqueeze(b.reduce("Max", scores, [2]), [1])
        indices = b.gather(b.op("NonMaxSuppression", boxes, rivals, [max_detections], *limits), 2, 1)
        kept = b.dim(indices, 0)
        found, classes, indices = _best_classes(b, scores, indices, num_classes, max_classes_per_detection)

    length = max_detections * max_classes_per_detection
    classes, found = (b.unsqueeze(b.cast(column, FLOAT32), [0]) for column in (classes, found))
    corners = b.gather(
        b.pad(boxes, [0, 0, 0], [0, 1, 0]) if num_classes < max_classes_per_detection else boxes, indices, 1
    )
    filled = [_filled(b, column, length) for column in (corners, classes, found)]
    return [*filled, b.cast(b.vector([kept]), FLOAT32)]


def _decoded(
    b: Builder, encodings: Value, anchors: Value, shifts: list[float], growths: list[float]
) -> Value:
    """Both have a centre and a size, y before x. Any further numbers are key points."""
    centre, size = (b.slice(anchors, [start], [start + 2], [1]) for start in (0, 2))
    shift, growth = (b.slice(encodings, [start], [start + 2], [2]) for start in (0, 2))
    centre = shift / shifts * size + centre
    half = b.op("Exp", growth / growths) * (size * 0.5)
    return b.concat([centre - half, centre + half], 2)


def _best_classes(b: Builder, scores: Value, indices: Value, classes: int, each: int) -> list[Value]:
    """Score, class and box of `each` rows per box. A row for which no class is left has the box -1."""
    count = min(classes, each)
    best = b.ops("TopK", 2, b.gather(b.squeeze(scores, [0]), indices), [count])
    columns = [*best, b.expand(b.unsqueeze(indices, [1]), [1, count])]
    padded = [b.pad(column, [0, 0], [0, each - count], fill) for column, fill in zip(columns, (0, 0, -1))]
    return [b.reshape(column, [-1]) for column in padded]


def _filled(b: Builder, x: Value, length: int) -> Value:
    padded = b.pad(x, [0] * x.rank, [0, length - b.dim(x, 1), *[0] * (x.rank - 2)])
    return b.assume(padded, [1, length, *x.shape[2:]])
