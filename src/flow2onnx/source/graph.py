"""The source graph: a model as TensorFlow ops, in plain, read-only data.

Every reader yields a `SourceModel`, whatever its format. The passes of this package each return a changed
copy of it, and the translator then gives its nodes to the handlers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from flow2onnx.source.language_model import LanguageModel
from flow2onnx.source.original import Original

DType = np.dtype[Any]

# Element types are NumPy's. A string tensor is an object array of `str`. NumPy has no types for
# TensorFlow's handles (of variables and tables) and its variants (such as tensor lists), so these stand in.
RESOURCE = np.dtype([("resource", "u1")])
VARIANT = np.dtype([("variant", "u1")])

# None is an unknown dim, or in place of the tuple an unknown rank.
SourceShape = tuple[int | None, ...] | None
# An input's dim may also be a name that the user gave. Dims of one name are equal.
InputShape = tuple[int | str | None, ...] | None


class Ref(NamedTuple):
    """A tensor: one output of a node. If an op gives lists of tensors, each item counts as one output."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


def parse_ref(tensor: str) -> Ref:
    """Parse a tensor's name as TensorFlow spells it: `node:1`, or just `node` for the first output."""
    node, _, output = tensor.rpartition(":")
    is_index = output.isdecimal() and len(output) < 10  # TensorFlow's indices have 32 bits
    return Ref(node, int(output)) if node and is_index else Ref(tensor)


def spellings_of(name: str) -> tuple[str, str, str]:
    """Return the names that a user may mean by `name`, the likeliest first: `x` and `x:0` are one tensor."""
    return name, name.removesuffix(":0"), f"{name}:0"


@dataclass(frozen=True, slots=True)
class FunctionRef:
    """An attribute that names an entry of `SourceModel.functions`."""

    name: str


@dataclass(frozen=True, slots=True)
class SourceNode:
    """One op in the main graph or in a function.

    An attribute is an int, float, bool, str, `np.dtype`, `SourceShape`, `np.ndarray`, `FunctionRef`,
    or a list of one of these. One that is left out has its default from the op's signature.

    A constant or a variable carries its weights in the attribute `value`, as a read-only array that
    is mapped from its file where the format allows. An asset is a `Const` with the file's full path.
    """

    name: str
    op: str
    inputs: Sequence[Ref] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    controls: Sequence[str] = ()  # nodes that must run first


def constant_node(name: str, value: np.ndarray) -> SourceNode:
    return SourceNode(name, "Const", attrs={"dtype": value.dtype, "value": value})


def variable_node(name: str, value: np.ndarray) -> SourceNode:
    """Make the node of a resource variable whose saved value is `value`."""
    return SourceNode(name, "VarHandleOp", attrs={"dtype": value.dtype, "shape": value.shape, "value": value})


@dataclass(frozen=True, slots=True)
class SourceFunction:
    """A graph that a call, a branch or a loop runs. No node of `nodes` produces its parameters."""

    nodes: Mapping[str, SourceNode]
    parameters: Sequence[Ref]
    results: Sequence[Ref]
    controls: Sequence[str] = ()  # nodes that run for their effect on each call
    parameter_dtypes: Sequence[DType] = ()  # these two only serve to write a GraphDef again
    result_dtypes: Sequence[DType] = ()


@dataclass(frozen=True, slots=True)
class SourceInput:
    """A tensor that the user feeds. It may be any tensor: the graph is cut there."""

    name: str
    ref: Ref
    dtype: DType
    shape: InputShape
    # The shape that the model itself gives this input, if the user has put another in its place.
    saved_shape: InputShape = field(default=None, compare=False)
    # What the user has fixed this input at. The file then holds this constant, and has no such input.
    value: np.ndarray | None = field(default=None, compare=False)
    file_dtype: DType | None = None  # what the file takes in place of `dtype`, if the user wants another type
    is_sequence: bool = False  # whether it is a sequence of such tensors, as only an ONNX model can take

    def with_shape(self, shape: InputShape) -> "SourceInput":
        """Return this input with the shape that the user asks for, which None leaves as it is."""
        if shape is None:
            return self
        saved_shape = self.saved_shape or self.shape or (None,) * len(shape)
        return replace(self, shape=shape, saved_shape=saved_shape)


class CompositeInput(NamedTuple):
    """A sparse or ragged input of a signature, which the model takes as several plain tensors."""

    kind: str  # "sparse" or "ragged", or "composite" for any other
    parts: Mapping[str, str]  # the name of the input for each role, such as "values" or "row_splits"
    shape: SourceShape = None  # of a sparse tensor as a whole


class QuantizationParameters(NamedTuple):
    """How integers `q` of the type `dtype` stand for real numbers: `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: DType


class Quantization(NamedTuple):
    """What verification has to know of a model that has quantized weights or activations."""

    # For each input and output that is quantized as a whole, and not per channel.
    parameters: Mapping[str, QuantizationParameters]
    is_dequantized: bool = False  # whether the source graph has floats in their place, by `--dequantize`


class Variable(NamedTuple):
    """A variable of TensorFlow that the model may write."""

    nodes: Sequence[SourceNode]  # all that stand for it
    before: Ref  # its value when a call begins; unless this is fed, the saved one
    after: Ref  # its value when the call ends


class State(NamedTuple):
    """A value that lasts from one call of the model to the next.

    An ONNX file remembers nothing. So it takes the value as an optional input, and gives the new value as
    an output, which the caller feeds back.
    """

    name: str  # of that input
    next_name: str  # of that output
    # The variable for which the translator adds the two. None if the reader has made them already, so that
    # they are among the model's inputs and outputs.
    variable: Variable | None = None


class DeclaredOp(Protocol):
    """A model's description of one of its custom ops."""

    def output_dtypes(self, attrs: Mapping[str, Any]) -> list[DType]:
        """Return the dtype of each output of a node with these attributes."""


@dataclass(frozen=True, slots=True)
class SourceModel:
    """The part of a model that is to be converted: its graph, its interface, and where it came from."""

    nodes: Mapping[str, SourceNode]  # the main graph, by name
    inputs: Sequence[SourceInput]
    outputs: Mapping[str, Ref]  # by the name that the ONNX output gets
    original: Original
    functions: Mapping[str, SourceFunction] = field(default_factory=dict)
    initializers: Sequence[str] = ()  # nodes that run once before the first call, to fill lookup tables
    notes: Sequence[str] = ()  # what the summary should tell the user
    output_shapes: Mapping[str, InputShape] = field(default_factory=dict)  # as the file or the user says
    output_dtypes: Mapping[str, DType] = field(default_factory=dict)  # what the user wants the file to give
    reading_options: Mapping[str, object] = field(default_factory=dict)  # what chose this part, by keyword
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the file to store, such as labels
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)  # to write beside it, by relative path
    language_model: LanguageModel | None = None  # if it was read for `--task text-generation`

    # What the reader knows of the graph.
    graph_version: int | None = None  # of the GraphDef that it was read from, which decides what ops exist
    declared_ops: Mapping[str, DeclaredOp] = field(default_factory=dict)
    composite_inputs: Sequence[CompositeInput] = ()
    quantization: Quantization | None = None
    stored_types: Sequence[DType] = ()  # 16-bit floats in which its files hold weights that are float32 here
    has_non_tensorflow_ops: bool = False  # whether the reader may have made ops that TensorFlow cannot run
    is_one_module: bool = False  # whether the graph is one call of a StableHLO module, and its variables
    # Whether the original's own graph cannot compute this model, so that TensorFlow must run this graph in
    # its place. That is so after a cut inside a function, or where no restore op sets a variable.
    runs_only_as_read: bool = False

    # A reader may declare states, and the last pass adds one for each variable that the graph writes.
    states: Sequence[State] = ()
    state_names: Mapping[str, str] = field(default_factory=dict)  # the user's name for a variable's state
    before_decoding: "SourceModel | None" = None  # the model as it was, if `--decoded-inputs` has changed it

    @property
    def constants(self) -> dict[str, np.ndarray]:
        """The values of the inputs that the user has fixed, by name."""
        return {given.name: given.value for given in self.inputs if given.value is not None}
