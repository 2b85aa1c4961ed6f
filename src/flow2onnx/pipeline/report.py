"""What a run did, as plain data. The summary shows it, and `--report` writes it as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flow2onnx.builder import Builder
from flow2onnx.ir import Model, Value
from flow2onnx.ir.dtypes import STRING, UNKNOWN
from flow2onnx.ir.names import dim_name
from flow2onnx.onnx_file.encoder import SPARSE_INITIALIZER
from flow2onnx.optimizer.transposes.report import explain_transposes, nchw_advice
from flow2onnx.options import Options
from flow2onnx.rewrite.rules import explain_declined
from flow2onnx.targets import Target

if TYPE_CHECKING:
    from flow2onnx.generation.figures import Generation
    from flow2onnx.precision.evidence import Evidence, Survey
    from flow2onnx.verify import Verdict

_FROM_WORST_TO_BEST = ("mismatch", "not verified", "verified")


@dataclass(frozen=True)
class ReportedTensor:
    """An input or an output of the file."""

    name: str
    dtype: str | None  # None for what is no tensor, such as a sequence
    shape: Sequence[int | str] | None  # a dynamic dim is a name; None if the rank is unknown


@dataclass(frozen=True)
class LayoutNotes:
    """Sentences about the transposes that stay in the file."""

    advice: Sequence[str] = ()  # which channels-first flags would remove some
    explanations: Sequence[str] = ()  # why each one stays


@dataclass(frozen=True)
class Result:
    """The model that was written."""

    files: Sequence[Path]  # the model, and then its external data
    size: int  # in bytes
    opset: int
    inputs: Sequence[ReportedTensor]
    outputs: Sequence[ReportedTensor]
    ops: Mapping[str, int]  # how often it has each op, the most frequent first
    loads: bool  # whether onnxruntime was seen to load it
    layout: LayoutNotes
    declined: Sequence[str]  # why rules left a pattern as it was
    # The oldest release that runs it, by runtime. Further entries are editions: {"TensorRT": ("10.0", "rtx")}
    oldest_releases: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class WrittenSets:
    """The test data that was written for a file."""

    folder: Path
    sets: int
    shortfall: str = ""  # why there are none, or fewer than there were samples


@dataclass(frozen=True)
class Report:
    """All that the user is told of a run that ended without an error."""

    files_read: Sequence[Path]
    format: str  # of the source
    verdict: Verdict | None  # None if verification was turned off
    notes: Sequence[str] = ()
    result: Result | None = None  # None if a file was only checked
    ops_before: Mapping[str, int] | None = None  # of an ONNX model that was optimized
    precision: Evidence | None = None  # of a model whose precision was lowered
    survey: Survey | None = None  # of `--precision auto`
    signatures: Mapping[str, Report] = field(
        default_factory=dict
    )  # each one's own, if several were converted
    fingerprint: str | None = None  # of the source, as the file records it
    options: Mapping[str, object] = field(default_factory=dict)  # those that changed the file, by keyword
    test_data: WrittenSets | None = None  # if `--test-data` was given
    tokenizer: Path | None = None  # the folder that the source's tokenizer was written to
    generation: Generation | None = None  # of `--task text-generation`

    def with_test_data(self, written: WrittenSets | None) -> Report:
        """Return the report with its test data, and with a note if that falls short."""
        if written is None or not written.shortfall:
            return replace(self, test_data=written)
        what = "some samples are not in the test data" if written.sets else "no test data was written"
        return replace(self, test_data=written, notes=[*self.notes, f"{what}: {written.shortfall}"])

    def published(self, files: Sequence[Path]) -> Report:
        """Return the report with the files that were put in place, and with their total size."""
        assert self.result
        size = sum(file.stat().st_size for file in files)
        return replace(self, result=replace(self.result, files=files, size=size))


def worst(reports: Iterable[Report]) -> Report:
    """Return the report with the worst verdict, or the first of several that fared alike."""
    return min(
        reports, key=lambda each: _FROM_WORST_TO_BEST.index(each.verdict.status) if each.verdict else 0
    )


def describe_layout(b: Builder, options: Options) -> LayoutNotes:
    """Say what the options ask to be told about an optimized graph's transposes."""
    if not options.optimize:
        return LayoutNotes()
    return LayoutNotes(
        advice=nchw_advice(b) if options.advise else (),
        explanations=explain_transposes(b) if options.explain else (),
    )


def describe(
    model: Model, target: Target, files: Sequence[Path], size: int, loads: bool, layout: LayoutNotes
) -> Result:
    """Describe a model that was lowered for `target`, and written to `files`."""
    inputs, outputs = describe_interface(model)
    ops = Counter(node.op for node in model.graph.walk() if node.op != SPARSE_INITIALIZER)
    declined = explain_declined(model)
    counts, oldest = dict(ops.most_common()), target.oldest_releases(model)
    return Result(files, size, model.opset, inputs, outputs, counts, loads, layout, declined, oldest)


def describe_interface(model: Model) -> tuple[list[ReportedTensor], list[ReportedTensor]]:
    """Return a model's inputs and its outputs, as the file declares them."""
    # Old exporters list every weight among the inputs. Nobody feeds those, so they are left out.
    weights = model.input_defaults if model.is_imported else {}
    inputs = [
        _describe_tensor(model, value.name, value) for value in model.graph.inputs if value not in weights
    ]
    outputs = [
        _describe_tensor(model, name, model.output_declarations.get(name, value))
        for name, value in zip(model.output_names, model.graph.outputs)
    ]
    return inputs, outputs


def _describe_tensor(model: Model, name: str, value: Value) -> ReportedTensor:
    """Give a value's element type and dims as the user reads them. A dim without a name is "?"."""
    dtype = {UNKNOWN: None, STRING: "string"}.get(value.dtype, value.dtype.name)
    if value.known_shape is None:
        return ReportedTensor(name, dtype, None)
    dims = [
        dim if isinstance(dim, int) else dim_name(dim, name, axis, model.dim_labels) or "?"
        for axis, dim in enumerate(value.shape)
    ]
    return ReportedTensor(name, dtype, dims)
