"""The original of a source model: what the user gave us, before any reader has interpreted it.

Verification compares the ONNX file with the original, in the runtime that the original was made for. So a
fault in a reader shows like any other. Each reader describes its originals with a subclass of `Original`,
which holds what that runtime needs to run the same part of the model in another process.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from flow2onnx.files import sha256_of
from flow2onnx.runtimes import Arrays, Runner


class SourceRuntime(NamedTuple):
    """How to open an original in its own runtime: a child process calls `runner(*arguments)`.

    The runner takes and gives arrays under the names of the `SourceModel`'s inputs and outputs. If that
    model has `states`, the runner keeps them itself, and needs a method `run_sequence(feeds)`. That starts
    from the initial state, runs each feed in turn, and returns the outputs of the last.
    """

    name: str  # as messages call the runtime
    # A class in `runtimes/`, or "module:Class" for a module that only the child can import.
    runner: Callable[..., Runner] | str
    arguments: Sequence[object]  # plain data, as they are pickled
    library: Callable[[], object] | None = None  # imports the runtime, while the check is still being set up
    # Whether TensorFlow may run the source graph if this runtime is missing or fails. That can still find a
    # wrong file, but cannot verify a right one.
    falls_back: bool = False
    # Whether the runner has a method `quantized_tensors(feed)`, with which ops can be compared one by one.
    shows_quantized_tensors: bool = False
    # Whether the runner keeps the variables that the source graph writes. It then has `run_sequence` too, and
    # a method `variables()` that gives their values after that, by the names of their nodes.
    has_variables: bool = False


@dataclass
class RecordedRequests:
    """Real requests that are stored with a model. They are the user's data, which no message may quote."""

    kind: str  # what messages call one of them
    place: str  # where they are stored, as messages show it
    # The key is the request's number in that file, counted from 1. Each feed has the model's own inputs, as
    # they are before any option has changed them.
    feeds: dict[int, Arrays] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)  # how many are of no use, for each reason
    why_unfinished: str = ""  # if not all could be read


@dataclass(frozen=True, kw_only=True)
class Original:
    """What is known of every original. A subclass adds what its runtime needs, as plain data."""

    format: str  # the name in the table of `readers/formats.py`. It is only shown, and looked up there.
    files: Sequence[Path] = ()  # all that were read, the main file first. A model in memory may have none.
    signatures: Sequence[str] = ()  # the names of all that the model has, if its format has signatures
    chosen_signature: str | None = None  # the one among them that was read

    def fingerprint(self) -> str:
        """Return a hash that tells this model from any other, wherever its files lie.

        For a model in one file, it is what `sha256sum` prints. For several, it is the SHA-256 of their
        hashes.
        """
        hashes = [sha256_of(file) for file in self.identifying_files() if file.is_file()]
        whole = hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
        return f"sha256:{whole}"

    def identifying_files(self) -> Sequence[Path]:
        """Return the files whose content the fingerprint is made of."""
        return self.files

    def recorded_requests(self) -> RecordedRequests | None:
        """Read the requests that are stored with the model, for verification. Most models have none."""
        return None

    def runtime(self) -> SourceRuntime | None:
        """Return how to run this original, or None if that is a job for TensorFlow.

        TensorFlow runs the graph that it wrote itself if this is a `TensorFlowOriginal`, and otherwise the
        source graph as the reader has made it.
        """
        return None


def fingerprint_in_memory(parts: Iterable[bytes | memoryview]) -> str:
    """Return the fingerprint of a model that has no files. Its prefix says that it is no hash of a file."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return f"in-memory-sha256:{digest.hexdigest()}"
