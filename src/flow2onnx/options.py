"""What a user asks for, whether on the command line or from Python. Importing this is cheap."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flow2onnx.errors import UsageError

OPSETS = range(11, 27)
DEFAULT_OPSET = 18
RANK_LIMITS = {"ethos-n": 4, "nnapi": 4, "coreml": 5}
_TF2ONNX_TARGETS = ("rs4", "rs5", "rs6", "caffe2", "tensorrt", "nhwc")


@dataclass(frozen=True)
class Source:
    """A model on disk, and the part of it to read."""

    path: Path
    format: str | None = None  # None: find it out
    tags: Sequence[str] | None = None
    signature: str | None = None
    concrete_function: int | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    ignore_default: Sequence[str] = ()
    use_default: Sequence[str] = ()
    dequantize: bool = False
    plugins: Sequence[str] = ()
    op_libraries: Sequence[str] = ()
    trust_code: bool = False  # whether code in a Keras file may run


@dataclass(frozen=True)
class Renaming:
    """New names for inputs and outputs: by their old names, or for all of them in order."""

    inputs: Mapping[str, str] | Sequence[str] = ()
    outputs: Mapping[str, str] | Sequence[str] = ()
    use_graph_names: bool = False


@dataclass(frozen=True)
class Options:
    """How a model becomes a file."""

    opset: int = DEFAULT_OPSET
    inputs_as_nchw: Sequence[str] = ()
    outputs_as_nchw: Sequence[str] = ()
    renaming: Renaming = Renaming()
    graph_name: str | None = None
    custom_ops: Mapping[str, str] = field(default_factory=dict)  # each op's domain
    domains: Mapping[str, int] = field(default_factory=dict)  # each domain's version
    keep_unsupported: bool = False
    optimize: bool = True
    max_rank: int | None = None
    targets: Sequence[str] = ()
    external_data: bool = False  # even below 2 GB
    advise: bool = False  # say which channels-first flag would remove transposes
    explain: bool = False  # say why each transpose stays

    def __post_init__(self) -> None:
        if self.opset not in OPSETS:
            raise UsageError(
                f"opset {self.opset!r} is not supported: choose from {OPSETS[0]} to {OPSETS[-1]}"
            )
        if self.max_rank is not None and self.max_rank < 1:
            raise UsageError(f"--max-rank {self.max_rank} allows no tensor: choose 1 or more")
        choices = [*RANK_LIMITS, *_TF2ONNX_TARGETS]
        if unknown := [target for target in self.targets if target not in choices]:
            raise UsageError(f"there is no target {unknown[0]!r}: choose from {', '.join(choices)}")

    @property
    def notes(self) -> list[str]:
        return [
            f"--target {target} has no effect: the result is standard ONNX"
            for target in self.targets
            if target in _TF2ONNX_TARGETS
        ]


def tolerance(value: float | str | None) -> float | None:
    if value is not None and not 0 <= float(value) < math.inf:
        raise UsageError(f"{value} is no tolerance: choose a number from 0 up")
    return None if value is None else float(value)


def output_in(given: str | None, default_name: str) -> Path:
    """The file to write. A path that ends in a slash is a folder, in which the file gets its default name."""
    if given and not given.endswith(("/", os.sep)):
        return Path(given)
    return Path(given or "", default_name)
