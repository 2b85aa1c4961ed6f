"""Substrings. Standard ONNX cannot make one, but it can test one with a regular expression."""

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.rewrite import NoMatch, Rules
from flow2onnx.translate.text.extension import STRING_OPSET, has_extension, regex_replace, require_extension
from flow2onnx.translate.text.private_ops import SUBSTRING

BYTE, CHARACTER = r"\C", "(?s:.)"
MOST_REPEATS = 1000  # in RE2

substring_tests = Rules()


@substring_tests.rule("Equal")
def substring_equals_constant(b: Builder, node: Node) -> Value | NoMatch | None:
    """Equal(Substring(x, start=-4, length=4), ".png")  ->  RegexFullMatch(x, "\\C*\\.png")"""
    if (found := tested_substring(node)) is None:
        return None
    if b.opset < STRING_OPSET:
        return NoMatch(f"RegexFullMatch needs opset {STRING_OPSET}")
    part, text = found
    start, length, unit = (part.attrs[name] for name in ("start", "length", "unit"))
    size = len(text.encode() if unit == BYTE else text)
    literal = "".join(rf"\x{{{ord(character):x}}}" for character in text)
    if start < 0:
        length = -start if length < 0 else min(length, -start)
        is_possible, pattern = size == length, rf"\C*{literal}{unit}{{{-start - length}}}"
    else:  # a substring that is shorter than asked for ends with the string
        rest = r"\C*" if size == length else ""
        is_possible, pattern = length < 0 or size <= length, f"{unit}{{{start}}}{literal}{rest}"
    matches = b.op("RegexFullMatch", part[0], pattern=pattern)
    return matches if is_possible else b.expand(False, b.shape(part[0]))


def tested_substring(equal: Node) -> tuple[Node, str] | None:
    """The Substring that this Equal compares with one constant of valid UTF-8, and that constant."""
    for value, other in (equal.operands, equal.operands[::-1]):
        if (part := value.made_by(SUBSTRING)) and other.is_const and other.known_shape == ():
            text = other.item()
            return None if any("\udc80" <= character <= "\udcff" for character in text) else (part, text)
    return None


def by_extension(b: Builder, node: Node) -> Value:
    if all(user.op == "Equal" and tested_substring(user) for user in node.output.consumers):
        if not has_extension(b):
            b.require(STRING_OPSET, "a test of a substring")
    require_extension(b, "can only compare a substring with a constant")
    start, length, unit = (node.attrs[name] for name in ("start", "length", "unit"))
    if start < 0:
        length = -start if length < 0 else min(length, -start)
        pattern = rf"^\C*({unit}{{{length}}}){unit}{{{-start - length}}}$"
    else:
        count = "*" if length < 0 else f"{{0,{length}}}"
        pattern = rf"^{unit}{{{start}}}({unit}{count})\C*"
    return regex_replace(b, node[0], pattern, r"\1", is_global=False)
