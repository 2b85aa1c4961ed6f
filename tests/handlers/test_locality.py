"""A handler maps values to values: it looks at no other node, and names no runtime."""

import re
from pathlib import Path

import pytest

from flow2onnx import handlers

FORBIDDEN = {
    "another node": r"\.made_by\b|\.consumers\b|(?<!ref)\.node\b|\bancestors\b",
    "a runtime": r"(?i)onnxruntime(?!.extensions)|openvino|opencv|tensorrt|\btract\b",
}


@pytest.mark.parametrize("what", FORBIDDEN)
def test_no_handler_mentions(what):
    root = Path(handlers.__file__).parent
    texts = {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")}
    assert len(texts) > 50
    assert [name for name, text in texts.items() if re.search(FORBIDDEN[what], text)] == []
