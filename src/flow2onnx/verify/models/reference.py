"""The reference: the source as something to run, with what a comparison must know about it.

`describe_source` makes a `Reference` from the source graph alone: which inputs a sample needs, how exactly
the results must agree, and how much a run may cost. `runtimes.start` then loads the original in a child
process, and fills in `name`, `run` and whatever else depends on the runtime.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import psutil

from flow2onnx.ir.dtypes import is_narrow, wide_array, wide_type
from flow2onnx.options import Progress, no_progress
from flow2onnx.readers.graphdef.original import TracedOriginal
from flow2onnx.readers.signatures import default_attributes
from flow2onnx.readers.stablehlo import with_stablehlo
from flow2onnx.runtimes import Array, Arrays, QuantizedArray, Run
from flow2onnx.runtimes.child_process import Limits
from flow2onnx.runtimes.errors import RunError
from flow2onnx.runtimes.memory import MemoryBudget
from flow2onnx.runtimes.tensorflow import PLAIN_KERNELS
from flow2onnx.source.calls import LOOPS
from flow2onnx.source.decoded.inputs import Decoding, find_decoding
from flow2onnx.source.graph import DType, Ref, SourceModel, SourceNode, State, Variable
from flow2onnx.source.inlining import Inlined, inline
from flow2onnx.source.passes import possible_states
from flow2onnx.translate.registry import handler_for
from flow2onnx.verify.samples.composites import with_valid_composites
from flow2onnx.verify.samples.hints import find_hints
from flow2onnx.verify.samples.hints.stablehlo_view import in_tensorflow_terms
from flow2onnx.verify.samples.spec import InputSpec
from flow2onnx.verify.tolerances import BFLOAT16, FULL, HALF, QUANTIZED, Tolerance

# These three count elements. A large model gets fewer samples, and a light one gets larger samples too.
LARGE_WEIGHTS = 2**20
_LIGHT_WEIGHTS = 2**17
_LARGE_INPUTS = 2**15
# The CPU time for one run of a generated sample.
_SHORT_SECONDS = 30.0
_LONG_SECONDS = 600.0  # for a large model
_LEAST_LOOP_SECONDS = 6.0  # for a model with a loop, which gets one second more for each of these:
_NODES_PER_SECOND = 100
_WEIGHTS_PER_SECOND = 2**16
_INPUT_ELEMENTS_PER_SECOND = 2**10
# The memory for one run, in bytes.
_LEAST_MEMORY = 2**28
_BYTES_PER_INPUT = 2**11  # for the activations that follow from one element of an input
_MOST_OF_THE_MACHINE = 0.8  # the share of all its memory
_CONVERTER_BYTES = 2**27  # what our own process holds beside the weights
_FRAMEWORK_BYTES = 2**29 - 2**27  # and what TensorFlow and Keras add to that, once they are imported
# The ops of a loop: in a source graph, in a graph of TensorFlow 1, and in ONNX.
_LOOPS = frozenset({*LOOPS, "NextIteration", "Loop"})


@dataclass
class Reference:
    """The source that a file is compared with, whichever runtime runs it."""

    # The source graph with its calls inlined. It is there to be looked into, and need not be able to run.
    graph: Inlined
    specs: Sequence[InputSpec]  # the inputs that a sample must have
    tolerance: Tolerance
    op_libraries: Sequence[str] = ()  # of custom ops, for TensorFlow to load
    has_user_inputs: bool = False  # whether the samples are the user's own, and not generated
    is_private: bool = False  # whether any sample may be the user's data, which no message may quote
    states: Sequence[State] = ()  # all that the source keeps from call to call; the file may need only some
    decoding: Decoding | None = None  # what the source's string inputs hold, if the file takes them decoded
    # Functions that each make a drawn feed valid in some way, such as the indices of a sparse input.
    repairs: list[Callable[[Arrays], Arrays]] = field(default_factory=list)
    # The nodes of `graph`, and those inside its StableHLO modules. They tell how much a run may cost.
    all_nodes: Collection[SourceNode] = ()
    progress: Progress = no_progress  # is told of each step of the check that may take seconds

    # The rest is set when the runtime is started.
    name: str = ""  # of the runtime
    runs_in_tensorflow: bool = False  # if so, TensorFlow can also run a changed copy of `graph`
    run: Run = field(init=False)
    caveat: str = ""  # why even a match does not verify the file
    notes: list[str] = field(default_factory=list)  # what a match leaves unchecked
    # If the file takes decoded inputs, this gives the tensors that the original is fed for a sample.
    encode: Callable[[Arrays], dict[Ref, Array]] | None = None
    decode: Callable[[Arrays], Arrays] | None = None  # And this makes a sample of a request to the original.
    # If the runtime can show them, this gives the quantized tensors that the source computes for a sample.
    quantized_tensors: Callable[[Arrays], dict[str, QuantizedArray]] | None = None

    def source_feed(self, feed: Arrays) -> Arrays:
        """Turn a sample, which is what the file takes, into what the source takes.

        That has the inputs which the user has fixed too, and the source's own element types. Raises
        `RunError` for an integer that the source's type cannot hold, since the source has no result there.
        """
        model = self.graph.model
        retyped = [given for given in model.inputs if given.file_dtype or is_narrow(given.dtype)]
        casts = {given.name: _cast(feed[given.name], given.dtype) for given in retyped if given.name in feed}
        return feed | casts | model.constants

    def with_file_types(self, outputs: Arrays) -> Arrays:
        """Give the source's outputs the element types that the file gives: wide ones, or the user's."""
        outputs = {name: wide_array(array) for name, array in outputs.items()}
        dtypes = self.graph.model.output_dtypes
        return outputs | {name: _cast(outputs[name], dtypes[name]) for name in dtypes if name in outputs}

    @cached_property
    def state_outputs(self) -> set[str]:
        """The names of the outputs that hold the next value of a state."""
        return {state.next_name for state in self.states}

    @property
    def written_variables(self) -> list[Variable]:
        """The variables of TensorFlow among the states."""
        return [state.variable for state in self.states if state.variable]

    @cached_property
    def weights(self) -> int:
        """How many elements the constants and variables of `graph` have."""
        values = (node.attrs.get("value") for node in self.graph.model.nodes.values())
        return sum(value.size for value in values if isinstance(value, np.ndarray))

    @cached_property
    def least_input(self) -> int:
        """How many elements the smallest sample has, in which every dynamic dim is 1."""
        shapes = (spec.shape or () for spec in self.specs)
        return sum(math.prod(dim for dim in shape if isinstance(dim, int)) for shape in shapes)

    @property
    def is_large(self) -> bool:
        """Whether each run is costly, because the model has many weights or inputs of a large fixed size."""
        return self.weights > LARGE_WEIGHTS or self.least_input > _LARGE_INPUTS

    @property
    def is_light(self) -> bool:
        """Whether the model is so small that a run on a photo or a long sequence costs little.

        Little means no more time than TensorFlow takes to load.
        """
        return self.weights <= _LIGHT_WEIGHTS and not self.is_large

    @property
    def limits(self) -> Limits:
        """Return the limits of one run.

        The user's own samples may take most of the machine's memory. A generated sample is dropped if it
        passes the `memory_budget`, or takes too long. Neither depends on what else the machine is doing.
        A model whose inputs have a large fixed size gets the memory for one run in any case, since there
        is no smaller sample to check it on.
        """
        most = _MOST_OF_THE_MACHINE * psutil.virtual_memory().total
        if self.has_user_inputs:
            return Limits(memory=most)
        memory = max(_LEAST_MEMORY, _BYTES_PER_INPUT * self.least_input)
        return Limits(self._cpu_seconds, min(memory, most), is_cpu_time=True)

    @cached_property
    def _cpu_seconds(self) -> float:
        """Return the time for one run of a generated sample.

        Only a loop can run forever, and it may do so on several samples. So a model with a loop gets a
        closer estimate, from its nodes, weights and inputs.
        """
        most = _LONG_SECONDS if self.is_large else _SHORT_SECONDS
        if not any(node.op in _LOOPS for node in self.all_nodes):
            return most
        estimate = (
            _LEAST_LOOP_SECONDS
            + len(self.all_nodes) / _NODES_PER_SECOND
            + self.weights / _WEIGHTS_PER_SECOND
            + self.least_input / _INPUT_ELEMENTS_PER_SECOND
        )
        return min(estimate, most)

    def memory_budget(self) -> MemoryBudget:
        """Make the budget for all processes of a check of this source."""
        values = (node.attrs.get("value") for node in self.all_nodes)
        arrays = {id(value): value for value in values if isinstance(value, np.ndarray)}
        weight_bytes = sum(array.nbytes for array in arrays.values())
        held = _CONVERTER_BYTES + weight_bytes
        if self.is_keras_file:  # Keras's layers and the traced graph grow with the model, as its weights do
            held += _FRAMEWORK_BYTES + weight_bytes // 4
        return MemoryBudget(weight_bytes, held, len(self.all_nodes))

    @property
    def is_keras_file(self) -> bool:
        """Whether reading the source made this process import TensorFlow and Keras."""
        original = self.graph.model.original
        return isinstance(original, TracedOriginal) and bool(original.files)

    def environment(self, *, is_fast: bool = False) -> dict[str, str]:
        """Return the environment variables that choose TensorFlow's kernels for this source.

        The plain kernels are the rule, because oneDNN's invent a result for an image that is smaller than a
        window, where they should refuse it. With `is_fast`, TensorFlow keeps its own default. And oneDNN's
        kernels are turned on if the plain ones are wrong for some op of the source.
        """
        if self.find(_needs_onednn):
            return {"TF_ENABLE_ONEDNN_OPTS": "1"}
        return {} if is_fast else PLAIN_KERNELS

    def find(self, is_wanted: Callable[[SourceNode], bool], output: str | None = None) -> SourceNode | None:
        """Return a node that `is_wanted`, or None. With `output`, only the nodes that lead to it count."""
        nodes = self.graph.model.nodes
        names = sorted({ref.node for ref in self._upstream(output)} & nodes.keys()) if output else nodes
        return next((nodes[name] for name in names if is_wanted(nodes[name])), None)

    def depends_on_inputs(self, output: str) -> bool:
        """Tell whether an output is computed from any input that a sample feeds, so that it ought to vary."""
        fed = {spec.name for spec in self.specs}
        upstream = self._upstream(output)
        return any(given.name in fed and given.ref in upstream for given in self.graph.model.inputs)

    def _upstream(self, output: str) -> set[Ref]:
        """Return the tensors that an output is computed from.

        A result that is no output of the graph, such as an item of a sequence, gets those of all outputs.
        """
        outputs = self.graph.model.outputs
        refs = [outputs[output]] if output in outputs else outputs.values()
        return self.graph.upstream(refs)


def _cast(array: Array, dtype: DType) -> Array:
    """Cast as the file does at its boundary, where an integer that does not fit raises an error."""
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    if is_narrow(dtype):  # the file rounds or wraps such an input too
        return cast
    if dtype.kind != "f" and not np.array_equal(cast, array):
        raise RunError(f"a sample has values that {dtype} cannot hold")
    return cast


def _needs_onednn(node: SourceNode) -> bool:
    """Tell whether TensorFlow's plain kernels cannot run the op, or differ on it from those of oneDNN."""
    attrs = node.attrs
    # The plain kernels support neither channels-first data nor a dilated transposed convolution.
    is_channels_first = str(attrs.get("data_format")).startswith("NC")
    is_dilated_transpose = "BackpropInput" in node.op and max(attrs.get("dilations", [1])) > 1
    # The plain kernels put the windows of such a 3D op in other places than oneDNN's do.
    is_strided_3d = "3D" in node.op and attrs.get("padding") == "SAME" and max(attrs.get("strides", [1])) > 2
    # In this mode, the plain kernel rounds some values to the neighbouring quantization step.
    rounds_twice = node.op == "QuantizeV2" and attrs.get("mode") == "MIN_FIRST"
    return is_channels_first or is_dilated_transpose or is_strided_3d or rounds_twice


def describe_source(source: SourceModel, op_libraries: Sequence[str] = ()) -> Reference:
    """Work out from the source graph all that a check must know of it. The result cannot run yet.

    The ops inside StableHLO modules count too, for what they tell about the inputs and the precision. A
    sample has no value for an input that `--constant` has fixed, nor for a state.
    """
    graph = inline(source)
    opened = with_stablehlo(source, handler_for)  # the same model, unless it holds StableHLO
    whole = (graph if opened is source else inline(opened)).model
    view = in_tensorflow_terms(whole)
    hints = find_hints(view)
    state_inputs = {state.name for state in source.states}
    fed = [given for given in opened.inputs if given.value is None and given.name not in state_inputs]
    specs = [
        InputSpec(
            each.name,
            each.file_dtype or wide_type(each.dtype),
            each.shape,
            hints[each.name],
            each.is_sequence,
        )
        for each in fed
    ]
    reference = Reference(graph, specs, _tolerance(view), op_libraries, states=possible_states(opened))
    reference.all_nodes = whole.nodes.values()
    if source.before_decoding:
        reference.decoding = find_decoding(source.before_decoding, default_attributes)
    if source.composite_inputs:
        reference.repairs.append(partial(with_valid_composites, source.composite_inputs, specs))
    return reference


def _tolerance(source: SourceModel) -> Tolerance:
    """Return the tolerance for the lowest precision that the model computes in.

    A float16 weight that is only stored, and cast to float32 before any op uses it, does not count.
    """
    if source.quantization:
        scales = {name: each.scale for name, each in source.quantization.parameters.items()}
        return replace(QUANTIZED, scales=_input_steps(source) | scales)
    nodes = (node for node in source.nodes.values() if node.op != "Identity")
    types = {str(node.attrs.get("DstT" if node.op == "Cast" else "T")) for node in nodes}
    types |= {str(given.dtype) for given in source.inputs}
    if "bfloat16" in types:
        return BFLOAT16
    return HALF if "float16" in types else FULL


def _input_steps(source: SourceModel) -> dict[str, float]:
    """Return the quantization step of each float input that the model quantizes before anything else."""
    quantizers = (node for node in source.nodes.values() if node.op == "TfliteQuantize")
    steps = {node.inputs[0]: float(node.attrs["scale"].max()) for node in quantizers}
    return {given.name: steps[given.ref] for given in source.inputs if given.ref in steps}
