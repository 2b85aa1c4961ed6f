"""What the command and its worker tell each other. The command imports no TensorFlow for these."""

from enum import StrEnum
from typing import NamedTuple

import flow2onnx
from flow2onnx.readers.frameworks import reason_of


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
    why_fixed_sizes: str = ""  # Why the model was refused with open dims, if it was retried with fixed ones.
    why_in_memory: str = ""  # Why KerasHub cannot save or reload the preset, if the model was used instead.


def result_of_error(error: Exception) -> Result:
    """Tell from the error that ended a conversion whether it is a mismatch, a refusal or our fault."""
    if isinstance(error, flow2onnx.VerificationError):
        return Result(Outcome.MISMATCH, str(error))
    if isinstance(error, flow2onnx.UnsupportedError | flow2onnx.ModelError | flow2onnx.UsageError):
        return Result(Outcome.REFUSED, str(error))
    return Result(Outcome.ERROR, reason_of(error))
