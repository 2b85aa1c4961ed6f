"""What a user asks for, whether on the command line or from Python. Importing this is cheap.

`Source` says what to read, `Options` how it becomes a file, and `Verification` how that file is checked.
`building.py` makes all three from flags or keywords.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from flow2onnx.errors import UsageError

OPSETS = range(11, 27)
DEFAULT_OPSET = 18
AUTO = "auto"  # the precision that stands for the fastest of the others
# The default budget in dB, for each lower precision.
DEFAULT_MIN_SNR = {
    "float16": 35.0,
    "int8": 15.0,
    "int8-dynamic": 15.0,
    "int8-weights": 15.0,
    "int4-weights": 15.0,
    AUTO: 20.0,
}
FLOAT32 = "float32"  # the precision that lets float64 ops be computed in float32
TEXT_GENERATION = "text-generation"  # the only `--task`
OUR_METADATA = "flow2onnx."  # the prefix of the metadata keys that record how a file was made
IDLE_TARGETS = ("rs4", "rs5", "rs6", "caffe2", "nhwc")  # tf2onnx's targets, which we take and ignore


@dataclass(frozen=True)
class Source:
    """A model on disk, and the part of it to read."""

    path: Path
    format: str | None = None  # None to detect it from the content
    tags: Sequence[str] | None = None  # which graph of a SavedModel
    signature: str | None = None
    concrete_function: int | None = None  # which trace of a SavedModel's `__call__`, in place of a signature
    inputs: Sequence[str] | None = None  # the tensors to feed, each perhaps with a shape: `x:0[1,-1]`
    outputs: Sequence[str] | None = None  # the tensors to compute
    ignore_default: Sequence[str] = ()  # PlaceholderWithDefault nodes that become inputs
    use_default: Sequence[str] = ()  # PlaceholderWithDefault nodes that keep their default
    dequantize: bool = False  # whether a quantized TensorFlow Lite model becomes plain float
    output_keys: bool = False  # whether a Keras model's outputs are called after the keys of its dict
    image_converter: bool = False  # whether a KerasHub model's resizing and scaling go into the file
    task: str | None = None  # `TEXT_GENERATION`, or None for the model's plain call
    plugins: Sequence[str] = ()  # modules or Python files to import first
    op_libraries: Sequence[str] = ()  # shared libraries that TensorFlow loads, for custom ops
    trust_code: bool = False  # whether code in a Keras file may run


@dataclass(frozen=True)
class Renaming:
    """New names for inputs and outputs: a mapping from the old names, or a list for all of them in order."""

    inputs: Mapping[str, str] | Sequence[str] = ()
    outputs: Mapping[str, str] | Sequence[str] = ()
    use_graph_names: bool = False  # whether the others are called after their tensors, not the signature


@dataclass(frozen=True)
class SampleFile:
    """Inputs of the user's for one run of the model: an .npz or .npy file, or arrays by input name."""

    content: Path | Mapping[str, Any]
    names: Collection[str] | None = None  # the arrays that count, if the others are for another signature

    def includes(self, name: str) -> bool:
        return self.names is None or name in self.names


# The value of `--sample-inputs`: a file or a folder of files, arrays by input name, or a list of samples.
SampleInputs: TypeAlias = Path | Mapping[str, Any] | Sequence[SampleFile | Mapping[str, Any]]


@dataclass(frozen=True)
class Precision:
    """A precision below float32, and its error budget."""

    name: str  # a key of `DEFAULT_MIN_SNR`
    budget: float  # the least ratio of signal to error, in dB
    sample_inputs: SampleInputs | None  # the user's data, to calibrate and to measure on
    is_plotted: bool  # whether the error of each layer is measured too, for `--plot`


@dataclass(frozen=True)
class Options:
    """How a model becomes a file."""

    opset: int = DEFAULT_OPSET
    is_opset_given: bool = True  # if not, the opset is raised as the model needs
    opset_raised_for: str = ""  # the op for which it was raised, for the summary
    inputs_as_nchw: Sequence[str] = ()
    outputs_as_nchw: Sequence[str] = ()
    renaming: Renaming = Renaming()
    graph_name: str | None = None
    custom_ops: Mapping[str, str] = field(default_factory=dict)  # ops to keep as they are, and their domains
    domains: Mapping[str, int] = field(default_factory=dict)  # the version of each such domain
    keep_unsupported: bool = False  # whether every op without a handler is kept as a custom op
    decoded_inputs: bool = False  # whether the file takes what a parser or decoder of an input would yield
    constants: Mapping[str, object] = field(default_factory=dict)  # the values of inputs that are fixed
    # The element types that the file is to take and give in place of the source's, by the tensors' names.
    input_types: Mapping[str, object] = field(default_factory=dict)
    output_types: Mapping[str, object] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # the user's own, to store in the file
    optimize: bool = True
    max_rank: int | None = None
    targets: Sequence[str] = ()  # each a name, or "NAME:VERSION"
    releases_left_out: frozenset[str] = (
        frozenset()
    )  # of targets without a version, as they cannot run the model
    target_python: Path | None = None  # the interpreter in whose environment the targets' checks run
    external_data: bool = False  # whether the weights get a file of their own, even below 2 GB
    advise: bool = False  # whether to say which channels-first flag would remove transposes
    explain: bool = False  # whether to say why each transpose stays
    precision: Precision | None = None  # None for float32
    allows_float32_for_float64: bool = False  # `--precision float32`, for ops that have no float64 kernel
    fits_int32: Sequence[str] = ()  # int64 inputs of the file whose values the user declares to fit 32 bits
    plot: Path | None = None  # where to draw the error by layer

    def __post_init__(self) -> None:
        if self.opset not in OPSETS:
            raise UsageError(
                f"opset {self.opset!r} is not supported: choose from {OPSETS[0]} to {OPSETS[-1]}"
            )
        if self.max_rank is not None and self.max_rank < 1:
            raise UsageError(f"--max-rank {self.max_rank} allows no tensor: choose 1 or more")

    def leaving_out(self, releases: frozenset[str]) -> "Options":
        """Return these options with more releases, each as "NAME:VERSION", that the file need not run in."""
        return replace(self, releases_left_out=self.releases_left_out | releases)

    @property
    def is_opset_settled(self) -> bool:
        """Whether the user or the model asks for this opset, so that no target may lower it."""
        return self.is_opset_given or bool(self.opset_raised_for)

    @property
    def notes(self) -> list[str]:
        """What the summary should tell of these options: targets that do nothing, and a raised opset."""
        notes = [
            f"--target {target} has no effect: the result is standard ONNX"
            for target in self.targets
            if target in IDLE_TARGETS
        ]
        if self.opset_raised_for and self.opset > DEFAULT_OPSET:
            raised = f"raised from {DEFAULT_OPSET} to {self.opset}"
            notes.append(f"the opset was {raised} for {self.opset_raised_for}")
        return notes


@dataclass(frozen=True)
class Verification:
    """How a file is checked against its source. With `--no-verify`, None stands in its place."""

    sample_inputs: SampleInputs | None = None  # the user's data, in the place of generated samples
    rtol: float | None = None  # Without these two, the tolerances suit the element type.
    atol: float | None = None
    op_libraries: Sequence[str] = ()  # shared libraries that TensorFlow loads, for custom ops
    is_required: bool = False  # whether "not verified" fails the run
    test_data: Path | None = None  # the folder in which to write samples and the source's outputs


class Progress(Protocol):
    """A function that is told of each stage as it begins, and in a long one of the share that is done."""

    def __call__(self, stage: str, share: float | None = None, /) -> object: ...


def no_progress(stage: str, share: float | None = None, /) -> None:
    """The `Progress` of a caller that shows none."""
