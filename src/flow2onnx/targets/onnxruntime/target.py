"""Defines the default target. `by_name.py` has what `--target onnxruntime` adds to it.

The default, `ONNXRUNTIME`, writes standard ONNX that is right in onnxruntime and portable to other runtimes.
Every file is verified in onnxruntime, so each target that the user names is combined with the default.
"""

from flow2onnx.builder import Builder
from flow2onnx.builder.schemas import schema_at
from flow2onnx.errors import Flow2OnnxError
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.onnx_file.encoder import encode
from flow2onnx.optimizer.preferred_forms import PreferredForms
from flow2onnx.rewrite import Rules
from flow2onnx.runtimes.onnxruntime import open_session
from flow2onnx.targets.attention.plain import tidy_up, write_plain_ops
from flow2onnx.targets.lower import lower
from flow2onnx.targets.onnxruntime.blocked_layout import stay_in_blocked_layout
from flow2onnx.targets.onnxruntime.dynamic_range import exact_dynamic_range
from flow2onnx.targets.onnxruntime.empty_sequences import skip_empty_sequences
from flow2onnx.targets.onnxruntime.float64_functions import float64_functions
from flow2onnx.targets.onnxruntime.float_accuracy import accurate_floats
from flow2onnx.targets.onnxruntime.integer_arithmetic import exact_integers
from flow2onnx.targets.onnxruntime.kernels import Kernels
from flow2onnx.targets.onnxruntime.known_releases import RELEASES
from flow2onnx.targets.onnxruntime.long_sums import accurate_sums
from flow2onnx.targets.onnxruntime.missing_kernels import missing_kernels
from flow2onnx.targets.onnxruntime.needed_release import oldest_release
from flow2onnx.targets.onnxruntime.older_faults import avoid_older_faults
from flow2onnx.targets.onnxruntime.older_kernels import older_kernels
from flow2onnx.targets.onnxruntime.overflowing_division import safe_division
from flow2onnx.targets.onnxruntime.quantized_forms import choose_quantized_forms
from flow2onnx.targets.onnxruntime.random_kernels import draw_without_random_kernels
from flow2onnx.targets.onnxruntime.small_inputs import check_small_inputs
from flow2onnx.targets.onnxruntime.xla_nans import nans_as_in_xla
from flow2onnx.targets.portable_forms import spell_out_gates
from flow2onnx.targets.served import Served
from flow2onnx.targets.target import Passes, Target

RUNNER = "flow2onnx.runtimes.onnxruntime"


def _evaluate(node: Node, opset: int) -> list[Array] | None:
    """Compute a node whose inputs are constants, by running a model of that one node in onnxruntime.

    The model is lowered like any other, so the result is the one that the file would have computed. None
    means that the node cannot be folded, and stays in the graph.

    Where the op allows it, that model has an opset which every release loads. What is folded then does not
    depend on the release that is installed.
    """
    common_opset = min(opset, RELEASES[0].last_opset)
    if _same_form(node, opset, common_opset):
        opset = common_opset
    scratch = Builder(Model(opset), ONNXRUNTIME, folds=False)
    try:
        inputs = [value and scratch.const(value.array()) for value in node.inputs]
        for i, output in enumerate(scratch.ops(node.op, len(node.outputs), *inputs, **node.attrs)):
            scratch.output(output, f"y{i}")
        lower(scratch, ONNXRUNTIME)
    except Flow2OnnxError:
        return None
    if scratch.model.notes:  # it would lose precision, and only a node in the real graph tells the user so
        return None
    try:
        return list(open_session(bytes(encode(scratch.model)), optimized=False, threads=1).run(None, {}))
    except Exception:  # onnxruntime's errors share no base class
        return None


def _same_form(node: Node, opset: int, earlier_opset: int) -> bool:
    """Tell whether an earlier opset has the node's op with the same inputs and attributes."""
    schema, earlier = (schema_at(node.op, node.domain, each) for each in (opset, earlier_opset))
    if schema is None or earlier is None:
        return False
    return (schema.inputs, schema.attributes) == (earlier.inputs, earlier.attributes)


def _spell_attention(b: Builder) -> None:
    """Write attention as ONNX's op, or else in the form that onnxruntime fuses, where either fits.

    Only a model that has attention pays for the imports.
    """
    has_exact_form = False  # which no clean-up may touch
    if b.supports("Attention", FLOAT32):
        from flow2onnx.targets.attention.single_op import write_single_ops

        write_single_ops(b)
    else:
        from flow2onnx.targets.onnxruntime.fusable_attention import respell_attention

        has_exact_form = respell_attention(b)
    if write_plain_ops(b) and not has_exact_form:
        tidy_up(b)


ONNXRUNTIME = Target(
    name="onnxruntime",
    limits=(Kernels(),),
    passes=Passes(
        optimizing=PreferredForms(
            before_folding=spell_out_gates,
            layers=stay_in_blocked_layout,
            quantizers=choose_quantized_forms,
            attention=(_spell_attention,),
        ),
        input_checks=(check_small_inputs,),
        node_guards=(skip_empty_sequences,),
        workarounds=Rules(
            nans_as_in_xla,
            safe_division,
            exact_integers,
            accurate_floats,
            accurate_sums,
            exact_dynamic_range,
            float64_functions,
            draw_without_random_kernels,
            avoid_older_faults,
            older_kernels,
            missing_kernels,
        ),
    ),
    evaluate=_evaluate,
    served=(Served("onnxruntime", "onnxruntime", (), find_releases=oldest_release),),
)
