"""The table of results in docs/keras-hub.md, which has a row for each family."""

import itertools
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from tools import ROOT
from tools.probe.keras_hub.results import Entry, Outcome, Result

PAGE = ROOT / "docs/keras-hub.md"
_BETWEEN_MARKERS = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)", re.DOTALL)
_UNTRACEABLE_LAYER = re.compile(r"cannot trace the model with these inputs \(\w+ in (\w+)")
_LONGEST_REASON = 100


def totals(results: Mapping[Entry, Result]) -> str:
    """Count the outcomes, as in "9 classes: 8 verified (1 only at fixed sizes), 1 refused"."""
    counts = Counter(result.outcome for result in results.values())
    parts = {outcome: f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome]}
    if fixed := sum(map(_needs_fixed_sizes, results.values())):
        parts[Outcome.VERIFIED] += f" ({fixed} only at fixed sizes)"
    return f"{len(results)} classes: {', '.join(parts.values())}"


def write(results: Mapping[Entry, Result], versions: str) -> None:
    """Put the totals and the table between the page's markers."""
    families = itertools.groupby(results.items(), key=lambda item: item[0].family)
    rows = [_row({entry.class_name: result for entry, result in members}) for _, members in families]
    lines = [f"{versions}, {totals(results)}.", "", "| Family | Verified | Remarks |", "|---|--:|---|", *rows]
    page, count = _BETWEEN_MARKERS.subn(lambda _: "\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8"))
    if not count:
        raise SystemExit(f"{PAGE} has no markers for the table")
    PAGE.write_text(page, encoding="utf-8")


def _row(results: Mapping[str, Result]) -> str:
    """Return the row of a family. A remark names its classes, unless it holds for all of them."""
    backbones = [name for name in results if name.endswith("Backbone")]
    family = min(backbones or results, key=len).removesuffix("Backbone")
    classes_by_remark = defaultdict(list)
    for name, result in results.items():
        for remark in _remarks(result):
            classes_by_remark[remark].append(name.removeprefix(family))
    remarks = [
        remark if len(names) == len(results) else f"{', '.join(names)}: {remark}"
        for remark, names in classes_by_remark.items()
    ]
    verified = sum(result.outcome is Outcome.VERIFIED for result in results.values())
    return f"| {family} | {verified} of {len(results)} | {'; '.join(remarks)} |"


def _remarks(result: Result) -> Iterator[str]:
    if result.outcome is not Outcome.VERIFIED:
        yield f"{result.outcome} ({_in_few_words(result.reason)})"
    elif result.why_in_memory:
        yield "in memory, as KerasHub does not get it back from its preset"
    if _needs_fixed_sizes(result):
        yield "at fixed sizes"


def _needs_fixed_sizes(result: Result) -> bool:
    return result.outcome is Outcome.VERIFIED and bool(result.why_fixed_sizes)


def _in_few_words(reason: str) -> str:
    if layer := _UNTRACEABLE_LAYER.search(reason):
        return f"TensorFlow cannot trace `{layer[1]}`"
    first_sentence = re.sub(r"^\w+Error( in \w+)?: ", "", reason).split(". ")[0]
    return textwrap.shorten(first_sentence.replace("|", "/"), _LONGEST_REASON, placeholder=" ...")
