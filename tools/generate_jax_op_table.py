"""Write the table of ops in docs/jax.md from the registry of handlers."""

import re
from collections import defaultdict
from pathlib import Path

from flow2onnx.translate.registry import registered_ops

PAGE = Path(__file__).parent.parent / "docs/jax.md"
TABLE = re.compile(r"^\| Dialect \| Ops \|\n(\|.*\n)*", re.MULTILINE)
DIALECTS = {"stablehlo.": "StableHLO", "chlo.": "CHLO", "custom_call.": "Custom calls", "Xla": "TensorFlow"}


def converted_ops():
    return {
        op
        for op, overloads in registered_ops().items()
        if op.startswith(tuple(DIALECTS)) and op != "XlaCallModule"
        if any(handler.name.startswith("flow2onnx.handlers.") for handler in overloads.values())
    }


def page_with_table():
    rows = defaultdict(list)
    for op in sorted(converted_ops()):
        prefix = next(prefix for prefix in DIALECTS if op.startswith(prefix))
        rows[prefix].append(f"`{op if prefix == 'Xla' else op.removeprefix(prefix)}`")
    lines = [f"| {name} | {', '.join(rows[prefix])} |\n" for prefix, name in DIALECTS.items()]
    return TABLE.sub("| Dialect | Ops |\n|---|---|\n" + "".join(lines), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page_with_table(), encoding="utf-8")
