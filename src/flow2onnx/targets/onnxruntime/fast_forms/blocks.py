"""Which images onnxruntime keeps in its blocked layout, which it calls NCHWc.

There, channels are stored in blocks, and convolutions run fastest. Before an op that has no kernel for that
layout, onnxruntime *reorders* the image into the plain one, and before the next convolution it reorders it
back. It decides all this as it loads the file.
"""

from flow2onnx.ir import Node, Value
from flow2onnx.ir.dims import Dim
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.rewrite.patterns import constant_parameters, ranks_known

BLOCK = 16  # the channels in a block with AVX-512. With AVX2 there are 8, of which this is a multiple
CONV_STEP = 4  # a blocked convolution takes any multiple of this many channels, and pads its last block
# These stay in the blocked layout if they follow a convolution.
ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish")


def is_image(value: Value) -> bool:
    """Tell whether `value` is a float32 tensor of four dims with a fixed number of channels."""
    shape = value.known_shape
    return value.dtype == FLOAT32 and shape is not None and len(shape) == 4 and _is_count(shape[1])


def _is_count(dim: Dim) -> bool:
    return isinstance(dim, int) and dim > 0


def channels_of(image: Value) -> int:
    """Return the number of channels of a value that `is_image`."""
    count = image.shape[1]
    assert isinstance(count, int)
    return count


def is_float_conv(node: Node) -> bool:
    """Tell whether `node` is a 2-D convolution whose weights are float32 constants."""
    if node.op != "Conv" or node.domain or not ranks_known(node):
        return False
    return is_image(node[0]) and is_image(node.output) and constant_parameters(node)


def is_dense(conv: Node) -> bool:
    """Tell whether each filter of a convolution reads all channels."""
    return bool(conv.attrs.get("group", 1) == 1)


def is_depthwise(conv: Node) -> bool:
    """Tell whether a convolution has several channels, and one filter for each."""
    return not is_dense(conv) and conv.attrs["group"] == conv[0].shape[1] == conv.output.shape[1]


def is_blocked_conv(node: Node | None) -> bool:
    """Tell whether `node` is a convolution that gives its result in the blocked layout."""
    if node is None or not is_float_conv(node):
        return False
    channels = channels_of(node[0])
    if is_dense(node):
        return channels < BLOCK or channels % CONV_STEP == 0
    return is_depthwise(node) and channels % CONV_STEP == 0


def comes_blocked(value: Value) -> bool:
    """Tell whether `value` is the result of a blocked convolution, or of an activation after one."""
    if product := value.made_by("Mul"):  # Swish and HardSwish, spelled as x * Sigmoid(x)
        for x, gate in (product.operands, product.operands[::-1]):
            if (sigmoid := gate.made_by("Sigmoid", "HardSigmoid")) and sigmoid[0] is x:
                return is_blocked_conv(x.node)
    activation = value.made_by(*ACTIVATIONS)
    return is_blocked_conv((activation[0] if activation else value).node)
