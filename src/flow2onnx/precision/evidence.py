"""What a lower precision gained and cost, as plain data for the summary, the report and the plot."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class OutputError:
    """How far one output of the file is from the source's. See measurement.py for how that is measured."""

    name: str
    decibels: float | None  # the ratio of signal to error; None for labels, and if the samples give no figure
    top1: float | None  # the share of rows whose largest entry stays in its place, or of equal labels
    runtime: str  # where it was furthest off
    least_decibels: float | None = None  # a lower bound at 95% confidence, for labels too
    problem: str = ""  # why there is no figure
    is_float: bool = True

    @property
    def figures(self) -> str:
        if self.problem:
            return f"no figure, as it {self.problem}"
        figures = [] if self.decibels is None else [f"{self.decibels:.1f} dB"]
        if self.top1 is not None:
            figures.append(f"{'top-1 agrees' if self.is_float else 'equal'} in {self.top1:.1%}")
        return ", ".join(figures)

    def __str__(self) -> str:
        return f"{self.name}: {self.figures}"


@dataclass(frozen=True)
class Layer:
    """One layer of the model, under its name in the source."""

    name: str
    op: str
    decibels: float | None = None  # of its own result, with the errors of all the layers before it
    kept: str = ""  # why it stays in float32


@dataclass(frozen=True)
class Judgement:
    """What a file was held to and measured on, and how its outputs did."""

    precision: str
    min_snr: float
    reference: str  # what the outputs were compared with
    samples: int  # on how many samples they were compared
    calibration_samples: int  # the further samples that set the ranges of int8
    samples_are_generated: bool
    outputs: Sequence[OutputError]


@dataclass(frozen=True)
class Evidence(Judgement):
    """The figures of a file that has just been lowered. Its fields are the report's keys in `precision`."""

    lowered_layers: int
    kept_layers: Sequence[Layer]
    size_before: int  # in bytes
    latency_before: float  # in milliseconds, for one batch in onnxruntime on this machine's CPU
    latency_after: float
    calls_in_a_row: int = 0  # on which a model with state was judged, with the state fed back
    layers: Sequence[Layer] = ()  # all layers, if a plot was asked for
    widened_layers: Sequence[Layer] = ()  # those of `int4-weights` that have 8 bits


@dataclass(frozen=True)
class Candidate:
    """One precision that `--precision auto` has tried, or has passed over."""

    precision: str
    size: int | None = None  # in bytes
    latency: float | None = None  # in milliseconds, for one batch
    decibels: float | None = None  # of its worst output
    why_not: str = ""  # why it could not win, whatever its speed


@dataclass(frozen=True)
class Survey:
    """What `--precision auto` has tried and chosen. These are the report's keys in `precision_survey`."""

    chosen: str
    flags: str  # which write the same file in the place of `--precision auto`. None are needed for float32.
    min_snr: float
    runtime: str  # where the files were timed
    candidates: Sequence[Candidate]
