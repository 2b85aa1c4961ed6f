"""FarmHash's Fingerprint64, which TensorFlow keeps fixed, in standard ONNX ops.

It has one formula for each range of lengths. Each runs on its own strings, and only if there are any.
The one-letter names are those of FarmHash's definition, so that the two can be compared.
"""

from collections.abc import Callable
from functools import partial

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.translate.text.words import UINT64, Words, rotate_right, shift_mix, xor

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
MURMUR_FACTOR = 0xC6A4A7935BD1E995
_WORD = 2**64


def fingerprint(b: Builder, strings: Words, longest: int | None = None) -> Value:
    """`longest` is a bound on the lengths, which saves the formulas beyond it."""
    hashes = strings.filled(_K2)  # that of the empty string
    ranges = [sum(length >= least for least in _FORMULAS) for length in range(max(_FORMULAS) + 1)]
    kinds = b.gather(ranges, b.op("Min", strings.lengths, max(_FORMULAS)))
    for kind, (least, formula) in enumerate(_FORMULAS.items(), 1):
        if longest is None or least <= longest:
            chosen = b.squeeze(b.op("NonZero", b.op("Equal", kinds, kind)), [0])
            update = partial(_updated, b, hashes, strings, chosen, formula)
            (updated,) = b.cond(b.op("Size", chosen) > 0, update, partial(list, [hashes]))
            hashes = b.assume(updated, hashes.known_shape)
    return hashes


def fingerprint_cat(b: Builder, first: Value, second: Value) -> Value:
    """TensorFlow's FingerprintCat64, which makes one fingerprint of two."""
    mixed = xor(b, first, MURMUR_FACTOR, shift_mix(b, second * MURMUR_FACTOR) * MURMUR_FACTOR)
    return shift_mix(b, shift_mix(b, mixed * MURMUR_FACTOR) * MURMUR_FACTOR)


def _updated(
    b: Builder, hashes: Value, strings: Words, chosen: Value, formula: Callable[[Builder, Words], Value]
) -> list[Value]:
    starts, lengths = (b.op("GatherElements", x, chosen) for x in (strings.starts, strings.lengths))
    return [b.op("ScatterElements", hashes, chosen, formula(b, Words(b, strings.words, starts, lengths)))]


def _factor(b: Builder, s: Words) -> Value:
    return b.cast(s.lengths, UINT64) * 2 + _K2


def _mix(b: Builder, u: Value, v: Value, factor: Value) -> Value:
    return shift_mix(b, xor(b, v, shift_mix(b, xor(b, u, v) * factor)) * factor) * factor


def _up_to_3(b: Builder, s: Words) -> Value:
    first, middle, last = (b.op("BitwiseAnd", s.at(offset), 0xFF) for offset in (0, s.lengths / 2, -1))
    y, z = first + middle * 256, b.cast(s.lengths, UINT64) + last * 4
    return shift_mix(b, xor(b, y * _K2, z * _K0)) * _K2


def _up_to_7(b: Builder, s: Words) -> Value:
    first, last = (b.op("BitwiseAnd", s.at(offset), 0xFFFFFFFF) for offset in (0, -4))
    return _mix(b, b.cast(s.lengths, UINT64) + first * 8, last, _factor(b, s))


def _up_to_16(b: Builder, s: Words) -> Value:
    factor, first, last = _factor(b, s), s.at(0) + _K2, s.at(-8)
    u = rotate_right(b, last, 37) * factor + first
    return _mix(b, u, (rotate_right(b, first, 25) + last) * factor, factor)


def _of_four_words(b: Builder, p: Value, q: Value, r: Value, t: Value, extra: Value | int) -> list[Value]:
    return [rotate_right(b, p + q, 43) + rotate_right(b, r, 30) + t, p + rotate_right(b, q + extra, 18) + r]


def _up_to_32(b: Builder, s: Words) -> Value:
    factor = _factor(b, s)
    u, v = _of_four_words(b, s.at(0) * _K1, s.at(8), s.at(-8) * factor, s.at(-16) * _K2, _K2)
    return _mix(b, u, v, factor)


def _up_to_64(b: Builder, s: Words) -> Value:
    factor, first = _factor(b, s), s.at(0) * _K2
    y, v = _of_four_words(b, first, s.at(8), s.at(-8) * factor, s.at(-16) * _K2, _K2)
    g, h = (y + s.at(-32)) * factor, (_mix(b, y, v, factor) + s.at(-24)) * factor
    u, v = _of_four_words(b, s.at(16) * factor, s.at(24), g, h, first)
    return _mix(b, u, v, factor)


def _of_any_length(b: Builder, s: Words) -> Value:
    """Blocks of 64 bytes, and then the last 64 bytes, which may overlap the last block."""
    seed = 81
    y0 = (seed * _K1 + 113) % _WORD
    z0 = (y0 * _K2 + 113) % _WORD
    first = [s.at(0) + seed * _K2 % _WORD, s.filled(y0), s.filled((z0 ^ z0 >> 47) * _K2), *[s.filled(0)] * 4]
    x, y, z, v0, v1, w0, w1 = s.fold((s.lengths - 1) / 64, 64, partial(_block, b, s, _K1, 1), first)
    factor = b.op("BitwiseAnd", z, 0xFF) * 2 + _K1
    w0 += b.cast((s.lengths - 1) % 64, UINT64)
    v0 += w0
    x, y, z, v0, v1, w0, w1 = _block(b, s, factor, 9, s.lengths - 64, x, y, z, v0, v1, w0 + v0, w1)
    u = _mix(b, v0, w0, factor) + shift_mix(b, y) * _K0 + z
    return _mix(b, u, _mix(b, v1, w1, factor) + x, factor)


def _block(
    b: Builder, s: Words, factor: Value | int, weight: int, offset: Value, *state: Value
) -> list[Value]:
    x, y, z, v0, v1, w0, w1 = state
    words = [s._replace(starts=s.starts + offset).at(8 * n) for n in range(8)]
    x = xor(b, rotate_right(b, x + y + v0 + words[1], 37) * factor, w1 * weight)
    y = rotate_right(b, y + v1 + words[6], 42) * factor + v0 * weight + words[5]
    z = rotate_right(b, z + w0, 33) * factor
    v = _weak_hash(b, words[:4], v1 * factor, x + w0)
    return [z, y, x, *v, *_weak_hash(b, words[4:], z + w1, y + words[2])]


def _weak_hash(b: Builder, words: list[Value], first_seed: Value, second_seed: Value) -> list[Value]:
    start = first_seed + words[0]
    total = start + words[1] + words[2]
    mixed = rotate_right(b, second_seed + start + words[3], 21) + rotate_right(b, total, 44)
    return [total + words[3], mixed + start]


# By the least length that each is for.
_FORMULAS = {1: _up_to_3, 4: _up_to_7, 8: _up_to_16, 17: _up_to_32, 33: _up_to_64, 65: _of_any_length}
