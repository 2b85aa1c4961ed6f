"""What a lower precision gained and cost, as plain data for the summary, the report and the plot."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class OutputError:
    name: str
    decibels: float | None  # the ratio of signal to error; None for what is no float
    top1: float | None  # the share of rows whose largest entry stays in its place, or of equal integers
    runtime: str  # where it was furthest off

    def __str__(self) -> str:
        figures = [] if self.decibels is None else [f"{self.decibels:.1f} dB"]
        if self.top1 is not None:
            figures.append(f"top-1 agrees in {self.top1:.1%}" if figures else f"equal in {self.top1:.1%}")
        return f"{self.name}: {', '.join(figures)}"


@dataclass(frozen=True)
class Layer:
    """In the source's names."""

    name: str
    op: str
    decibels: float | None = None  # of its own result, with the errors of all the layers before it
    kept: str = ""  # why it stays in float32


@dataclass(frozen=True)
class Evidence:
    precision: str
    min_snr: float
    reference: str  # what the outputs were compared with
    samples: int  # on which they were
    calibration_samples: int  # others, that set the ranges of int8
    samples_are_generated: bool
    outputs: Sequence[OutputError]
    lowered_layers: int
    kept_layers: Sequence[Layer]
    size_before: int  # in bytes
    latency_before: float  # in milliseconds, for one sample in onnxruntime on this machine's CPU
    latency_after: float
    layers: Sequence[Layer] = ()  # all of them, if a plot was asked for
