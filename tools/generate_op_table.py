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

flow2onnx converts these {count} TensorFlow ops, [TensorFlow 1's control flow](control-flow.md) and
[TensorFlow Lite's builtins](tflite.md), and [StableHLO and XLA's ops](jax.md#the-ops).
For any other op, [write a handler](handlers.md).

A number after an op is the lowest opset at which it converts. Some attributes and element types need a
higher opset, or are refused. The error then names the op, the reason and the opset to pass.

`python tools/generate_op_table.py` writes this page.
"""

DIFFERENCES = """
## Where results may differ

| Case | What happens |
|---|---|
| A reshape with two dynamic dims, such as `[batch, height, width, 8]` to `[batch, height*width, 8]` | It gets the constant target `[0, -1, 8]`, which accelerators need. ONNX cannot infer a -1 beside a 0, so onnxruntime raises an error if `batch` is 0. Sizes that depend on data, such as a count of detections, are never treated so unless the source has the -1. |
| A reshape whose target has a -1 and a size that turns out to be 0 | The empty result may have other dims than TensorFlow's. |
| A NaN in a max pool's window, or among what is sorted | Which element wins is the runtime's choice, in TensorFlow too. |
| A convolution whose counts of channels are unknown | It is taken to have one group. With more, onnxruntime raises an error. |
| The lowest int32 or int64 divided by -1 | The quotient overflows, which ends onnxruntime's process on x86. |
| float16 | onnxruntime's CPU provider computes in float32, and may skip a rounding between two ops. |
| Random ops; the signs of singular vectors and eigenvectors; float64 that is computed in float32 | The summary says so. |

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
    families = defaultdict(list)
    for op, overloads in sorted(registered_ops().items()):
        handler = overloads.get(None) or min(overloads.values(), key=lambda handler: handler.name)
        if is_conversion(handler) and signature_of(op):  # the readers have ops of their own, too
            family = handler.name.removeprefix(PACKAGE).partition(".")[0]
            families[family].append(f"`{op}`" + f" ({handler.since})" * (handler.since > OPSETS[0]))
    rows = "".join(f"| {family} | {', '.join(ops)} |\n" for family, ops in sorted(families.items()))
    introduction = INTRODUCTION.format(count=sum(map(len, families.values())))
    return f"{introduction}\n| Family | Ops |\n|---|---|\n{rows}{DIFFERENCES}"


def is_conversion(handler):
    """A plug-in is none of ours, and some handlers only explain why their op is refused."""
    if handler.name.startswith(f"{PACKAGE}stablehlo."):  # these have their own page and tests
        return False
    function = getattr(handler.function, "func", handler.function)
    return handler.name.startswith(PACKAGE) and function.__annotations__.get("return") is not NoReturn


if __name__ == "__main__":
    PAGE.write_text(op_table(), encoding="utf-8")
