"""Running a variant of the model in this process, at little cost: its weights are fed, not copied.

A search for a precision makes a probe for each of many variants, and reads their inner tensors. A child
process would need a copy of all the weights for each variant, and would send all those tensors back. So
this is an exception to the rule that a model runs in a child.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from flow2onnx.builder import Builder
from flow2onnx.ir.dtypes import FLOAT32
from flow2onnx.ir.names import UniqueNames
from flow2onnx.onnx_file.encoder import encode
from flow2onnx.precision.real_rounding import round_after_every_node
from flow2onnx.precision.weight_uses import matrix_behind
from flow2onnx.runtimes import Arrays
from flow2onnx.runtimes.errors import as_run_error
from flow2onnx.runtimes.onnxruntime import Runner
from flow2onnx.targets import ONNXRUNTIME, lower
from flow2onnx.targets.onnxruntime.own_ops import DOMAIN
from flow2onnx.verify.samples.private_errors import withholding_values


class Probe:
    """A model that is ready to run. The builder that it is made from cannot be used again.

    onnxruntime's optimizer is off, so each node runs as it stands: QuantizeLinear rounds, and the arithmetic
    after it is in floats. The result of each float16 node is rounded as on a GPU, whereas onnxruntime on a
    CPU would keep float32 between such nodes.
    """

    def __init__(self, b: Builder) -> None:
        _without_transposed_weights(b)
        lower(b, ONNXRUNTIME, narrows_weights=False)  # onnxruntime cannot be fed bfloat16 or int4
        round_after_every_node(b)
        model, names = b.model, UniqueNames(b.model).values
        skeleton = bytes(encode(model, "inputs"))
        with _as_run_errors():
            self._runner = Runner(skeleton, False)
        constants = {names[value]: value for value in model.graph.constants()}
        constants |= {value.name: default for value, default in model.input_defaults.items()}
        wanted = [port.name for port in self._runner.interface().inputs]
        self._weights = {name: constants[name].array() for name in wanted if name in constants}

    def run(self, feed: Arrays) -> Arrays:
        """Return the outputs for `feed`. An error does not quote the fed values, which may be private."""
        with withholding_values(feed), _as_run_errors():
            return self._runner.run(self._weights | feed)


def _without_transposed_weights(b: Builder) -> None:
    """Let each product with a transposed weight, such as a tied embedding, read that weight directly.

    MatMul(x, Transpose(weight))  ->  FusedMatMul(x, weight, transB=1)

    A `Probe` feeds the weights as inputs. onnxruntime could therefore not fold the Transpose, and would copy
    the weight on every run.
    """
    for node in list(b.model.graph.nodes):
        weight = matrix_behind(node) if node.op == "MatMul" and node[1].node else None
        if weight and weight.axis == 0 and weight.constant.dtype == FLOAT32 and node[0].rank > 1:
            node.op, node.domain, node.attrs = "FusedMatMul", DOMAIN, {"transB": 1}
            node.set_input(1, weight.constant)
            b.model.domains.setdefault(DOMAIN, 1)


@contextmanager
def _as_run_errors() -> Iterator[None]:
    """Turn what onnxruntime raises in this process into the `RunError` that a child process would give."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no other base
        raise as_run_error(error) from error
