"""Refuses the models that onnxruntime runs, but that onnxruntime-web cannot load on any provider.

Its JavaScript API takes and returns only tensors, and has fewer element types. It is built without the ops of
onnxruntime-extensions, and WebAssembly has 4 GiB of memory.
"""

from collections.abc import Iterator

from flow2onnx.builder import Builder
from flow2onnx.builder.constants import byte_size
from flow2onnx.ir import Model, Value
from flow2onnx.ir.dtypes import UNKNOWN
from flow2onnx.ir.graph import Origin
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.limits import Gap, Limit

_RUNTIME = "onnxruntime-web"
_EXTENSIONS_DOMAIN = "ai.onnx.contrib"
_TENSOR_TYPES = frozenset(
    "bool float16 float32 float64 int8 int16 int32 int64 object uint8 uint16 uint32 uint64".split()
)
_MEMORY = 2**32
# A file is copied into that memory, and its weights are copied again as it is parsed. External data is not.
_SAFE_WITHIN_FILE = 2**30
_LARGEST_FILE = 2**31  # weights beyond this become external data without a flag


class Loadable(Limit):
    """Refuses a model that onnxruntime-web cannot load. No rule can close these gaps."""

    can_refuse = False  # it refuses only whole models, and never a node that a pass adds

    def model_gaps(self, model: Model, allowances: Allowances) -> Iterator[tuple[Origin, Gap]]:
        """Yield the gaps of the model's inputs and outputs, of its ops, and of its size."""
        for x in model.graph.inputs:
            yield from _gaps_of_port(Origin(x.name, "input"), x, "--input-types")
        for name, y in zip(model.output_names, model.graph.outputs):
            yield from _gaps_of_port(Origin(name, "output"), y, "--output-types")
        for node in model.graph.walk():
            if node.domain == _EXTENSIONS_DOMAIN:
                reason = f"{_RUNTIME} is built without {node.op} and the other ops of onnxruntime-extensions"
                way_out = "do this step in JavaScript, and start the model after it with --inputs"
                yield Origin(node.origin.name or node.op, node.origin.op or node.op), Gap(reason, way_out)
        if (size := _weight_bytes(model)) >= _MEMORY:
            reason = f"the weights take {size / 2**30:.1f} GiB, and WebAssembly has a memory of 4 GiB"
            yield Origin(model.name, "model"), Gap(reason, "store them in fewer bits with --precision")


def _gaps_of_port(origin: Origin, value: Value, flag: str) -> Iterator[tuple[Origin, Gap]]:
    """Yield a gap if JavaScript cannot hold this input or output. `flag` is the option that retypes it."""
    if value.dtype is UNKNOWN and value.type_proto:
        yield origin, Gap(f"{_RUNTIME} takes and gives only tensors", "export the model with a tensor there")
    elif value.dtype is not UNKNOWN and value.dtype.name not in _TENSOR_TYPES:
        reason = f"{_RUNTIME} has no tensors of type {value.dtype.name}"
        yield origin, Gap(reason, f"choose another type with {flag}")


def _weight_bytes(model: Model) -> int:
    """Return about how many bytes the model's constants take."""
    constants = {value for node in model.graph.walk() for value in node.operands if value.is_const}
    return sum(map(byte_size, constants))


def note_large_weights(b: Builder) -> None:
    """Advise external data for weights that fit into one ONNX file, but may not load from there."""
    if _SAFE_WITHIN_FILE < _weight_bytes(b.model) < _LARGEST_FILE:
        b.note(f"{_RUNTIME} is sure to load weights of over 1 GiB only as external data, from --large-model")
