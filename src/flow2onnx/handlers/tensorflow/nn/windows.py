"""What the ops that slide a window share: data formats, and TensorFlow's padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flow2onnx.builder import Builder
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.ir import Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.graph import Operand

_T = TypeVar("_T")
_CHANNELS_LAST = {
    **dict.fromkeys(["NHWC", "NDHWC", "CHANNELS_LAST"], True),
    **dict.fromkeys(["NCHW", "NCDHW", "CHANNELS_FIRST"], False),
}


class Layout:
    """A `data_format`, for tensors with `rank` dims."""

    def __init__(self, b: Builder, data_format: str, rank: int) -> None:
        if data_format not in _CHANNELS_LAST:
            raise UnsupportedError(f"the data format {data_format!r} is not supported; use NHWC or NCHW")
        self.b, self.rank = b, rank
        self.channel_axis = rank - 1 if _CHANNELS_LAST[data_format] else 1
        self.spatial_axes = [axis for axis in range(1, rank) if axis != self.channel_axis]

    def to_onnx(self, x: Value) -> Value:
        return self.b.move_axis(with_rank(self.b, x, self.rank), self.channel_axis, 1)

    def from_onnx(self, y: Value) -> Value:
        return self.b.move_axis(y, 1, self.channel_axis)

    def per_channel(self, vector: Value) -> Value:
        """One number per channel, shaped to broadcast."""
        return self.b.unsqueeze(vector, range(1, self.rank - self.channel_axis))

    def spatial(self, per_axis: Sequence[_T], neutral: _T, what: str) -> list[_T]:
        """The spatial entries of an attribute. Its others must be `neutral`."""
        if len(per_axis) != self.rank:
            raise ModelError(f"its {what} {list(per_axis)} should have {self.rank} entries")
        if per_axis[0] != neutral or per_axis[self.channel_axis] != neutral:
            raise UnsupportedError(f"its {what} {list(per_axis)} reach over the batch or the channels")
        return [per_axis[axis] for axis in self.spatial_axes]

    def window(
        self,
        kernel: Sequence[Dim],
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int] = (),
        dilations: Sequence[int] = (),
    ) -> "Window":
        """The window with these spatial sizes that TensorFlow's attributes describe."""
        if padding not in ("SAME", "VALID", "EXPLICIT"):
            raise ModelError(f"its padding {padding!r} is none of SAME, VALID and EXPLICIT")
        pairs = list(zip(explicit_paddings[::2], explicit_paddings[1::2]))
        margins = self.spatial(pairs if padding == "EXPLICIT" else [(0, 0)] * self.rank, (0, 0), "paddings")
        steps = self.spatial(strides, 1, "strides")
        rates = self.spatial(dilations or [1] * self.rank, 1, "dilations")
        if min(*steps, *rates) < 1:
            raise ModelError("its strides and dilations must be positive")
        return Window(list(kernel), steps, rates, None if padding == "SAME" else margins)


def with_rank(b: Builder, x: Value, rank: int) -> Value:
    """`x`, which the op accepts with this many dims only."""
    if x.known_shape is None:
        return b.reshape(x, b.dims(x, range(rank)), zero_copies=True)
    if x.rank != rank:
        raise ModelError(f"it needs a tensor of {rank} dims, and got the shape {list(x.shape)}")
    return x


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis. Tensors are channels-first unless a method is told otherwise."""

    kernel: list[Dim]
    strides: list[int]
    dilations: list[int]
    margins: list[tuple[int, int]] | None  # None is SAME

    @property
    def extents(self) -> list[Dim]:
        return [(size - 1) * rate + 1 for size, rate in zip(self.kernel, self.dilations)]

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel if all(isinstance(size, int) for size in self.kernel) else None,
            "strides": self.strides,
            "dilations": self.dilations if max(self.dilations) > 1 else None,
        }

    def constant_pads(self, sizes: Sequence[Dim]) -> list[int] | None:
        """ONNX's `pads`, if they are the same whatever the symbolic `sizes` turn out to be."""
        if self.margins is not None:
            return [pair[side] for side in (0, 1) for pair in self.margins]
        totals = []
        for size, extent, stride in zip(sizes, self.extents, self.strides):
            total = 0 if extent == 1 else extent - stride + -size % stride
            if not isinstance(total, int):
                return None
            totals.append(max(total, 0))
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]

    def padding_attributes(self, x: Value) -> dict[str, Any] | None:
        """The attributes that make an ONNX op pad as TensorFlow does, if there are any."""
        if (pads := self.constant_pads(x.shape[2:])) is not None:
            return {"pads": pads}
        # auto_pad is not portable with a dilation, and crops where the stride exceeds the kernel.
        covers = all(isinstance(size, int) and size >= step for size, step in zip(self.kernel, self.strides))
        return {"auto_pad": "SAME_UPPER"} if covers and max(self.dilations) == 1 else None

    def pads(self, b: Builder, x: Value, first: int = 2, kernel: Value | None = None) -> tuple[Value, Value]:
        """The pads before and after the spatial axes, which start at `first`.

        `kernel` holds the window's sizes if they are not static.
        """
        count = len(self.strides)
        if (pads := self.constant_pads(x.shape[first : first + count])) is not None:
            return b.vector(pads[:count]), b.vector(pads[count:])
        sizes = b.slice(b.shape(x), [first], [first + count])
        total = b.op("Max", -sizes % self.strides + (self._reach(b, kernel) - self.strides), 0)
        return total / 2, total - total / 2

    def padded(
        self, b: Builder, x: Value, fill: "Operand | None" = None, first: int = 2, kernel: Value | None = None
    ) -> Value:
        leading, trailing = [0] * first, [0] * (x.rank - first - len(self.strides))
        before, after = self.pads(b, x, first, kernel)
        return b.pad(x, [*leading, before, *trailing], [*leading, after, *trailing], fill)

    def counts(self, b: Builder, x: Value, first: int = 2, kernel: Value | None = None) -> Value:
        """How many windows there are along each spatial axis."""
        room = b.slice(b.shape(x), [first], [first + len(self.strides)]) + self.strides
        if self.margins is None:
            return (room - 1) / self.strides
        return (room + [sum(pair) for pair in self.margins] - self._reach(b, kernel)) / self.strides

    def empty_result(self, b: Builder, x: Value, channels: Value) -> Value | None:
        """The result if the window fits nowhere, which ONNX's ops take for an error."""
        if self.margins is None or self.attributes["kernel_shape"] is None:
            return None
        rooms = [size + sum(pair) - e for size, pair, e in zip(x.shape[2:], self.margins, self.extents)]
        if not any(isinstance(room, int) and room < 0 for room in rooms):
            return None
        return b.expand(b.const(0, x.dtype), [b.dim(x, 0), channels, self.counts(b, x)])

    def _reach(self, b: Builder, kernel: Value | None) -> Value:
        return b.const(self.extents) if kernel is None else (kernel - 1) * self.dilations + 1
