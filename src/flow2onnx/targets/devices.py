"""Devices that cannot be probed: a limit on the rank, and warnings from their documentation.

NNAPI and Core ML are as onnxruntime's execution providers list them, Core ML as an ML Program. Ethos-N
is as Arm's driver stack lists it. An op that a device lacks runs on the CPU, so none is a reason to refuse.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from flow2onnx.ir import Node
from flow2onnx.targets.target import Gap, Target
from flow2onnx.targets.traits import traits_of

_POOLS = "AveragePool MaxPool GlobalAveragePool GlobalMaxPool"
_QUANTIZERS = "QuantizeLinear DequantizeLinear"


@dataclass(frozen=True)
class _Documentation:
    device: str
    ops: str
    excluded: Mapping[str, tuple[str, ...]]  # for some of the ops, how the traits begin that it lacks

    def warnings(self, node: Node) -> Iterator[Gap]:
        if node.op not in self.ops.split():
            yield self.warning(node.op)
        for ops, beginnings in self.excluded.items():
            if node.op in ops.split():
                for trait in sorted(traits_of(node)):
                    if trait.startswith(beginnings):
                        yield self.warning(f"{node.op} with {trait}")

    def warning(self, what: str) -> Gap:
        return Gap(f"by its documentation, {self.device} lacks {what}; not run here")


_NNAPI = _Documentation(
    "NNAPI",
    f"{_POOLS} {_QUANTIZERS} Abs Add BatchNormalization Cast Clip Concat Conv DepthToSpace Div Elu Exp "
    "Flatten Floor Gather Gemm Identity LRN Log MatMul Max Min Mul Neg PRelu Pad Pow QLinearConv "
    "QLinearMatMul Relu Reshape Resize Sigmoid Sin Slice Softmax Sqrt Squeeze Sub Tanh Transpose Unsqueeze",
    {
        f"{_POOLS} Conv Resize": ("1-D", "3-D", "weights", "bias"),
        _QUANTIZERS: ("scale", "zero_point"),
        "DepthToSpace Pad": ("mode=", "pads", "fill", "negative pads"),
        "Squeeze Unsqueeze": ("axes",),
    },
)
_COREML = _Documentation(
    "Core ML",
    f"{_POOLS} Add ArgMax Cast Ceil Clip Concat Conv ConvTranspose Cos DepthToSpace Div Elu Erf Exp GatherND "
    "Gelu Gemm GridSample GroupNormalization HardSigmoid Identity InstanceNormalization LayerNormalization "
    "LeakyRelu MatMul Max Mul PRelu Pow Range Reciprocal ReduceMax ReduceMean ReduceSum Relu Reshape Resize "
    "Round Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze",
    {
        _POOLS: ("1-D", "3-D"),
        "Conv": ("3-D", "bias"),
        "ConvTranspose": ("weights", "bias", "auto_pad=SAME", "output_"),
        "GatherND": ("batch_dims",),
        "Slice Split": ("bounds from", "axes", "steps from", "sizes"),
    },
)
_ETHOS_N = _Documentation(
    "Ethos-N",
    f"{_QUANTIZERS} Add AveragePool Clip Concat Conv ConvTranspose DepthToSpace Flatten Gemm "
    "GlobalAveragePool Identity LeakyRelu MatMul MaxPool Mul ReduceMean Relu Reshape Resize Sigmoid "
    "SpaceToDepth Split Squeeze Transpose Unsqueeze",
    {"AveragePool Conv ConvTranspose MaxPool Resize": ("1-D", "3-D", "dilations")},
)


def _ethos_n_convolution(node: Node) -> Iterator[Gap]:
    if node.op not in ("Conv", "ConvTranspose") or node[1].static_shape is None:
        return
    if not node[0].made_by("DequantizeLinear"):
        yield _ETHOS_N.warning("convolutions that are not quantized to 8 bits")
    if not set(node[1].static_shape[2:]) <= {1, 2, 3, 5, 7, 9}:
        yield _ETHOS_N.warning("kernels of a size other than 1, 2, 3, 5, 7 and 9")
    if set(node.attrs.get("strides", [1])) not in ({1}, {2}):
        yield _ETHOS_N.warning("strides other than 1 or 2 along both axes")


NNAPI = Target("nnapi", max_rank=4, warnings=(_NNAPI.warnings,))
COREML = Target("coreml", max_rank=5, warnings=(_COREML.warnings,))
ETHOS_N = Target("ethos-n", max_rank=4, warnings=(_ETHOS_N.warnings, _ethos_n_convolution))
