"""What ONNX has no form for: input pipelines, and loose parts of TensorFlow 1 control flow."""

from flow2onnx.builder import Builder
from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.translate.registry import refuse, tf_op
from flow2onnx.translate.values import Item, Outcome

_UNSTRUCTURED = "it belongs to no whole conditional or loop; put the inputs and outputs outside of those"


@tf_op("Switch", "RefSwitch")
def switch(b: Builder, x: Item, predicate: Value) -> list[Outcome]:
    if not predicate.is_const:
        raise UnsupportedError(_UNSTRUCTURED)
    never = UnsupportedError("an output depends on the side that it never takes; choose another in --outputs")
    return [never, x] if predicate.item() else [x, never]


@tf_op("Merge", "RefMerge")
def merge(b: Builder, items: list[Item]) -> tuple[Item, Value]:
    """TensorFlow's own optimizer leaves these with one input."""
    if len(items) != 1:
        raise UnsupportedError(_UNSTRUCTURED)
    return items[0], b.const(0)


refuse("Enter Exit LoopCond NextIteration", _UNSTRUCTURED)
refuse(
    "FIFOQueueV2 PaddingFIFOQueueV2 RandomShuffleQueueV2 IteratorV2 OneShotIterator"
    " QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2 IteratorGetNext",
    "an ONNX model is fed by its caller, not by a queue or an iterator; name the tensors that come out of"
    " it in --inputs, as in --inputs IteratorGetNext:0",
)
