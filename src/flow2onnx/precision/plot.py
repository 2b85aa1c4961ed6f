"""`--plot`: the error by layer of a lower precision or a mismatch, or what `--precision auto` has tried."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from flow2onnx.errors import printable
from flow2onnx.precision.evidence import Evidence, Layer, Survey
from flow2onnx.precision.search import decibels
from flow2onnx.verify import Verdict
from flow2onnx.writer.atomic_files import write_file

_MOST_NAMES = 80
_LONGEST_NAME = 56
_EXACT = 140.0  # dB: float32 holds no more, so what is better is drawn here
_WORST = -20.0  # dB: what is worse is drawn here
_LEAST_ERROR = 1e-30  # stands in for an error of 0, which has no logarithm
_COLOUR, _MARKED_COLOUR = "#0b6e99", "#d1793b"
# Names from a model are never read as formulas, and the same figures give the same bytes.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "flow2onnx",
}


def write_plot(
    path: Path, evidence: Evidence | Survey | None, verdict: Verdict | None, in_use: Sequence[Path]
) -> list[str]:
    """Write the picture, or return a note on why there is none. No file that is `in_use` is overwritten."""
    cause = verdict and verdict.cause
    if isinstance(evidence, Survey):
        picture = _draw_survey(evidence, path)
    elif evidence and evidence.layers:
        title = f"{evidence.precision}: the error by layer, against float32"
        picture = _draw(evidence.layers, title, "kept in float32", evidence.min_snr, path)
    elif verdict and cause and cause.layers:
        layers = [
            Layer(name, op, decibels(max(error, _LEAST_ERROR) ** 2), "at fault" if name == cause.node else "")
            for name, op, error in cause.layers
        ]
        title = f"mismatch: the error by layer, against {verdict.reference or 'the source'}"
        picture = _draw(layers, title, "where the mismatch begins", None, path)
    else:
        return [f"{path} was not drawn: no layer was lowered, and no mismatch was traced through the layers"]
    write_file(path, picture, in_use)
    return []


def _draw(layers: Sequence[Layer], title: str, marked_as: str, limit: float | None, path: Path) -> bytes:
    """Return the picture, in the format that the suffix of `path` names.

    Layers whose `kept` is set stand out, and the legend calls them `marked_as`. `limit` is the budget in dB.
    """
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # of a name in a script that the font lacks
        named = _named_rows(layers)
        figure = Figure(figsize=(9, 1.5 + 0.15 * min(len(layers), _MOST_NAMES)), layout="constrained")
        axes = figure.subplots()
        levels = [min(max(layer.decibels or 0, _WORST), _EXACT) for layer in layers]
        marked = [row for row, layer in enumerate(layers) if layer.kept]
        axes.plot(levels, range(len(layers)), ".-", color=_COLOUR, linewidth=1)
        if marked:
            axes.plot([levels[row] for row in marked], marked, "o", color=_MARKED_COLOUR, label=marked_as)
        if limit is not None:
            axes.axvline(limit, color="grey", linestyle="--", label=f"{limit:g} dB, asked of the outputs")
        if marked or limit is not None:
            figure.legend(loc="outside lower right", ncols=2, frameon=False)
        axes.set_yticks(named, [_label(layers[row]) for row in named], fontsize=7)
        axes.set_ylim(len(layers), -1)
        axes.invert_xaxis()
        axes.set_xlabel("signal to error in each layer's result, dB (more error to the right)")
        axes.set_title(printable(title), loc="left")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        return _as_file(figure, path)


def _draw_survey(survey: Survey, path: Path) -> bytes:
    """Return a picture of each precision's latency, size and error, as three bar charts side by side."""
    tried = [each for each in survey.candidates if each.size is not None]
    columns = {
        f"latency in {survey.runtime}, ms": [each.latency for each in tried],
        "size, MB": [each.size and each.size / 1e6 for each in tried],
        "signal to error, dB": [each.decibels for each in tried],
    }
    colours = [_MARKED_COLOUR if each.precision == survey.chosen else _COLOUR for each in tried]
    with rc_context(_STYLE):
        figure = Figure(figsize=(9, 1.2 + 0.35 * len(tried)), layout="constrained")
        panels = figure.subplots(1, len(columns), sharey=True)
        for axes, (label, values) in zip(panels, columns.items()):
            bars = axes.barh([each.precision for each in tried], [x or 0 for x in values], color=colours)
            axes.bar_label(bars, ["" if x is None else f"{x:.3g}" for x in values], padding=3)
            axes.set_xlabel(label)
            axes.margins(x=0.2)
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].invert_yaxis()
        panels[-1].axvline(survey.min_snr, color="grey", linestyle="--")
        figure.suptitle(f"{survey.chosen} is the fastest within {survey.min_snr:g} dB", x=0.01, ha="left")
        return _as_file(figure, path)


def _as_file(figure: Figure, path: Path) -> bytes:
    """Return the picture in the format that the suffix of `path` names."""
    format, content = path.suffix[1:].lower(), io.BytesIO()
    figure.savefig(content, format=format, dpi=150, metadata={"Date": None} if format == "svg" else None)
    return content.getvalue()


def _named_rows(layers: Sequence[Layer]) -> list[int]:
    """Return the rows that get a label, far enough apart that no two labels overlap.

    If not all fit, the marked layers come first, and then those at which the error grows most.
    """
    spacing = math.ceil(len(layers) / _MOST_NAMES)

    def interest(row: int) -> tuple[bool, float]:
        drop = (layers[row - 1].decibels or 0) - (layers[row].decibels or 0) if row else 0
        return bool(layers[row].kept), drop

    rows: list[int] = []
    for row in sorted(range(len(layers)), key=interest, reverse=True):
        if all(abs(row - other) >= spacing for other in rows):
            rows.append(row)
    return sorted(rows)


def _label(layer: Layer) -> str:
    name = printable(layer.name)
    if len(name) > _LONGEST_NAME:
        name = f"…{name[-_LONGEST_NAME:]}"
    return f"{name} ({printable(layer.op)})"
