"""What the comparison asks of the search for a cause, and what it may get back.

The search lives in `locate/`, which imports this package and most stages of the conversion. So the comparison
gets it as a function, and it is imported only when something is off.
"""

from collections.abc import Callable
from typing import NamedTuple

from flow2onnx.runtimes import Arrays
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.samples.spec import Sample
from flow2onnx.verify.verdict import Cause


class Failure(NamedTuple):
    """A sample on which the file is off, or fails to run."""

    sample: Sample
    outputs: list[str]  # The names of the outputs that are off.
    is_right: Callable[[Arrays], bool]  # Tells whether the outputs of another model would pass on the sample.
    reference: Reference | None = None  # What gave the expected outputs, if not the source itself.
    # Whether only a wrong handler or a tie is asked for. The search then leaves the optimizer's passes alone.
    only_in_translation: bool = False


class Ambiguity(NamedTuple):
    """The finding that no op is wrong, but that one had a choice, as ArgMax has between two equal scores."""

    note: str  # A sentence for the user, which names the op.
    outputs: Arrays  # What the source gives if it is made to choose as the file did.


Locate = Callable[[Failure], Cause | Ambiguity | None]  # Gives None if it has no means to search.
