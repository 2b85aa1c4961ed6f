"""Colours, patches, morphology, and reading images at computed positions."""

import numpy as np
import pytest
import tensorflow as tf

from covering import covers
from graphs import checked_session
from oracle import Fixed, Row, convert, noise, table

raw = tf.raw_ops
IMAGE = noise(2, 6, 8, 3)
OTHER_SIZES = [[noise(1, 9, 7, 3)]]
COLOURS = np.random.default_rng(0).random((2, 4, 5, 3), np.float32)
COLOURS[0, 0] = [[0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0], [0, 1, 1], [1, 0, 1]]
OUT_OF_GAMUT = [[noise(1, 4, 5, 3) * 100]]
HEIGHTS = noise(3, 2, 3)
BOXES = [[0, 0, 1, 1], [0.83, 0.71, 0.12, 0.24], [-0.21, 0.33, 0.64, 1.27], [0.4, 0.4, 0.4, 0.9]]
TURN, TILT = [0.87, -0.5, 2.1, 0.5, 0.87, -1.3, 0, 0], [1.2, 0.1, -1.4, -0.2, 0.9, 0.6, 0.02, -0.03]
FAR, HORIZON = [3.3, 0, -19.1, 0, 4.7, -13.2, 0, 0], [1, 0, 0, 0, 1, 0, -0.5, 0]
HALF_PIXEL = [1, 0, -2.5, 0, 1, 1.5, 0, 0]
OFFSETS = [[0.1, -0.4], [0.9, 0.6]]


def patches(x, size, stride, rate, padding):
    return tf.image.extract_patches(x, [1, *size, 1], [1, *stride, 1], [1, *rate, 1], padding)


def morphology(x, heights):
    return [
        operation(x, heights, [1, *stride, 1], padding, "NHWC", [1, *rate, 1])
        for operation, stride, padding, rate in [
            (tf.nn.dilation2d, (1, 1), "SAME", (1, 1)),
            (tf.nn.dilation2d, (2, 3), "VALID", (2, 1)),
            (tf.nn.erosion2d, (2, 3), "SAME", (2, 3)),
        ]
    ]


def crops(x, boxes, owners):
    return [
        tf.image.crop_and_resize(x, boxes, owners, size, method, -2.0)
        for method in ("bilinear", "nearest")
        for size in [(4, 3), (1, 5)]
    ]


def warp(x, transforms, interpolation, mode, fill=0.0):
    return raw.ImageProjectiveTransformV3(
        images=x,
        transforms=transforms,
        output_shape=[5, 9],
        fill_value=fill,
        interpolation=interpolation,
        fill_mode=mode,
    )


def glimpses(op):
    return lambda x, offsets: [
        op(
            input=x,
            size=[3, 4],
            offsets=offsets * (1 if normalized else 5),
            centered=centered,
            normalized=normalized,
            uniform_noise=False,
            noise="zero",
        )
        for centered in (False, True)
        for normalized in (False, True)
    ]


ROWS = [
    Row("contrast", tf.image.adjust_contrast, COLOURS, 1.7),
    Row("contrast of a white photo", tf.image.adjust_contrast, np.full((480, 640, 3), 255, np.float32), 3.0),
    Row(
        "hue",
        lambda x: [tf.image.adjust_hue(x, delta) for delta in (0.0, 0.3, -0.8)],
        COLOURS,
        more=OUT_OF_GAMUT,
    ),
    Row(
        "saturation", tf.image.adjust_saturation, COLOURS, 0.4, more=[[COLOURS, 3.0], [*OUT_OF_GAMUT[0], 0.5]]
    ),
    Row("colours_of_bytes", lambda x: tf.image.adjust_saturation(x, 0.37), (COLOURS * 255).astype(np.uint8)),
    Row("to_hsv", tf.image.rgb_to_hsv, COLOURS, more=OUT_OF_GAMUT),
    Row("from_hsv", tf.image.hsv_to_rgb, COLOURS, more=[[noise(1, 4, 5, 3)]]),
    Row(
        "tiles",
        lambda x: patches(x, (2, 2), (2, 2), (1, 1), "VALID"),
        Fixed(IMAGE),
        counts={"SpaceToDepth": 1},
    ),
    Row(
        "patches",
        lambda x: [
            patches(x, *window, padding)
            for window in [((4, 4), (4, 4), (1, 1)), ((3, 2), (2, 1), (1, 2)), ((1, 2), (3, 4), (1, 1))]
            for padding in ("SAME", "VALID")
        ],
        IMAGE,
        more=OTHER_SIZES,
    ),
    Row(
        "patches_of_integers",
        lambda x: patches(x, (3, 2), (1, 2), (1, 1), "SAME"),
        (IMAGE * 1e17).astype(np.int64),
    ),
    Row(
        "volume_patches",
        lambda x: tf.extract_volume_patches(x, [1, 2, 3, 2, 1], [1, 1, 2, 2, 1], "SAME"),
        noise(1, 3, 4, 5, 2),
    ),
    Row("morphology", lambda x: morphology(x, HEIGHTS), IMAGE - 4, more=OTHER_SIZES),
    Row(
        "flat_dilation",
        lambda x: tf.nn.dilation2d(x, HEIGHTS * 0, [1, 2, 1, 1], "SAME", "NHWC", [1] * 4),
        IMAGE - 4,
        more=OTHER_SIZES,
        counts={"MaxPool": 1},
    ),
    Row("morphology_of_integers", morphology, (IMAGE * 99).astype(np.int32), (HEIGHTS * 9).astype(np.int32)),
    Row(
        "crops",
        crops,
        IMAGE,
        BOXES,
        [1, 0, 1, 1],
        more=[[noise(1, 1, 5, 2), BOXES, [0] * 4], [IMAGE, noise(0, 4), np.zeros(0, np.int32)]],
    ),
    Row("crops_of_bytes", crops, (COLOURS * 255).astype(np.uint8), BOXES, [1, 0, 1, 1]),
    *(
        Row(
            f"warp_{mode.lower()}",
            lambda x, t, mode=mode: [
                warp(x, t, "NEAREST", mode, 3.0),
                warp(x, t, "BILINEAR", mode, 3.0),
                warp(x, t, "BILINEAR", mode),
            ],
            IMAGE,
            [TURN, TILT],
            more=[[IMAGE, [FAR, HORIZON]], [IMAGE, [HALF_PIXEL]], [noise(1, 1, 2, 1), [FAR]]],
            tolerance=1e-4,
        )
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ),
    Row(
        "warp_of_bytes",
        lambda x: [
            raw.ImageProjectiveTransformV2(
                images=x, transforms=[HALF_PIXEL], output_shape=[3, 6], interpolation=kind
            )
            for kind in ("NEAREST", "BILINEAR")
        ],
        (COLOURS * 255).astype(np.uint8),
    ),
    Row("glimpse", glimpses(raw.ExtractGlimpse), IMAGE, OFFSETS),
    Row("glimpse_v2", glimpses(raw.ExtractGlimpseV2), IMAGE, OFFSETS),
    Row(
        "glimpse_with_noise_inside",
        lambda x, at: [
            tf.image.extract_glimpse(x, [2, 3], at, False, False, kind) for kind in ("uniform", "gaussian")
        ],
        IMAGE,
        [[1.0, 2.0], [3.0, 0.0]],
    ),
    Row(
        "drawn_boxes",
        lambda x, boxes, colours: [
            raw.DrawBoundingBoxes(images=x, boxes=boxes),
            tf.image.draw_bounding_boxes(x, boxes, colours),
        ],
        IMAGE,
        [BOXES, BOXES[::-1]],
        noise(3, 4),
        more=[
            [noise(1, 9, 9, 4), np.sort(noise(1, 12, 4)) * 0.4 + 0.5, noise(0, 4)],
            [noise(1, 3, 3, 1), noise(1, 0, 4), noise(1, 1)],
        ],
    ),
    Row("reading_files", tf.io.decode_png, "", refused="pass --decoded-inputs"),
    Row(
        "writing_files",
        tf.io.encode_png,
        np.zeros((2, 2, 3), np.uint8),
        refused="name the pixels in --outputs",
    ),
]
test_rows = table(ROWS)


def draws(function, feed, opset, count):
    """The stacked results of many runs: ours, then TensorFlow's."""
    tf.random.set_seed(0)
    traced, source = Row("random", function, feed).source(is_dynamic=True)
    session = checked_session(convert(source, opset))
    ours = [session.run(None, {source.inputs[0].name: feed}) for _ in range(count)]
    theirs = [traced(tf.constant(feed)) for _ in range(count)]
    return [[np.stack(output) for output in zip(*runs)] for runs in (ours, theirs)]


def assert_same_distribution(found, expected):
    """Means and spreads agree within six standard errors."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    slack = 6 * expected.std(0) * np.sqrt(2 / len(expected)) + 1e-5
    for statistic in (np.mean, np.std):
        assert (abs(statistic(found, 0) - statistic(expected, 0)) <= slack).all()


@pytest.mark.parametrize("boxes", [[[0.1, 0.5, 0.4, 0.9], [0.5, 0.5, 0.5, 0.5]], []], ids=["boxes", "none"])
@covers("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")
def test_random_crops(boxes, opset):
    def sample(boxes):
        shared = {"image_size": [30, 40, 3], "bounding_boxes": boxes, "use_image_if_no_bounding_boxes": True}
        return [
            raw.SampleDistortedBoundingBox(**shared, min_object_covered=0.4, seed=1),
            raw.SampleDistortedBoundingBoxV2(
                **shared, min_object_covered=0.9, area_range=[0.1, 0.5], max_attempts=9, seed=2
            ),
        ]

    for found, expected in zip(*draws(sample, np.float32(boxes).reshape(1, -1, 4), opset, 400)):
        assert_same_distribution(found, expected)


@pytest.mark.parametrize("kind", ["uniform", "gaussian"])
def test_noise_beyond_a_glimpse(kind, opset):
    glimpse = lambda x: tf.image.extract_glimpse(x, [2, 2], [[-1.0, -1.0]], False, False, kind)
    (found,), (expected,) = draws(glimpse, COLOURS[1:], opset, 400)
    assert_same_distribution(found, expected)
