"""The table of flags. The command line makes its parsers from it, and `flow2onnx.export` its keywords.

So a new flag is one row here, and one line in `building.py` that gives its value a meaning.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from flow2onnx.options import DEFAULT_MIN_SNR, DEFAULT_OPSET, FLOAT32, OPSETS, TEXT_GENERATION


class Kind(Enum):
    """How a flag takes its value on the command line."""

    ON = auto()  # It takes none, and makes its keyword True.
    OFF = auto()  # It is spelled --no-KEYWORD, and makes its keyword False.
    VALUE = auto()
    LIST = auto()  # Its items have commas between them. If the flag is repeated, the lists are joined.
    REPEATED = auto()  # Its items may hold commas themselves, so the flag is given once for each.


class Flag(NamedTuple):
    """One flag, and the keyword that stands for it in a request."""

    keyword: str
    kind: Kind
    metavar: str  # what `--help` shows for its value
    help: str
    parse: Callable[[str], object] = str  # for a `Kind.VALUE`
    spellings: Sequence[str] = ()  # if they do not follow from the keyword

    @property
    def names(self) -> Sequence[str]:
        """The words by which the flag is given, such as `--max-rank`."""
        prefix = "--no-" if self.kind is Kind.OFF else "--"
        return self.spellings or [prefix + self.keyword.replace("_", "-")]


_OPSETS = f"{OPSETS[0]} to {OPSETS[-1]}"
_TARGETS = "onnxruntime, tensorrt, openvino, opencv, tract, web, or a device"
_DEFAULT_BUDGETS = f"default: {min(DEFAULT_MIN_SNR.values()):g} to {max(DEFAULT_MIN_SNR.values()):g}"

# fmt: off
READING = (
    Flag("task", Kind.VALUE, "NAME", f"{TEXT_GENERATION}: a folder for onnxruntime-genai, with a cache"),
    Flag("tag", Kind.LIST, "TAGS", "of a SavedModel's graph (default: serve)"),
    Flag("signature_def", Kind.REPEATED, "NAME", "default: serving_default; a,b or all for a file each"),
    Flag("concrete_function", Kind.VALUE, "N", "a SavedModel's Nth __call__, for a signature", int),
    Flag("inputs", Kind.LIST, "NAMES", "the tensors to feed; x[batch,-1,3] sets a shape, with dynamic dims"),
    Flag("outputs", Kind.LIST, "NAMES", "the tensors to compute"),
    Flag("ignore_default", Kind.LIST, "NAMES", "PlaceholderWithDefault nodes that become inputs"),
    Flag("use_default", Kind.LIST, "NAMES", "PlaceholderWithDefault nodes that keep their default"),
    Flag("dequantize", Kind.ON, "", "make a quantized TFLite model plain float"),
    Flag("output_keys", Kind.ON, "", "name a Keras model's outputs by their dict keys, not their layers"),
    Flag("image_converter", Kind.ON, "", "put a KerasHub preset's resizing and scaling into the file"),
    Flag("plugin", Kind.LIST, "MODULE", "a module or .py file with handlers or Keras layers"),
    Flag("trust_code", Kind.ON, "", "run code from a Keras file, such as that of a Lambda"),
    Flag("load_op_libraries", Kind.LIST, "FILES", "libraries of custom ops for TensorFlow to load"),
)
LAYOUT = (
    Flag("inputs_as_nchw", Kind.LIST, "NAMES", "inputs that the file takes channels-first"),
    Flag("outputs_as_nchw", Kind.LIST, "NAMES", "outputs that it gives channels-first"),
)
INTERFACE = (
    *LAYOUT,
    Flag("rename_inputs", Kind.LIST, "NAMES", "its names for the inputs, in order, or as OLD=NEW"),
    Flag("rename_outputs", Kind.LIST, "NAMES", "its names for the outputs, in order, or as OLD=NEW"),
    Flag("use_graph_names", Kind.ON, "", "call them after their tensors, not after the signature"),
    Flag("input_types", Kind.LIST, "NAME=TYPE", "the element types of inputs, such as ids=int64,image=uint8"),
    Flag("output_types", Kind.LIST, "NAME=TYPE", "the element types of outputs"),
    Flag("constants", Kind.REPEATED, "NAME=VALUE", "fix an input, as in training=false", str, ["--constant"]),
    Flag("decoded_inputs", Kind.ON, "", "take features, pixels or sound in place of their encoding"),
)
RESULT = (
    Flag("opset", Kind.VALUE, "N", f"{_OPSETS} (default: {DEFAULT_OPSET}, or as needed)", int),
    Flag("target", Kind.LIST, "NAME[:VERSION]", _TARGETS),
    Flag("target_python", Kind.VALUE, "PATH", "the Python whose environment has the target's runtime"),
    Flag("max_rank", Kind.VALUE, "N", "leave no tensor with more than N dims", int),
    Flag("fits_int32", Kind.LIST, "NAMES", "int64 inputs whose values fit 32 bits, for a 32-bit target"),
    Flag("large_model", Kind.ON, "", "keep the weights in a file of their own, even below 2 GB"),
    Flag("metadata", Kind.REPEATED, "KEY=VALUE", "store a text in the file; KEY=@FILE takes it from a file"),
)
PRECISION = (
    Flag("precision", Kind.VALUE, "NAME", f"{', '.join(DEFAULT_MIN_SNR)}; or {FLOAT32}, for float64 ops"),
    Flag("min_snr", Kind.VALUE, "DB", f"the least ratio of signal to error ({_DEFAULT_BUDGETS})", float),
    Flag("plot", Kind.VALUE, "FILE", "draw the error by layer, or what auto tried, as .svg or .png", Path),
)
MISSING_OPS = (
    Flag("custom_ops", Kind.LIST, "OP[:DOMAIN]", "ops to keep as they are, for your runtime"),
    Flag("extra_opset", Kind.LIST, "DOMAIN:N", "their domains' versions; ai.onnx.contrib:1 allows text ops"),
    Flag("continue_on_error", Kind.ON, "", "keep every op that has no handler"),
)
DEBUGGING = (
    Flag("optimize", Kind.OFF, "", "write the handlers' raw output"),
    Flag("output_frozen_graph", Kind.VALUE, "FILE", "also write what was read as a GraphDef", Path),
)
COMPARISON = (
    Flag("require_verified", Kind.ON, "", 'fail on "not verified"'),
    Flag("sample_inputs", Kind.VALUE, "PATH", "inputs to try: .npz, .npy, a folder of them, or text", Path),
    Flag("rtol", Kind.VALUE, "X", "the relative tolerance", float),
    Flag("atol", Kind.VALUE, "X", "the absolute tolerance", float),
    Flag("test_data", Kind.VALUE, "FOLDER", "write inputs and the source's outputs, for tests", Path),
)
BUDGET = Flag("min_snr", Kind.VALUE, "DB", "an error budget in place of the tolerances, as for int8", float)
VERIFICATION = (Flag("verify", Kind.OFF, "", "only check that the file loads"), *COMPARISON)
REPORT = Flag("report", Kind.VALUE, "FILE", "write the summary as JSON too; - is standard output", Path)
# fmt: on

# The flags of a conversion, under the headings that `--help` gives them.
CONVERSION = {
    "reading the model": READING,
    "the file's inputs and outputs": INTERFACE,
    "the file": RESULT,
    "a smaller file": PRECISION,
    "ops that ONNX lacks": MISSING_OPS,
    "verification": VERIFICATION,
    "debugging": DEBUGGING,
}
# The flags that choose or change the inputs and outputs, or that need them to be the source's.
_OF_ONE_CALL = ("inputs", "outputs", "image_converter", "test_data", "output_frozen_graph")
NOT_FOR_TEXT_GENERATION = (
    *INTERFACE,
    *(flag for group in CONVERSION.values() for flag in group if flag.keyword in _OF_ONE_CALL),
)
