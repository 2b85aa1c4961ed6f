"""Drawing the array of one input, in one of the styles that `styles.py` defines."""

import math
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from flow2onnx.runtimes import Array
from flow2onnx.verify.samples.spec import InputSpec, Role
from flow2onnx.verify.samples.styles import INTEGER_RANGES, Style

_NOISE_SCALES = {Style.NORMAL: 1, Style.LARGE: 8, Style.SMALL: 0.02}
_DATA_STYLES = {*_NOISE_SCALES, Style.UNIT, Style.TEXTURE, Style.PIXELS, Style.PHOTO}
_SIZE_SETTER_RANGES = {
    Style.SIDE_LENGTH: (16, 40),
    Style.RATIO: (0.5, 0.8),
    Style.FAST: (1.8, 2.6),
    Style.FASTEST: (8, 12),
}
_DEFAULT_INDEX_LIMIT = 6
_SHARE_OF_KNOWN_KEYS = 0.8  # The rest are not in the table, so that the default value is checked too.
_WORDS = ("the", "Quick", "brown", "fox", "naïve", "42")
# What tokenizers differ on: case, marks in either order, ligatures, other scripts, controls, and a long word.
_HARD_WORDS = (
    *("ÅNGSTRÖM's", "Straße", "e\u0302\u0323", "\ufb01n", "한국어", "中文。", "👍🏽", "\u0870\u0898"),
    *("a\u00adb\t\x7f", "", "unaffordable" * 9),
)


def draw_array(
    rng: Generator, spec: InputSpec, shape: tuple[int, ...], style: Style, reshaped_elements: int
) -> Array:
    """Draw an array of the input's element type.

    Strings, boolean tensors and quantized inputs have only one way to be drawn, and ignore `style`.
    `reshaped_elements` matters only to `Style.SHAPE`, whose values multiply to that number.
    """
    values = _draw_values(rng, spec, shape, style, reshaped_elements)
    array = np.asarray(values).astype(spec.dtype)
    if spec.has_role(Role.SORTED) and shape:
        return np.sort(array)
    return array


def _draw_values(
    rng: Generator, spec: InputSpec, shape: tuple[int, ...], style: Style, reshaped_elements: int
) -> Array:
    """Draw the values for `draw_array`, in whichever element type they come."""
    if spec.quantization:
        # Floats that the source's integers represent exactly give both sides the same input.
        scale, zero_point, dtype = spec.quantization
        steps = _integers(rng, replace(spec, dtype=dtype), shape, Style.FULL_RANGE) - zero_point
        return np.asarray(steps * scale)
    if spec.dtype.hasobject:
        return _strings(rng, spec, shape)
    if spec.dtype.kind == "b":
        return _booleans(rng, spec, shape, style)
    if style in _SIZE_SETTER_RANGES:
        return np.asarray(rng.uniform(*_SIZE_SETTER_RANGES[style], shape))
    if style in _DATA_STYLES:
        return _floats(rng, spec, shape, style)
    if style is Style.SHAPE:
        return _factors(rng, reshaped_elements, math.prod(shape)).reshape(shape)
    return _integers(rng, spec, shape, style)


def _booleans(rng: Generator, spec: InputSpec, shape: tuple[int, ...], style: Style) -> Array:
    """Draw a switch, a vector of flags, or for a higher rank a padding mask."""
    if not shape:
        return np.asarray(style is Style.TRUE)
    if len(shape) == 1:
        return rng.random(shape) < 0.6
    return _keep_mask(rng, shape) ^ spec.has_role(Role.DROP_MASK)


def _floats(rng: Generator, spec: InputSpec, shape: tuple[int, ...], style: Style) -> Array:
    """Draw floats that are data. Boxes and fractions keep their form in every style."""
    if spec.has_role(Role.BOXES) and shape[-1:] == (4,):
        return _boxes(rng, shape)
    if style is Style.UNIT or spec.has_role(Role.FRACTIONS):
        return np.asarray(rng.uniform(0.02, 1, shape))
    if style is Style.PHOTO:
        # A photo that is summed is overexposed, since equal terms make a sum's rounding errors add up.
        brightness = 330 if spec.has_role(Role.SUMMED) else 128
        pixels = np.clip(brightness + 60 * _texture(rng, shape), 0, 254.7)
        return np.asarray(pixels if spec.has_role(Role.PIXELS) else pixels / 255)
    if style is Style.PIXELS:
        return np.asarray(np.clip(128 + 60 * _texture(rng, shape), 0, 255))
    if style is Style.TEXTURE:
        return _texture(rng, shape)
    return rng.standard_normal(shape) * _NOISE_SCALES[style]


def _texture(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Draw values of about unit variance that have structure at several scales, as an image has.

    A network that averages over space gives nearly the same output for any white noise, which would show
    nothing. So weak noise is overlaid with a tint, with 3 by 3 patches, and with 9 by 9 patches. Each item
    of the batch and each of up to four channels gets patches of its own. Below rank 3, this is plain noise.
    """
    values = np.asarray(rng.standard_normal(shape))
    if len(shape) < 3:
        return values
    values *= rng.uniform(0.1, 0.6)
    for patches in (1, 3, 9):
        counts = [size if axis == 0 or size <= 4 else min(patches, size) for axis, size in enumerate(shape)]
        patch_of_index = [np.arange(size) * count // max(size, 1) for size, count in zip(shape, counts)]
        values += 0.5 * rng.standard_normal(counts)[np.ix_(*patch_of_index)]
    return values


def _boxes(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Draw the corners of boxes that crowd around three objects, so that they overlap to every degree."""
    count = math.prod(shape[:-1])
    centres = rng.uniform(0.25, 0.75, (3, 2))
    half_sizes = rng.uniform(0.1, 0.2, (3, 2))
    objects = np.hstack([centres - half_sizes, centres + half_sizes])
    boxes = objects[rng.integers(3, size=count)]
    jitter = rng.uniform(-0.09, 0.09, (count, 4)) * rng.random((count, 1))
    return np.asarray(boxes + jitter).reshape(shape)


def _keep_mask(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Draw the mask of rows that are padded at the end, and are more than half full.

    If there are several rows, the first has no padding, as the longest row of a real batch has none.
    """
    width = shape[-1]
    lengths = rng.integers(width // 2, max(width, 1), (*shape[:-1], 1)) + 1
    if lengths.size > 1:
        lengths.flat[0] = width
    return np.arange(width) < lengths


def _integers(rng: Generator, spec: InputSpec, shape: tuple[int, ...], style: Style) -> Array:
    """Draw whole numbers, in any style of integers but `Style.SHAPE`."""
    limit = spec.hint.index_limit or _DEFAULT_INDEX_LIMIT
    match style:
        case Style.INDICES:
            # Zero often stands for padding, so it comes up often. The last row shows an off-by-one error.
            ids = np.asarray(rng.integers(0, limit, shape) * (rng.random(shape) > 0.15))
            ids.flat[1:2] = limit - 1
            return ids
        case Style.NONZERO_INDICES:
            return rng.integers(min(1, limit - 1), limit, shape)
        case Style.KEYS:
            known = rng.choice(np.array(spec.hint.keys, np.int64), shape)
            return np.where(rng.random(shape) < _SHARE_OF_KNOWN_KEYS, known, rng.integers(0, 1000, shape))
        case Style.KEEP_MASK:
            return _keep_mask(rng, shape)
        case Style.DROP_MASK:
            return ~_keep_mask(rng, shape)
        case Style.ROW_SPLITS:
            # All inputs get one batch size, so there are as many values to divide as there are splits.
            splits = np.sort(rng.integers(0, shape[0] + 1, shape))
            splits[:1] = 0
            splits[-1:] = shape[0]
            return splits
        case Style.FULL_RANGE:
            info = np.iinfo(spec.dtype)
            share = np.clip(0.5 + _texture(rng, shape) * rng.uniform(0.1, 0.35), 0, 1)
            return np.asarray(np.rint(info.min + share * (info.max - info.min)))
    lowest, highest = INTEGER_RANGES[style]
    if spec.dtype.kind == "u":
        lowest = max(lowest, 0)
    values = rng.integers(lowest, highest + 1, shape)
    if style is Style.SIGNED:
        return np.where(values == 0, 7, values)  # The input may be a divisor.
    return values


def _factors(rng: Generator, total: int, count: int) -> Array:
    """Draw `count` dims that a tensor of `total` elements can be reshaped to, such as [4, 3, 2] for 24.

    Each prime factor of `total` goes to a random dim. Sometimes one dim is then replaced by -1.
    """
    factors = np.ones(count, np.int64)
    if not count:
        return factors
    divisor = 2
    while total > 1:
        if total % divisor == 0:
            factors[rng.integers(count)] *= divisor
            total //= divisor
        elif divisor * divisor < total:
            divisor += 1
        else:
            divisor = total  # What is left is a prime.
    if rng.random() < 0.4:
        factors[rng.integers(count)] = -1
    return factors


def _strings(rng: Generator, spec: InputSpec, shape: tuple[int, ...]) -> Array:
    """Draw sentences, numerals or single words.

    Most words come from the model's vocabulary, if it has one.
    """
    vocabulary = [key for key in spec.hint.keys if _is_valid_text(key)] or _WORDS
    other_words = _WORDS + _HARD_WORDS if spec.has_role(Role.TOKENIZED) else _WORDS

    def word() -> str:
        words = vocabulary if rng.random() < _SHARE_OF_KNOWN_KEYS else other_words
        return str(words[rng.integers(len(words))])

    def text() -> str:
        if spec.has_role(Role.SENTENCES):
            return " ".join(word() for _ in range(rng.integers(2, 9))).capitalize() + "."
        if spec.has_role(Role.NUMERALS):
            return str(rng.integers(-99, 1000))
        return word()

    return np.array([text() for _ in range(math.prod(shape))], object).reshape(shape)


def _is_valid_text(key: str) -> bool:
    """Tell whether a key is UTF-8, as ONNX's strings must be. Other bytes were read as lone surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in key)
