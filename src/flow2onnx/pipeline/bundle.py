"""What flows through the stages: a bundle of graphs that share their weights and are published together.

One model is a bundle of one part. Several signatures of a SavedModel are a bundle with a part for each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from flow2onnx.builder import Builder
from flow2onnx.ir import Model
from flow2onnx.optimizer import Pass
from flow2onnx.options import Progress, no_progress
from flow2onnx.pipeline.jobs import Job
from flow2onnx.pipeline.report import LayoutNotes, Report, WrittenSets, describe, worst
from flow2onnx.targets import Target
from flow2onnx.writer import Draft, write_draft
from flow2onnx.writer.atomic_files import Staging
from flow2onnx.writer.tokenizer_folder import TokenizerFolder

if TYPE_CHECKING:
    from flow2onnx.pipeline.hand_over import HandOver
    from flow2onnx.precision.evidence import Evidence, Survey
    from flow2onnx.verify import Verdict


@dataclass
class Part:
    """One graph of a bundle: how it is to be made, and what the stages have made of it so far."""

    job: Job
    passes: Sequence[Pass]  # These two are the job's, unless a search tries others.
    target: Target
    name: str = ""  # tells the parts of a bundle apart, as a signature's name does

    # Each of the rest is set by a stage.
    builder: Builder = field(init=False)
    layout: LayoutNotes = field(init=False)
    loads: bool = field(init=False)  # whether onnxruntime was seen to load the graph
    draft: Draft = field(init=False)
    verdict: Verdict | None = None
    evidence: Evidence | None = None  # what a lower precision gained and cost
    survey: Survey | None = None  # what `--precision auto` has tried
    hand_over: HandOver | None = None  # writes the test data, if that is asked for
    test_data: WrittenSets | None = None

    @classmethod
    def of(cls, job: Job, name: str = "") -> Part:
        """Return a part that is made just as its job says."""
        return cls(job, job.passes, job.target, name)

    def report(self, files: Sequence[Path]) -> Report:
        """Describe the finished part, which was published as `files`."""
        job, model = self.job, self.builder.model
        result = describe(model, self.target, files, self.draft.size, self.loads, self.layout)
        notes = [*job.options.notes, *model.notes]
        report = replace(job.report(self.verdict), notes=notes, result=result, precision=self.evidence)
        return replace(report, survey=self.survey).with_test_data(self.test_data)


class Destination(Protocol):
    """Where the parts of a bundle are written: a `SingleFile`, or the writer's `SharedData` for several."""

    @property
    def paths(self) -> Mapping[str, Path]:
        """The file of each part, by the part's name."""

    def write_draft(self, name: str, model: Model, /) -> Draft:
        """Write one part into the staging folder."""

    def publish(self, label: str = "") -> list[Path]:
        """Put all drafts in place, with `label` in their names. Return the models, and then their data."""


@dataclass
class SingleFile:
    """The `Destination` of a bundle of one part."""

    stage: Staging
    external_data: bool = False  # whether the weights get a file of their own, even below 2 GB
    _draft: Draft = field(init=False)

    @property
    def paths(self) -> Mapping[str, Path]:
        return {"": self.stage.target}

    def write_draft(self, name: str, model: Model, /) -> Draft:
        self._draft = write_draft(model, self.stage, external_data=self.external_data)
        return self._draft

    def publish(self, label: str = "") -> list[Path]:
        return self._draft.publish(label)


@dataclass
class Bundle:
    """The parts of one run, and where they go."""

    parts: Sequence[Part]
    progress: Progress = no_progress
    destination: Destination = field(init=False)  # only the stages from `write` on need one
    files: list[Path] = field(default_factory=list)  # as published: each part's model, and then their data
    tokenizer: TokenizerFolder | None = None  # if the source has a tokenizer

    def failure_label(self) -> str:
        """Return the word that the files get in their names if a check has failed, or "" if none has.

        A mismatch never takes the output's name. A file that had to be verified, and could not be, takes
        that name only if no earlier file would be lost.
        """
        statuses = [part.verdict.status if part.verdict else None for part in self.parts]
        if "mismatch" in statuses:
            return "mismatch"
        is_required = any(part.job.verification and part.job.verification.is_required for part in self.parts)
        is_verified = all(status == "verified" for status in statuses)
        would_replace = any(path.exists() for path in self.destination.paths.values())
        return "unverified" if is_required and not is_verified and would_replace else ""

    def report(self) -> Report:
        """Describe the published bundle. That of several parts tells of the worst, and lists them all."""
        models, data = self.files[: len(self.parts)], self.files[len(self.parts) :]
        reports = {part.name: part.report([model, *data]) for part, model in zip(self.parts, models)}
        whole = worst(reports.values())
        if self.parts[0].name:
            whole = replace(whole, notes=[], signatures=reports)
        left_out = self.parts[0].job.signatures_left_out([part.name for part in self.parts])
        if left_out:
            note = f"signatures left out: {', '.join(left_out)}; --signature-def all converts each one"
            whole = replace(whole, notes=[*whole.notes, note])
        if self.tokenizer:
            whole = replace(whole, tokenizer=self.tokenizer.path)
        return whole.published(self.files)
