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
class Verdict:
    status: Status
    reason: str  # a phrase that follows the status: "verified: <reason>"
    reference: str = ""  # the runtime that ran the source
    samples: int = 0
    differences: tuple[Difference, ...] = ()
    cause: Cause | None = None
    notes: tuple[str, ...] = ()
