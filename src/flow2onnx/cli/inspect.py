"""`flow2onnx inspect MODEL`: what a model holds, and all that keeps it from converting."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flow2onnx.cli import terminal
from flow2onnx.cli.command import Command
from flow2onnx.cli.convert import add_conversion_flags
from flow2onnx.cli.flags import Parser, source_of
from flow2onnx.cli.rows import labelled_rows, readable_size, shortened
from flow2onnx.cli.tensor_lists import ListedTensor, tensor_lines
from flow2onnx.cli.terminal import Line
from flow2onnx.options.building import build_options

if TYPE_CHECKING:
    from flow2onnx.options import Progress
    from flow2onnx.pipeline.inspection import Inspection
    from flow2onnx.readers.outline import TensorOutline

INSPECTION_VERSION = 1  # of the JSON, whose keys are only ever added
# How many are listed without --verbose.
_MOST_OPS = 12
_MOST_CHARACTERS = 160  # of an entry of metadata
_MOST_NODES = 3  # of those that share an obstacle
_EXAMPLES = {
    "flow2onnx inspect saved_model/": "show its signatures, inputs, outputs, ops and obstacles",
    "flow2onnx inspect model.onnx": "show an ONNX file, and how it was made",
    "flow2onnx inspect model.keras --target tract --json": "as data, with all that tract would refuse",
}


def _parser() -> Parser:
    parser = Parser(
        "flow2onnx inspect",
        "MODEL [--json] [options]",
        "Show what a model holds, and all that keeps a conversion with these flags from working.",
        _EXAMPLES,
    )
    parser.add_argument("--json", action="store_true", help="print the same as data")
    add_conversion_flags(parser)
    return parser


def _inspect(args: argparse.Namespace, progress: Progress) -> Inspection:
    """Inspect the model. Flags that name a file to write are taken, so that a conversion's can be pasted."""
    unwritten = [key for key in ("output", "output_frozen_graph", "plot", "report") if getattr(args, key)]
    args.report = None  # or a failure would be written there
    source, options = source_of(args), build_options(vars(args))
    from flow2onnx.pipeline.inspection import inspect_model

    found = inspect_model(source, options)
    found.notes += [
        f"--{key.replace('_', '-')} has no effect, as inspect writes no file" for key in unwritten
    ]
    return found


def _as_data(found: Inspection) -> dict[str, Any]:
    """Return what `--json` prints. The text is made from this too, so the two cannot disagree."""

    def tensors(side: Sequence[TensorOutline]) -> list[dict[str, Any]]:
        return [{"name": name, "dtype": _dtype_name(dtype), "shape": shape} for name, dtype, shape in side]

    is_unknown = not found.problems and not found.is_complete
    return {
        "flow2onnx_inspection": INSPECTION_VERSION,
        "format": found.format,
        "files": [str(file) for file in found.files],
        "size": sum(file.stat().st_size for file in found.files if file.is_file()),
        "weights": found.weights,
        "signatures": {
            name: {"inputs": tensors(inputs), "outputs": tensors(outputs)}
            for name, (inputs, outputs) in found.signatures.items()
        },
        "signature": found.signature,
        "inputs": tensors(found.interface.inputs),
        "outputs": tensors(found.interface.outputs),
        "ops": dict(Counter(found.ops).most_common()),
        "tensors": list(found.tensors),
        "opset": found.opset,
        "producer": found.producer,
        "metadata": dict(found.metadata),
        "convertible": None if is_unknown else not found.problems,
        "obstacles": [problem._asdict() for problem in dict.fromkeys(found.problems)],
        "notes": list(dict.fromkeys(found.notes)),
    }


def _dtype_name(dtype: object) -> str | None:
    """Return the name of a NumPy dtype, or "string" for the object arrays in which we hold strings."""
    if dtype is None:
        return None
    return "string" if str(dtype) == "object" else str(dtype)


def _lines(data: dict[str, Any], *, verbose: bool) -> Iterator[Line]:
    """Yield the text that is printed without `--json`."""
    weights = "" if data["weights"] is None else f", {data['weights']:,} weights"
    yield Line(data["format"], f" ({readable_size(data['size'])}{weights})", "bold")
    if signatures := _signatures(data, verbose):
        yield from labelled_rows("signatures", signatures)
    yield from labelled_rows("inputs", _tensors(data["inputs"], verbose))
    yield from labelled_rows("outputs", _tensors(data["outputs"], verbose))
    counts = [f"{count} {op}" for op, count in data["ops"].items()]
    listed = ", ".join(counts if verbose else shortened(counts, _MOST_OPS))
    yield from labelled_rows("ops", [f"{sum(data['ops'].values())} ({listed})"] if counts else [])
    if verbose and data["tensors"]:
        yield from labelled_rows("tensors", data["tensors"])
    if data["producer"]:
        yield from labelled_rows("made by", [data["producer"]])
    if data["metadata"]:
        entries = [_entry(key, text, verbose) for key, text in data["metadata"].items()]
        yield from labelled_rows("metadata", entries)
    for note in data["notes"]:
        yield Line("note: ", note, "cyan")
    yield from _obstacles(data, verbose)


def _entry(key: str, text: str, verbose: bool) -> str:
    """Return a row for one entry of an ONNX file's metadata.

    A long text, such as a list of labels, is cut.
    """
    is_cut = not verbose and len(text) > _MOST_CHARACTERS
    return f"{key}: {text[:_MOST_CHARACTERS]}..." if is_cut else f"{key}: {text}"


def _signatures(data: dict[str, Any], verbose: bool) -> list[str]:
    """Return a row for each signature.

    The inspected one comes first, and its tensors have rows of their own.
    """
    rows = [f"{data['signature']}, which is shown below"] if data["signature"] else []
    for name, sides in data["signatures"].items():
        if name != data["signature"]:
            inputs, outputs = (", ".join(_tensors(side, verbose)) for side in sides.values())
            rows.append(f"{name}: ({inputs}) -> ({outputs})")
    return rows


def _obstacles(data: dict[str, Any], verbose: bool) -> Iterator[Line]:
    """Yield a line for each kind of obstacle, with the nodes that have it."""
    if not data["obstacles"]:
        # `convertible` is None for a Keras model that was not built, of which only the config was checked.
        scope = f"at opset {data['opset']}" if data["convertible"] else "in its config"
        yield Line("no obstacles", f" {scope}", "bold green")
        return
    groups = defaultdict(list)
    for obstacle in data["obstacles"]:
        groups[obstacle["op"], obstacle["reason"]].append(obstacle["node"])
    yield Line("obstacles:", "", "bold red")
    for (op, reason), nodes in groups.items():
        listed = nodes if verbose else shortened(nodes, _MOST_NODES)
        where = f"{op} at {', '.join(listed)}: " if op else ""
        yield Line("", f"  {where}{reason}")
    if data["tensors"] and any(op for op, _ in groups):
        yield Line(
            "", "  To leave a node out, start behind it with --inputs NODE, or end before it with --outputs."
        )


def _tensors(tensors: Sequence[dict[str, Any]], verbose: bool) -> list[str]:
    return tensor_lines([ListedTensor(**tensor) for tensor in tensors], verbose=verbose)


def _show(found: Inspection, args: argparse.Namespace) -> None:
    data = _as_data(found)
    if args.json:
        terminal.show((Line("", text) for text in json.dumps(data, indent=2).splitlines()), sys.stdout)
    else:
        terminal.show(_lines(data, verbose=bool(args.verbose)), sys.stdout)


COMMAND = Command(_parser, _inspect, _show)
