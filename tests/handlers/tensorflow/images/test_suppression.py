import numpy as np
import tensorflow as tf

from oracle import Fixed, Row, noise, table

raw = tf.raw_ops


def boxes(*shape):
    """They overlap a good deal, and some reach outside the unit square."""
    random = np.random.default_rng(shape)
    centres, halves = random.uniform(0.25, 0.75, (*shape, 2)), random.uniform(0.15, 0.35, (*shape, 2))
    return np.concatenate([centres - halves, centres + halves], -1).astype(np.float32)


BOXES, SCORES = boxes(14), noise(14)
# Flipped, without area, twice the same, and an overlap of exactly a half.
ODD = np.array(
    [[2, 2, 0, 0], [0, 0, 2, 2], [1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 1, 2], [5, 5, 6, 6], [6, 5, 5, 6]],
    np.float32,
)
MORE = [
    [boxes(0), noise(0)],
    [boxes(30), abs(noise(30))],
    [ODD, np.ones(7, np.float32)],
    [BOXES, np.round(SCORES * 2) / 4],
    [BOXES[:4], [np.nan, -np.inf, np.inf, 0.25]],
]


def single(name, function, **options):
    return Row(name, function, BOXES, SCORES, more=MORE, **options)


def soft(b, s, sigma, iou=0.5, least=0.25, pad=False):
    return raw.NonMaxSuppressionV5(
        boxes=b,
        scores=s,
        max_output_size=8,
        iou_threshold=iou,
        score_threshold=least,
        soft_nms_sigma=sigma,
        pad_to_max_output_size=pad,
    )


def combined(b, s):
    return [
        tf.image.combined_non_max_suppression(b, s, 3, 7, 0.4, 0.3),
        tf.image.combined_non_max_suppression(b, s, 2, 20, 0.5, pad_per_class=True, clip_boxes=False),
    ]


ROWS = [
    single("v1", lambda b, s: raw.NonMaxSuppression(boxes=b, scores=s, max_output_size=9, iou_threshold=0.3)),
    single(
        "v2", lambda b, s: raw.NonMaxSuppressionV2(boxes=b, scores=s, max_output_size=9, iou_threshold=0.5)
    ),
    single(
        "v3", lambda b, s: tf.image.non_max_suppression(b, s, 9), counts={"NonMaxSuppression": 1, "Loop": 0}
    ),
    single(
        "limits",
        lambda b, s: [
            tf.image.non_max_suppression(b, s, *limits) for limits in [(0, 0.5), (9, 0.0), (9, 1.0, 0.25)]
        ],
    ),
    single(
        "v4",
        lambda b, s: [
            raw.NonMaxSuppressionV4(
                boxes=b,
                scores=s,
                max_output_size=9,
                iou_threshold=0.4,
                score_threshold=0.25,
                pad_to_max_output_size=pad,
            )
            for pad in (False, True)
        ],
    ),
    Row("limits_at_run_time", tf.image.non_max_suppression, BOXES, SCORES, 5, 0.4, 0.0),
    single("hard_v5", lambda b, s: [soft(b, s, 0.0), soft(b, s, 0.0, pad=True)], counts={"Loop": 0}),
    single("soft", lambda b, s: [soft(b, s, 0.25), soft(b, s, 0.5, 0.3, pad=True)]),
    Row("soft_with_negative_scores", lambda b, s: soft(b, s, 0.25, least=-np.inf), BOXES, SCORES - 1),
    Row(
        "sigma_at_run_time",
        soft,
        BOXES,
        SCORES,
        0.3,
        more=[[BOXES, SCORES, 0.0], [ODD, np.ones(7, np.float32), 0.0]],
    ),
    Row(
        "given_overlaps",
        lambda o, s: tf.image.non_max_suppression_overlaps(o, s, 9, 0.5, -1.0),
        np.round(noise(14, 14) * 2) / 4,
        SCORES,
    ),
    Row(
        "combined",
        combined,
        boxes(2, 12, 1),
        abs(noise(2, 12, 3)),
        more=[[boxes(3, 2, 1), abs(noise(3, 2, 3))], [boxes(1, 5, 1), noise(1, 5, 2) - 1]],
    ),
    Row(
        "combined_shared_boxes",
        combined,
        Fixed(boxes(2, 12, 1), [None, None, 1, 4]),
        abs(noise(2, 12, 3)),
        more=[[boxes(1, 4, 1), noise(1, 4, 2) * 0]],
    ),
    Row("combined_boxes_per_class", combined, boxes(2, 9, 3), noise(2, 9, 3)),
    Row(
        "padded_in_python",
        lambda b, s: tf.image.non_max_suppression_padded(b, s, 5, 0.4, pad_to_max_output_size=True),
        Fixed(BOXES),
        Fixed(abs(SCORES)),
    ),
]
test_rows = table(ROWS)
