"""Write docs/ops.md from the registry of handlers."""

from collections import defaultdict
from pathlib import Path
from typing import NoReturn

from flow2onnx.options import OPSETS
from flow2onnx.readers.signatures import signature_of
from flow2onnx.translate.registry import registered_ops

PAGE = Path(__file__).parent.parent / "docs/ops.md"
PACKAGE = "flow2onnx.handlers."
INTRODUCTION = """\
# Supported ops

flow2onnx converts these {count} TensorFlow ops for any values of their inputs, {limited} more
[on a condition](#ops-that-convert-on-a-condition), [TensorFlow 1's control flow](control-flow.md),
[TensorFlow Lite's builtins](tflite.md), and [StableHLO and XLA's ops](jax.md#the-ops).
For any other op, [write a handler](handlers.md).

A number after an op is the lowest opset at which it converts. Some attributes and element types need a
higher opset, or are refused. The error then names the op, the reason and the opset to pass.

`python tools/generate_op_table.py` writes this page.
"""

# A model that does not meet an op's condition is refused.
CONDITIONS = {
    "the axis is a constant": "Concat ConcatV2 Cumprod CumulativeLogsumexp GatherV2 QuantizedConcat"
    " ReduceJoin Reverse Roll SparseReduceMax SparseReduceMaxSparse SparseReduceSum SparseReduceSumSparse"
    " Split SplitV UniqueV2 UniqueWithCountsV2",
    "the permutation is a constant": "ConjugateTranspose Transpose",
    "the sample rate is a constant": "Mfcc",
    "the number of bits is a constant": "QuantizeAndDequantizeV3",
    "the algorithm is Philox, or the key is itself random": "StatelessRandomNormalV2 StatelessRandomUniformV2"
    " StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2 StatelessTruncatedNormalV2",
    "it is part of a whole conditional or loop, or is decided in advance": "Merge RefMerge RefSwitch Switch",
    "it reads a ragged tensor that was packed whole, or the rows of a `map_fn`": "RaggedTensorFromVariant",
    "the table is filled once, before the first call": "InitializeTable InitializeTableV2 LookupTableImportV2"
    " MutableDenseHashTableV2 MutableHashTableOfTensorsV2 MutableHashTableV2",
    "the pattern is a constant": "RegexFullMatch",
    "the pattern is a constant: plain text, or a few listed characters": "RegexReplace StaticRegexReplace",
    "the separator is a constant": "SparseCrossV2 StringSplit StringSplitV2",
    "it prints no floats": "AsString",
    "it changes the case of ASCII letters only": "StringLower StringUpper",
}

DIFFERENCES = """
## Where results may differ

| Case | What happens |
|---|---|
| A reshape with two dynamic dims, such as `[batch, height, width, 8]` to `[batch, height*width, 8]` | It gets the constant target `[0, -1, 8]`, which accelerators need. ONNX cannot infer a -1 beside a 0, so onnxruntime raises an error if `batch` is 0. Sizes that depend on data, such as a count of detections, are never treated so unless the source has the -1. |
| A reshape whose target has a -1 and a size that turns out to be 0 | The empty result may have other dims than TensorFlow's. |
| A NaN in a max pool's window, or among what is sorted | Which element wins is the runtime's choice, in TensorFlow too. |
| A convolution whose counts of channels are unknown | It is taken to have one group. With more, onnxruntime raises an error. |
| The lowest int32 or int64 divided by -1 | The quotient overflows, which ends onnxruntime's process on x86. |
| A range of diagonals that is fed | It must hold two or more. With one, the result would have a dim less, and the runtime raises an error. |
| A NaN or an infinity in the gradient that enters a resize | It spreads over its whole channel, since the gradient is two matrix products. |
| TensorFlow 1's eight-bit ops | They follow TensorFlow's own kernels. With oneDNN, which is on by default on x86 Linux, TensorFlow's `QuantizeV2` rounds some values to the next step. The sums of a convolution or a product are exact up to 2^24, and those of `QuantizedAdd` and `QuantizedBiasAdd` to 0.1%. |
| TensorFlow Lite's dynamic-range products | TensorFlow Lite rounds their inputs to 8 bits, and onnxruntime does so on another grid. Around attention the file makes it multiply in float32, so that the two errors do not add up; the weights are still stored as int8. |
| float16 | onnxruntime's CPU provider computes in float32, and may skip a rounding between two ops. |
| Random ops; the signs of singular vectors and eigenvectors; float64 that is computed in float32 | The summary says so. |

## The reference is the saved model

TensorFlow optimizes a graph before it runs it, and may then differ from eager mode in the last bit. flow2onnx follows
the graph, since that is what is served. A division by a constant becomes a product with its reciprocal, which in
`tf.image.resize_with_pad` decides whether a photo of 600 x 800, fitted into 224 x 224, loses a row and a column. Where all sizes are static,
TensorFlow and flow2onnx both divide. So with a size that only `--inputs` fixes, the result is that of eager mode.

## Complex outputs

ONNX's ops cannot compute with complex tensors. A complex output keeps its name and gets a last axis of size 2, with the
real and the imaginary part, and the summary says so. A complex input is refused.

## Long sums

onnxruntime adds float32 one by one, so the mean of a white photo would be 255.4. TensorFlow adds in a tree where the last
axis is among those summed. Such a sum, mean or norm is computed in float64 if it may have more than 8,192 terms, which
takes about 1 ms for a million of them in place of 0.3 ms (measured as below). Pools and instance norms of a single
channel, and layer norms of more than 65,536 terms, are written out for the same reason, and a large group norm becomes
an instance norm. For a target without float64, a sum over several axes is taken in two stages.

Sums over the pixels of each channel, over tokens or over a batch, and cumulative sums, stay in float32. TensorFlow adds
those one by one too. It does not where channels come first, and there it is the more accurate on large pictures.

## NaN and empty tensors

An op's result never depends on the ops around it. As in TensorFlow, a NaN spreads through `Max`, `Min` and
their segment forms, `ArgMax` and `ArgMin` pass over it, and the mean of no elements is NaN. ONNX leaves these
cases open, so each has a guard. A guard is left out only where it can change nothing: on values that come from
integers, and for a mean over a static size or over pixels that passed a convolution.

| Op | Guard | Input | Without | With |
|---|---|---|---|---|
| `Max` over the pixels | `Clip`, `ReduceSum`, `Sub` | 1 x 256 x 56 x 56 | 0.10 ms | 0.34 ms |
| `Max` over the channels | the same | 1 x 256 x 56 x 56 | 0.7 ms | 1.7 ms |
| `ArgMax` over the channels | `IsNaN`, `Where` | 1 x 21 x 256 x 256 | 4.0 ms | 7.8 ms |

Times are the least CPU time of 20 runs of the op alone, in onnxruntime 1.32 on one thread of a shared x86 machine.
"""  # noqa: E501


def op_table():
    labels, families = {}, defaultdict(list)
    limited = {op for ops in CONDITIONS.values() for op in ops.split()}
    for op, overloads in sorted(registered_ops().items()):
        handler = overloads.get(None) or min(overloads.values(), key=lambda handler: handler.name)
        if is_conversion(handler) and signature_of(op):  # the readers have ops of their own, too
            labels[op] = f"`{op}`" + f" ({handler.since})" * (handler.since > OPSETS[0])
            if op not in limited:
                families[handler.name.removeprefix(PACKAGE).split(".")[1]].append(labels[op])
    conditions = {text: [labels[op] for op in ops.split()] for text, ops in CONDITIONS.items()}
    return (
        INTRODUCTION.format(count=len(labels) - len(limited), limited=len(limited))
        + _table("Family", dict(sorted(families.items())))
        + "\n## Ops that convert on a condition\n"
        + _table("Only if", conditions)
        + DIFFERENCES
    )


def _table(heading, groups):
    rows = "".join(f"| {name} | {', '.join(ops)} |\n" for name, ops in groups.items())
    return f"\n| {heading} | Ops |\n|---|---|\n{rows}"


def is_conversion(handler):
    """A plug-in is none of ours, and some handlers only explain why their op is refused."""
    if handler.name.startswith(f"{PACKAGE}stablehlo."):  # these have their own page and tests
        return False
    function = getattr(handler.function, "func", handler.function)
    return handler.name.startswith(PACKAGE) and function.__annotations__.get("return") is not NoReturn


if __name__ == "__main__":
    PAGE.write_text(op_table(), encoding="utf-8")
