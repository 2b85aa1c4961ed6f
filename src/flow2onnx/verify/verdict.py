"""What verification found, as plain data: `dataclasses.asdict` of a verdict is valid JSON."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    VERIFIED = "verified"
    MISMATCH = "mismatch"
    NOT_VERIFIED = "not verified"


@dataclass(frozen=True)
class Difference:
    """One output, on the sample where it is furthest off."""

    output: str
    matches: bool
    largest: float | None = None  # the largest absolute difference; None where no number tells it
    detail: str = ""  # what is off, or what excuses it
    decibels: float | None = None  # of a quantized model: the ratio of signal to error, over all samples
    top1: float | None = None  # and the share of rows whose largest entry is the source's


@dataclass(frozen=True)
class Cause:
    """Where a mismatch begins."""

    kind: str  # handler, pass, reader, writer, onnxruntime, target, rounding or unknown
    description: str  # a sentence for the user, which holds all of the below
    culprit: str = ""  # the handler's full name, or the pass's
    node: str = ""  # the source node, with its path through the calls
    op: str = ""
    layers: tuple[tuple[str, str, float], ...] = ()  # each source node in order: name, op, relative error


@dataclass(frozen=True)
class Coverage:
    """What the samples exercised in the file. An event is one outcome of a comparison, branch or filter."""

    nodes: int
    idle_nodes: int  # which influenced no output
    events: int
    missed_events: int
    unmeasured_nodes: int  # whose events lie behind too many weights to be watched
    missed: tuple[str, ...]  # a sentence for each of the first missed events
    idle: tuple[str, ...]  # the names of the first idle nodes


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str  # a phrase that follows the status: "verified: <reason>"
    reference: str = ""  # the runtime that ran the source
    samples: int = 0
    differences: tuple[Difference, ...] = ()
    cause: Cause | None = None
    notes: tuple[str, ...] = ()
    coverage: Coverage | None = None  # None if it was not measured
