"""What the command and its worker tell each other. The command imports no TensorFlow for these."""

from enum import StrEnum
from typing import NamedTuple


class Entry(NamedTuple):
    """One model of the sweep."""

    family: str
    class_name: str


class Outcome(StrEnum):
    VERIFIED = "verified"
    REFUSED = "refused"
    BROKEN = "fails in KerasHub"  # KerasHub itself cannot build or call the model on TensorFlow.
    NO_RECIPE = "no recipe"
    NOT_VERIFIED = "not verified"
    MISMATCH = "mismatch"
    ERROR = "internal error"  # This includes a crash, and a run past the limits on time or memory.


FAILURES = (Outcome.NO_RECIPE, Outcome.NOT_VERIFIED, Outcome.MISMATCH, Outcome.ERROR)


class Result(NamedTuple):
    outcome: Outcome
    reason: str = ""
    why_fixed_sizes: str = ""  # The refusal of the model with its open dims. It got fixed ones then.
    why_in_memory: str = ""  # Why KerasHub cannot read its own preset back. The model was not saved then.
