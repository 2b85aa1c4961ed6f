"""The baseline of a lower precision: the source, and how its inputs and outputs relate to the file's."""

from dataclasses import dataclass
from pathlib import Path

from flow2onnx.options import Verification
from flow2onnx.runtimes import Arrays
from flow2onnx.source.graph import SourceModel
from flow2onnx.verify import Boundary, Replay
from flow2onnx.verify.models.candidate import laid_out


@dataclass(frozen=True)
class Baseline:
    """The source, and how the file is to be verified against it: not at all, without `settings`."""

    # A path or bytes are an ONNX model. With None, the caller verifies the float32 file, which stands for it.
    source: SourceModel | Path | bytes | None
    boundary: Boundary
    replay: Replay
    settings: Verification | None
    logits: str | None = None  # for a language model, the output that alone is measured
    timed_feed: Arrays | None = None  # what a file is timed on, in place of the first judged sample


def inputs_for_the_file(feed: Arrays, boundary: Boundary) -> Arrays:
    """Give the source's inputs the names and the layout that they have in the file."""
    return {boundary.renamed_inputs.get(name, name): x for name, x in laid_out(feed, boundary).items()}


def outputs_for_the_file(outputs: Arrays, boundary: Boundary) -> Arrays:
    """Give the source's outputs the names and the layout that they have in the file."""
    as_inputs = Boundary(renamed_inputs=boundary.renamed_outputs, inputs_as_nchw=boundary.outputs_as_nchw)
    return inputs_for_the_file(outputs, as_inputs)
