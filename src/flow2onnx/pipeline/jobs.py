"""The two kinds of job that the stages work for: converting a source model, and optimizing an ONNX file.

A job holds what a graph is made from and what the user asked for. It does the few steps in which the two
kinds differ. The verifier is imported on use, so that a run with `--no-verify` never pays for it.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from flow2onnx.builder import Builder
from flow2onnx.ir import Model
from flow2onnx.optimizer import passes_for
from flow2onnx.options import AUTO, Options, Progress, Verification
from flow2onnx.pipeline import provenance
from flow2onnx.pipeline.fixed_shapes import fixed_shapes_flag
from flow2onnx.pipeline.io_names import apply_names, plan_names, with_state_renamed
from flow2onnx.pipeline.report import Report
from flow2onnx.readers.signatures import default_attributes
from flow2onnx.source.boundary_types import with_boundary_types
from flow2onnx.source.graph import SourceModel
from flow2onnx.source.passes import apply_input_options
from flow2onnx.targets import target_for
from flow2onnx.translate.translator import translate
from flow2onnx.writer import Draft
from flow2onnx.writer.known_ranks import require_ranks
from flow2onnx.writer.load_check import check_loads

if TYPE_CHECKING:
    from flow2onnx.precision.one_scheme import Lowered
    from flow2onnx.precision.stage import Lowering
    from flow2onnx.verify import Boundary, Check, Replay, Verdict
    from flow2onnx.verify.models.target_file import TargetFile
    from flow2onnx.verify.target_load import TargetDraft


class Job(ExitStack, ABC):
    """A model and what is asked for it. Leaving its `with` block ends every process that it has started."""

    source: SourceModel | Path | bytes  # the last two are an ONNX model
    format: str
    files: Sequence[Path]  # all that is read
    inputs_as_nchw: Sequence[str]  # These two hold names in the source.
    outputs_as_nchw: Sequence[str]
    ops_before: Mapping[str, int] | None = None  # how often an ONNX source has each op

    def __init__(self, options: Options, verification: Verification | None) -> None:
        super().__init__()
        self.options = options
        self.verification = verification  # None with --no-verify
        self._has_budget = options.precision is not None
        self.target = target_for(options)
        self.passes = passes_for(self.target.max_rank, options.optimize)
        # Each input's and output's name in the file, by its name in the source.
        self.input_names: Mapping[str, str] = {}
        self.output_names: Mapping[str, str] = {}
        self.check: Check | None = None  # one that has the source loaded for as long as the job is open

    @property
    def boundary(self) -> Boundary:
        """How the file's inputs and outputs differ from the source's, for the verifier."""
        from flow2onnx.verify import Boundary

        return Boundary(self.input_names, self.output_names, self.inputs_as_nchw, self.outputs_as_nchw)

    @property
    def verifies_draft(self) -> bool:
        """Whether the written file is compared with the source. A lower precision has a check of its own."""
        return self.verification is not None and not self._has_budget

    def lowering(self, b: Builder, replay: Replay, progress: Progress) -> Lowering:
        """Return what the search for a precision needs to know of the float32 graph `b`."""
        from flow2onnx.precision.stage import Baseline, Lowering

        assert self.options.precision
        baseline = Baseline(self.source, self.boundary, replay, self.verification)
        return Lowering(b, self.target, self.options.precision, baseline)

    def settle_precision(self, lowered: Lowered) -> Lowered:
        """Take note of the search's result, and return it as the report is to tell it.

        `--precision auto` is replaced with its choice, so that the file records that.
        """
        precision, evidence = self.options.precision, lowered.evidence
        if precision and precision.name == AUTO:
            chosen = replace(precision, name=evidence.precision) if evidence else None
            self.options = replace(self.options, precision=chosen)
        return lowered

    def finish(self, b: Builder) -> None:
        """Make those changes to the graph that the search for a precision must not see."""

    @abstractmethod
    def stated_options(self) -> dict[str, object]:
        """Return the options that change the file, by keyword, as its metadata and the report state them."""

    def fingerprint(self) -> str | None:
        """Return what identifies the source, or None for an ONNX file, which keeps its own metadata."""
        return None

    @abstractmethod
    def metadata(self) -> dict[str, str]:
        """Return the entries that the run adds to the file's metadata: ours, and then the user's."""

    def tokenizer_files(self) -> Mapping[str, bytes]:
        """Return the content of each file of the source's tokenizer, by its relative path."""
        return {}

    def signatures_left_out(self, converted: Sequence[str]) -> list[str]:
        """Return the source's signatures that are neither this job's nor among `converted`."""
        return []

    def report(self, verdict: Verdict | None) -> Report:
        """Return a report with what the job itself knows."""
        return Report(
            self.files,
            self.format,
            verdict,
            ops_before=self.ops_before,
            fingerprint=self.fingerprint(),
            options=json.loads(provenance.encode_options(self.stated_options())),
        )

    def start_source(self) -> None:
        """Start to load the source in its own runtime, so that it is ready once the file is written."""

    @abstractmethod
    def translate(self) -> Builder:
        """Return the graph as it is before the optimizer. Each call makes a new one."""

    @abstractmethod
    def apply_names(self, model: Model) -> None:
        """Give the graph and its inputs and outputs the names that they are to have in the file."""

    def validate(self, b: Builder) -> None:
        """Refuse a lowered graph that would be no valid file, as far as that shows without a runtime."""

    @abstractmethod
    def check_loads(self, model: Model) -> bool:
        """Refuse a lowered model that onnxruntime rejects. Tell whether onnxruntime was seen to load it."""

    @abstractmethod
    def verify(
        self, file: Path, replay: Replay | None, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        """Compare a file with the source, in onnxruntime and in each of `targets`.

        With `replay`, a mismatch is traced to the step that caused it.
        """

    def in_target_runtimes(self, draft: Draft) -> list[TargetDraft]:
        """Pair the written, unpublished file with each runtime of the target. Nothing is loaded yet."""
        if not self.target.runners:
            return []
        from flow2onnx.targets.checking import file_runtimes
        from flow2onnx.verify.target_load import TargetDraft

        return [TargetDraft(runtime, draft.path, draft.model) for runtime in file_runtimes(self.target)]


class Conversion(Job):
    """From a model of TensorFlow, Keras or JAX to ONNX."""

    source: SourceModel

    def __init__(self, source: SourceModel, options: Options, verification: Verification | None) -> None:
        super().__init__(options, verification)
        source = apply_input_options(
            source,
            decoded_inputs=options.decoded_inputs,
            constants=options.constants,
            default_attributes=default_attributes,
        )
        self.source, renaming = with_state_renamed(source, options.renaming)
        self.format = source.original.format
        self.files = source.original.files
        self._inputs, self._outputs = plan_names(self.source, renaming)
        self.input_names = self._inputs.new
        self.output_names = self._outputs.new
        self.inputs_as_nchw = self._inputs.in_source(options.inputs_as_nchw)
        self.outputs_as_nchw = self._outputs.in_source(options.outputs_as_nchw)
        self.source = with_boundary_types(
            self.source,
            dict(zip(self._inputs.in_source(list(options.input_types)), options.input_types.values())),
            dict(zip(self._outputs.in_source(list(options.output_types)), options.output_types.values())),
        )
        self._fingerprint: str | None = None

    def stated_options(self) -> dict[str, object]:
        """Return the options with each tensor under its name in the source, however the user spelled it."""
        source = self.source
        interface = {
            "decoded_inputs": self.options.decoded_inputs,
            "constants": source.constants,
            "rename_inputs": _changed({**self.input_names, **source.state_names}),
            "rename_outputs": _changed(self.output_names),
            "inputs_as_nchw": list(self.inputs_as_nchw),
            "outputs_as_nchw": list(self.outputs_as_nchw),
            "input_types": {each.name: each.file_dtype.name for each in source.inputs if each.file_dtype},
            "output_types": {name: dtype.name for name, dtype in source.output_dtypes.items()},
        }
        stated = provenance.without_defaults({**source.reading_options, **interface})
        return stated | provenance.options_of_the_result(self.options)

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = self.source.original.fingerprint()
        return self._fingerprint

    def metadata(self) -> dict[str, str]:
        ours = {
            provenance.FORMAT_KEY: self.format,
            provenance.SIGNATURE_KEY: self.source.original.chosen_signature,
            provenance.FINGERPRINT_KEY: self.fingerprint(),
            provenance.OPTIONS_KEY: provenance.encode_options(self.stated_options()),
            **provenance.budget_entries(self.options),
        }
        stated = {key: text for key, text in ours.items() if text}
        return {**stated, **self.source.metadata, **self.options.metadata}

    def tokenizer_files(self) -> Mapping[str, bytes]:
        return self.source.tokenizer_files

    def signatures_left_out(self, converted: Sequence[str]) -> list[str]:
        original = self.source.original
        if original.chosen_signature is None:
            return []
        return [name for name in original.signatures if name not in (original.chosen_signature, *converted)]

    def start_source(self) -> None:
        if self.verifies_draft:
            self._started_check()

    def _started_check(self) -> Check:
        """Return the check of this source, whose child processes start on the first call."""
        from flow2onnx.verify import Check

        if self.check is None:
            self.check = self.enter_context(Check(self.source, self.verification))
        return self.check

    def translate(self) -> Builder:
        return translate(
            self.source,
            self.options.opset,
            self.target,
            custom_ops=self.options.custom_ops,
            keep_unsupported=self.options.keep_unsupported,
            domains=self.options.domains,
            may_raise_opset=not self.options.is_opset_given,
        )

    def apply_names(self, model: Model) -> None:
        apply_names(model, self._inputs, self._outputs)
        model.name = self.options.graph_name or model.name
        model.fixed_shapes_flag = fixed_shapes_flag(self.source)

    def validate(self, b: Builder) -> None:
        require_ranks(b, self.source.output_shapes, {**self.input_names, **self.output_names})

    def check_loads(self, model: Model) -> bool:
        return check_loads(model)

    def verify(
        self, file: Path, replay: Replay | None, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        return self._started_check().run(file, self.boundary, replay, targets, progress=progress)


def _changed(names: Mapping[str, str]) -> dict[str, str]:
    """Return those entries of a renaming that give a tensor another name."""
    return {old: new for old, new in names.items() if old != new}


class Optimization(Job):
    """From an ONNX model of any exporter to a leaner one."""

    source: Path | bytes

    def __init__(self, source: Path | bytes, options: Options, verification: Verification | None) -> None:
        from flow2onnx.onnx_file.importer import import_model

        super().__init__(options, verification)
        self._given_opset = options.opset if options.is_opset_given else None
        imported = import_model(source, self.target, self._given_opset)
        self.source = source
        self.format = "onnx"
        self.files = imported.files
        self.inputs_as_nchw = options.inputs_as_nchw
        self.outputs_as_nchw = options.outputs_as_nchw
        self.ops_before = imported.ops
        self.producer = imported.producer
        has_external_data = len(imported.files) > 1
        self.options = replace(options, external_data=options.external_data or has_external_data)
        self._unused_import: Builder | None = imported.builder  # serves the first call of `translate`
        self._own_metadata = dict(imported.builder.model.metadata)

    def stated_options(self) -> dict[str, object]:
        layouts = {"inputs_as_nchw": list(self.inputs_as_nchw), "outputs_as_nchw": list(self.outputs_as_nchw)}
        return provenance.without_defaults(layouts) | provenance.options_of_the_result(self.options)

    def metadata(self) -> dict[str, str]:
        """Return the user's entries and, for a file that we have converted, its updated record of options.

        This run's options are added to the recorded ones, so that `flow2onnx verify` still knows how the file
        differs from its source. A file without such a record gets none.
        """
        if provenance.OPTIONS_KEY not in self._own_metadata:
            return dict(self.options.metadata)
        recorded = provenance.decode_options(self._own_metadata, "the model")
        for keyword, value in self.stated_options().items():
            recorded[keyword] = [*recorded.get(keyword, ()), *value] if isinstance(value, list) else value
        ours = {provenance.OPTIONS_KEY: provenance.encode_options(recorded)}
        return ours | provenance.budget_entries(self.options) | dict(self.options.metadata)

    def translate(self) -> Builder:
        from flow2onnx.onnx_file.importer import import_model

        b, self._unused_import = self._unused_import, None
        return b or import_model(self.source, self.target, self._given_opset).builder

    def apply_names(self, model: Model) -> None:
        """Leave the names alone: an ONNX file keeps its own."""

    def check_loads(self, model: Model) -> bool:
        return check_loads(model, self.source)

    def verify(
        self, file: Path, replay: Replay | None, targets: Sequence[TargetFile], progress: Progress
    ) -> Verdict:
        from flow2onnx.verify import compare_onnx

        return compare_onnx(self.source, file, self.verification, self.boundary, replay, targets, progress)
