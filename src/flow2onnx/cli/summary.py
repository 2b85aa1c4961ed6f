"""A report as the lines of the summary that a run prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from flow2onnx.cli.generation import generation_rows
from flow2onnx.cli.precision import precision_rows, survey_rows
from flow2onnx.cli.rows import labelled_rows, readable_size
from flow2onnx.cli.tensor_lists import ListedTensor, tensor_lines
from flow2onnx.cli.terminal import Line
from flow2onnx.pipeline.report_data import verdict_as_data

if TYPE_CHECKING:
    from flow2onnx.pipeline.report import Report, ReportedTensor

_STYLES = {"verified": "bold green", "not verified": "bold yellow", "mismatch": "bold red"}
_MOST_OPS = 5  # how many are listed without --verbose


def summary_lines(report: Report, seconds: float, *, verbose: bool) -> Iterator[Line]:
    """Yield the lines that describe the file that was written, if any, and then the notes."""
    if result := report.result:
        files = " and ".join(map(str, result.files))
        figures = f" ({readable_size(result.size)}, opset {result.opset}) in {seconds:.1f} s"
        yield Line(f"wrote {files}", figures, "bold")
        yield from labelled_rows("inputs", _tensors(result.inputs, verbose))
        yield from labelled_rows("outputs", _tensors(result.outputs, verbose))
        if report.ops_before is None:
            yield from labelled_rows("nodes", [_op_counts(result.ops, verbose)])
        else:  # the source was an ONNX model too, so the two can be compared
            yield from labelled_rows("nodes", _table_of_op_counts(report.ops_before, result.ops))
        left = f"{result.ops.get('Transpose', 0)} left"
        yield from labelled_rows("transposes", [left, *result.layout.explanations, *result.layout.advice])
        if result.oldest_releases:
            yield from labelled_rows("runs in", _releases(result.oldest_releases))
        if verbose and result.declined:  # why rewrite rules left some patterns as they were
            yield from labelled_rows("declined", result.declined)
        if report.survey:
            yield from labelled_rows("tried", survey_rows(report.survey))
        if report.precision:
            for label, texts in precision_rows(report.precision, result.size, verbose=verbose).items():
                yield from labelled_rows(label, texts)
    if report.generation:
        for label, texts in generation_rows(report.generation).items():
            yield from labelled_rows(label, texts)
    if report.tokenizer:
        yield from labelled_rows("tokenizer", [str(report.tokenizer)])
    if report.test_data and (sets := report.test_data.sets):
        yield from labelled_rows("test data", [f"{sets} set{'s' * (sets > 1)} in {report.test_data.folder}"])
    yield from note_lines(report)


def note_lines(report: Report) -> list[Line]:
    return [Line("note: ", note, "cyan") for note in report.notes]


def verdict_lines(report: Report, *, verbose: bool) -> Iterator[Line]:
    """Yield the verdict, and below it the outputs that differ, the cause, and what was left unchecked."""
    verdict = verdict_as_data(report)
    yield Line(f"{verdict['status']}: ", verdict["reason"], _STYLES[verdict["status"]])
    for difference in verdict["differences"]:
        largest, detail = difference["largest"], difference["detail"]
        is_in_the_first_line = detail and detail in verdict["reason"]
        if verbose or not (difference["matches"] or is_in_the_first_line):
            amount = f"off by {largest:.3g} at most" if largest else "equal"
            yield Line("", f"  {difference['output']}: {detail or amount}")
    if verdict["cause"]:
        yield Line("", f"  {verdict['cause']['description']}")
    for note in verdict["notes"]:
        yield Line("", f"  {note}")


def _tensors(tensors: Sequence[ReportedTensor], verbose: bool) -> list[str]:
    return tensor_lines(
        [ListedTensor(each.name, each.dtype, each.shape) for each in tensors], verbose=verbose
    )


def _releases(oldest: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a text for each runtime, such as `TensorRT 10.0 and later, and RTX`."""
    texts = []
    for runtime, releases in oldest.items():
        words = [f"{each} and later" if each[0].isdigit() else each.upper() for each in releases]
        texts.append(f"{runtime} {', and '.join(words)}")
    return texts


def _op_counts(ops: Mapping[str, int], verbose: bool) -> str:
    """Return a text such as `9 (3 Conv, 2 Relu, ...)`. The dots never stand for just one op."""
    if not ops:
        return "0"
    counts = [f"{count} {op}" for op, count in ops.items()]
    if not verbose and len(counts) > _MOST_OPS + 1:
        counts = [*counts[:_MOST_OPS], "..."]
    return f"{sum(ops.values())} ({', '.join(counts)})"


def _table_of_op_counts(before: Mapping[str, int], after: Mapping[str, int]) -> list[str]:
    """Return the rows of a table that shows how often an optimized file had and has each op."""
    table: list[tuple[str, int | str, int | str]] = [("", "before", "after")]
    table += [(op, before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})]
    table.append(("total", sum(before.values()), sum(after.values())))
    width = max(len(op) for op, _, _ in table)
    return [f"{op:{width}} {old:>7} {new:>7}" for op, old, new in table]
