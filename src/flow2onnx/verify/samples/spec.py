"""The records that describe a model's inputs to the sampler, and the samples that it makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.runtimes import Arrays
from flow2onnx.source.graph import QuantizationParameters, SourceNode

Shapes = tuple[tuple[int, ...], ...]  # a shape for each input of a model, in the order of the inputs


class Role(Enum):
    """One thing that the graph does with an input. An input may have any number of roles."""

    # These ask for values of a certain form.
    SHAPE = auto()  # It is the new shape of a Reshape.
    PAD_AMOUNTS = auto()  # It tells how much to pad or to crop.
    ROW_SPLITS = auto()  # It divides a ragged tensor into rows.
    SORTED = auto()  # It must ascend, as segment ids do.
    KEEP_MASK = auto()  # It masks scores, and 1 keeps a position: scores + (1 - x) * -1e9.
    DROP_MASK = auto()  # It masks scores, and 1 drops a position: scores + x * -1e9.
    BOXES = auto()  # It holds the boxes of a non-max suppression.
    SETS_SIZES = auto()  # It is a single float from which sizes or a number of iterations are computed.
    SPEED = auto()  # It is such a float, and divides lengths that the model predicts, as those of phonemes.

    # These make some values likelier than others.
    FRACTIONS = auto()  # It lies between 0 and 1, as scores and normalized coordinates do.
    PIXELS = auto()  # It is divided by about 255, or has a mean of about 128 subtracted.
    DIVISOR = auto()  # Something is divided by it.
    SENTENCES = auto()  # It is text that is split into words.
    TOKENIZED = auto()  # It is text that may reach an op of TensorFlow Text.
    NUMERALS = auto()  # It is text that is parsed as a number.
    CAST_TO_INTEGER = auto()
    CAST_TO_NUMBER = auto()  # It is cast to anything but an integer, which nearly always means to a float.
    SIZE = auto()  # It is an operand that sets the size of a result, as in Range, Fill or Tile.

    # These ask for further samples, with special values or sizes.
    THRESHOLD = auto()  # Computed values are compared with it.
    IDS = auto()  # It is hashed, looked up or taken modulo a number, so that all of its bits matter.
    IMAGE = auto()  # It is convolved, cropped or resized.
    RESIZED = auto()
    SUMMED = auto()
    ROUNDED_SIZE = auto()  # A float that is computed from its shape is rounded to a whole number.
    DIMS_COMPARED = auto()  # Two dims are compared, as in `height > width`.
    ZEROS_MATTER = auto()  # Its zeros reach an op that treats zero apart, perhaps behind an epsilon.
    DIVIDES_BY_ZERO = auto()  # They reach a division, a logarithm or the like, with no epsilon in between.
    SHOWS_NAN = auto()  # The NaN or infinity that this makes has the same effect in every runtime.


class Threshold(NamedTuple):
    """A value of an input at which a comparison in the graph changes its outcome."""

    value: float
    # True if the input itself is compared. No arithmetic can then round it, so even an element that
    # equals the threshold must fall the same way in the source and the file.
    is_exact: bool


class ComparedSize(NamedTuple):
    """A constant that the graph compares a dim with, as in `tf.shape(x)[1] > 512`."""

    axis: int | None  # The input's axis, if it is known which one is compared.
    size: int
    is_of_input: bool  # False if the dim belongs to a tensor that is computed from the input.
    is_total: bool = False  # True if the number of all elements is compared, and no single dim.


@dataclass
class Hint:
    """All that the source graph tells about the values and sizes that one input is meant to have."""

    roles: set[Role] = field(default_factory=set)
    index_limit: int | None = None  # The input indexes a table that has so many rows.
    keys: list[Any] = field(default_factory=list)  # The input is looked up among these.
    thresholds: list[Threshold] = field(default_factory=list)
    special_values: list[float] = field(default_factory=list)  # NaN and infinities, if it is tested for them.
    compared_sizes: list[ComparedSize] = field(default_factory=list)
    sparse_ops: list[SourceNode] = field(default_factory=list)  # It is a part of a sparse operand of these.
    sparse_sizes: list[int] = field(default_factory=list)  # The dims of the constant operands of those ops.


@dataclass(frozen=True)
class InputSpec:
    """One input that a sample must fill.

    A dim of `shape` that is no integer is dynamic, and dynamic dims of the same name have the same size.
    The shape is None if not even the rank is known.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Sequence[int | str | None] | None
    hint: Hint = field(default_factory=Hint)
    is_sequence: bool = False  # An ONNX sequence, which is fed as a list of such tensors.
    # Set if the source takes this input as quantized integers, and the file as floats.
    quantization: QuantizationParameters | None = None

    @property
    def rank(self) -> int:
        """The number of axes, which is given as 0 if it is unknown."""
        return len(self.shape or ())

    @property
    def has_dynamic_dims(self) -> bool:
        return self.shape is None or not all(isinstance(dim, int) for dim in self.shape)

    def is_dynamic(self, axis: int) -> bool:
        return self.shape is None or not isinstance(self.shape[axis], int)

    def has_role(self, *roles: Role) -> bool:
        """Tell whether the input has at least one of these roles."""
        return not self.hint.roles.isdisjoint(roles)


class Sample(NamedTuple):
    """A feed, and the outputs that the source computes for it."""

    feed: Arrays
    expected: Arrays

    @property
    def size(self) -> int:
        return feed_size(self.feed)

    @property
    def nbytes(self) -> int:
        """About how much memory the sample takes."""
        values = [*self.feed.values(), *self.expected.values()]
        arrays = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return sum(np.asarray(array).nbytes for array in arrays)


def feed_size(feed: Arrays) -> int:
    """Count the elements of a feed, as a measure of what a run on it costs. Sequences are left out."""
    return sum(array.size for array in feed.values() if not isinstance(array, list))
