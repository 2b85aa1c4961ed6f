"""SipHash, which a hash with a salt uses, and the MurmurHash of TensorFlow's oldest hash op."""

from collections.abc import Sequence

from flow2onnx.builder import Builder
from flow2onnx.ir import Value
from flow2onnx.translate.text.farmhash import MURMUR_FACTOR
from flow2onnx.translate.text.words import UINT64, Words, rotate_right, shift_mix, xor

_SIP_CONSTANTS = (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)
_MURMUR_SEED = 0xDECAFCAFFE


def siphash(b: Builder, s: Words, key: Sequence[int]) -> Value:
    """SipHash-2-4."""

    def absorb(word: Value, *state: Value) -> list[Value]:
        v0, *rest = _sip_rounds(b, 2, *state[:3], xor(b, state[3], word))
        return [xor(b, v0, word), *rest]

    state = [s.filled(constant ^ key[n % 2]) for n, constant in enumerate(_SIP_CONSTANTS)]
    state = s.fold(s.lengths / 8, 8, lambda offset, *state: absorb(s.at(offset), *state), state)
    v0, v1, v2, v3 = absorb(s.tail() + b.cast(s.lengths, UINT64) * 2**56, *state)
    return xor(b, *_sip_rounds(b, 4, v0, v1, xor(b, v2, 0xFF), v3))


def _sip_rounds(b: Builder, count: int, *state: Value) -> list[Value]:
    v0, v1, v2, v3 = state
    for first, second in [(13, 16), (17, 21)] * count:  # the two halves of a round differ only in these
        v0, v2 = v0 + v1, v2 + v3
        v1, v3 = xor(b, rotate_right(b, v1, 64 - first), v0), xor(b, rotate_right(b, v3, 64 - second), v2)
        v0, v2 = v2, rotate_right(b, v0, 32)
    return [v0, v1, v2, v3]


def murmur(b: Builder, s: Words) -> Value:
    """MurmurHash64A."""

    def absorb(offset: Value, state: Value) -> list[Value]:
        return [xor(b, state, shift_mix(b, s.at(offset) * MURMUR_FACTOR) * MURMUR_FACTOR) * MURMUR_FACTOR]

    first = xor(b, b.cast(s.lengths, UINT64) * MURMUR_FACTOR, _MURMUR_SEED)
    (state,) = s.fold(s.lengths / 8, 8, absorb, [first])
    factor = b.cast(s.lengths % 8 > 0, UINT64) * (MURMUR_FACTOR - 1) + 1  # 1 where there is no tail
    return shift_mix(b, shift_mix(b, xor(b, state, s.tail()) * factor) * MURMUR_FACTOR)
