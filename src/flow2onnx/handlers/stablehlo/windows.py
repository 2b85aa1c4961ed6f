"""reduce_window: a pool, a running total, or else the windows gathered and reduced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flow2onnx.builder import Builder
from flow2onnx.handlers.stablehlo.bodies import applied
from flow2onnx.handlers.stablehlo.common import Shapes, constants, flipped
from flow2onnx.handlers.stablehlo.reductions import folded, from_initial, neutral, plain_combiner, reduced
from flow2onnx.handlers.stablehlo.shapes import padded
from flow2onnx.handlers.tensorflow.arrays.indices import known, scalars
from flow2onnx.handlers.tensorflow.math.cumulative import running
from flow2onnx.ir import Value, dims
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import is_float
from flow2onnx.rewrite.patterns import inverse
from flow2onnx.translate.registry import tf_op
from flow2onnx.translate.values import Function


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis. Sizes and pads may be computed from the shapes."""

    size: Value
    stride: int
    low: Value
    high: Value
    dilation: int = 1
    gap: int = 0  # between the elements of the operand

    @property
    def is_still(self) -> bool:
        return (known(self.size), self.stride, known(self.low), known(self.high), self.gap) == (1, 1, 0, 0, 0)

    @property
    def extent(self) -> Value:
        return (self.size - 1) * self.dilation + 1

    def is_same_padding(self, length: Dim) -> bool:
        """Whether the pads are those of ONNX's SAME_UPPER, at every length."""
        extent, pads = known(self.extent), (known(self.low), known(self.high))
        if not isinstance(extent, int) or extent < self.stride or self.dilation > 1:
            return False
        total = ((length + self.stride - 1) // self.stride - 1) * self.stride + extent - length
        return any(pads == (each // 2, each - each // 2) for each in (total, dims.maximum(total, 0)))


def pad_pairs(
    b: Builder, padding: Value | Sequence[int] | Sequence[Sequence[int]], count: int
) -> list[list[Value]]:
    """The amounts before and after each of `count` axes. An attribute that is left out means none."""
    if isinstance(padding, Value):
        flat = scalars(b, b.reshape(padding, [-1]), 2 * count)
    else:
        flat = constants(b, np.ravel(padding).tolist() or [0] * 2 * count)
    return [flat[2 * axis : 2 * axis + 2] for axis in range(count)]


def with_pads(b: Builder, x: Value, slides: Sequence[Slide], fill: Value) -> Value:
    """`slides` are those of the last axes."""
    none = constants(b, [0] * (x.rank - len(slides)))
    lows, highs = [slide.low for slide in slides], [slide.high for slide in slides]
    return padded(b, x, fill, none + lows, none + highs, none + constants(b, [slide.gap for slide in slides]))


def padding_attributes(x: Value, slides: Sequence[Slide], *, is_pool: bool) -> dict[str, object] | None:
    """For a convolution or a pool of `x`, which has its channels first. None if it takes a Pad."""
    amounts = [known(slide.low) for slide in slides] + [known(slide.high) for slide in slides]
    if any(slide.gap for slide in slides):
        return None
    if all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        # No window of a pool may lie in the padding alone.
        fits = (
            all(amount < slide.size.item() for amount, slide in zip(amounts, [*slides] * 2))
            if is_pool
            else True
        )
        return {"pads": amounts} if fits else None
    is_same = all(slide.is_same_padding(length) for slide, length in zip(slides, x.shape[2:]))
    return {"auto_pad": "SAME_UPPER"} if is_same else None


@tf_op("stablehlo.reduce_window")
def reduce_window(
    b: Builder,
    *inputs: Value,
    body: Function,
    window_dimensions: Sequence[int] = (),
    window_strides: Sequence[int] = (),
    base_dilations: Sequence[int] = (),
    window_dilations: Sequence[int] = (),
    padding: Sequence[Sequence[int]] = (),
) -> list[Value]:
    slides = _slides(
        b, constants(b, window_dimensions), window_strides, base_dilations, window_dilations, padding
    )
    return _slid(b, inputs, slides, body)


@tf_op("custom_call.stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(
    b: Builder, *inputs: Value, body: Function, output_shapes: Shapes = ()
) -> list[Value]:
    *tensors, sizes, strides, base_dilations, window_dilations, padding = inputs
    fixed = (each.ints("a stride or a dilation") for each in (strides, base_dilations, window_dilations))
    slides = _slides(b, scalars(b, sizes, tensors[0].rank), next(fixed), next(fixed), next(fixed), padding)
    results = _slid(b, tensors, slides, body)
    return [b.assume(result, output_shapes[0]) for result in results] if output_shapes else results


def _slides(
    b: Builder,
    sizes: Sequence[Value],
    strides: Sequence[int],
    base_dilations: Sequence[int],
    dilations: Sequence[int],
    padding: Value | Sequence[int] | Sequence[Sequence[int]],
) -> list[Slide]:
    ones = [1] * len(sizes)
    columns = (
        sizes,
        strides or ones,
        pad_pairs(b, padding, len(sizes)),
        dilations or ones,
        base_dilations or ones,
    )
    return [
        Slide(size, stride, low, high, rate, base - 1)
        for size, stride, (low, high), rate, base in zip(*columns)
    ]


def _slid(b: Builder, inputs: Sequence[Value], slides: Sequence[Slide], body: Function) -> list[Value]:
    operands, initials = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    x, moving = operands[0], [axis for axis, slide in enumerate(slides) if not slide.is_still]
    combiner = plain_combiner(body, x.dtype)
    if len(operands) == 1 and len(moving) == 1:
        if total := _running_total(b, x, initials[0], moving[0], slides[moving[0]], body):
            return [total]
    if combiner is None:
        windows = [with_pads(b, each, slides, initial) for each, initial in zip(operands, initials)]
        for axis in reversed(moving):
            windows = [_windows(b, each, axis, slides[axis]) for each in windows]
        return folded(b, body, windows, initials, [axis + 1 + i for i, axis in enumerate(moving)])
    result = _pool(b, combiner, x, slides, moving)
    if result is None:
        result = with_pads(b, x, slides, b.const(neutral(combiner, x.dtype), x.dtype))
        for axis in moving:
            result = reduced(b, combiner, _windows(b, result, axis, slides[axis]), [axis + 1])
    return [from_initial(b, combiner, result, initials[0])]


def _windows(b: Builder, x: Value, axis: int, slide: Slide) -> Value:
    """The axis becomes two: the windows, and the elements of each."""
    starts = b.op("Range", 0, b.dim(x, axis) - slide.extent + 1, slide.stride)
    return b.gather(x, b.unsqueeze(starts, [1]) + b.range(slide.size) * slide.dilation, axis)


def _running_total(
    b: Builder, x: Value, initial: Value, axis: int, slide: Slide, body: Function
) -> Value | None:
    """JAX writes cumsum and its kin as a window of the whole axis, padded on one side."""
    length, pads = x.shape[axis], (known(slide.low), known(slide.high))
    is_plain = (known(slide.size), slide.stride, slide.dilation, slide.gap) == (length, 1, 1, 0)
    if not is_plain or pads not in ((length - 1, 0), (0, length - 1)) or not initial.is_const:
        return None
    backward = [axis] if pads[0] == 0 else []
    if plain_combiner(body, x.dtype) == "add":
        return from_initial(b, "add", b.op("CumSum", x, axis, reverse=len(backward) or None), initial)

    def combine(earlier: Value, later: Value) -> Value:
        return applied(b, body, [later, earlier] if backward else [earlier, later])[0]

    totals = running(b, flipped(b, x, backward), axis, combine, initial.item())
    return b.assume(flipped(b, b.slice(totals, [1], [b.dim(totals, axis)], [axis]), backward), x.shape)


def _pool(b: Builder, combiner: str, x: Value, slides: Sequence[Slide], moving: list[int]) -> Value | None:
    if combiner not in ("add", "maximum") or not is_float(x.dtype) or x.dtype.itemsize > 4 or not moving:
        return None
    if not all(slide.size.is_const and (slide.dilation == 1 or combiner == "maximum") for slide in slides):
        return None
    # The batch and the channels are the first axis and the last, or the first two, or new ones.
    rank = x.rank
    planes = next(([0, other] for other in (rank - 1, 1) if rank > 2 and not {0, other} & set(moving)), [])
    spatial = [axis for axis in range(rank) if axis not in planes]
    if len(spatial) > 3:
        return None
    added = [] if planes else [0, 1]
    x, slides = b.unsqueeze(b.transpose(x, planes + spatial), added), [slides[axis] for axis in spatial]
    pads = padding_attributes(x, slides, is_pool=True)
    if pads is None:
        x = with_pads(b, x, slides, b.const(neutral(combiner, x.dtype), x.dtype))
    sizes, dilations = [slide.size.item() for slide in slides], [slide.dilation for slide in slides]
    attrs = {"kernel_shape": sizes, "strides": [slide.stride for slide in slides], **(pads or {})}
    if combiner == "maximum":
        y = b.ops("MaxPool", 1, x, dilations=dilations if max(dilations) > 1 else None, **attrs)[0]  # type: ignore[arg-type]
    else:
        y = b.op("AveragePool", x, count_include_pad=1, **attrs)  # type: ignore[arg-type]
    y = b.transpose(b.squeeze(y, added), inverse(planes + spatial))
    return y if combiner == "maximum" else y * math.prod(sizes)
