"""Each op of StableHLO that has a handler has a row against JAX."""

import runpy
import sys
from pathlib import Path

from flow2onnx.readers.stablehlo import with_stablehlo
from flow2onnx.translate.registry import handler_for
from op_lists import converted_ops

# Other names of handlers that have tests: for float64, for other kinds of placement, and in CHLO.
ALIASES = {
    *(f"custom_call.lapack_d{name}_ffi" for name in "geqrf getrf gtsv orgqr potrf syevd trsm".split()),
    *(f"custom_call.{name}" for name in ("LayoutConstraint", "MoveToDevice", "MoveToHost", "Sharding")),
    "custom_call.annotate_device_placement",
    "custom_call.xla.sdy.FuncResultSharding",
    "chlo.conj",
}


def test_every_op_has_a_row():
    """The Xla ops have rows against TensorFlow, and CHLO's broadcasting ops share one handler."""
    untested = {op for op in converted_ops() if not op.startswith(("Xla", "chlo.broadcast_"))}
    loaded = {
        getattr(module, "__file__", None): vars(module) for module in list(sys.modules.values()) if module
    }
    for path in Path(__file__).parent.glob("test_jax_*.py"):
        for row in (loaded.get(str(path)) or runpy.run_path(str(path)))["JAX_ROWS"]:
            for source in row.sources:
                functions = with_stablehlo(source, handler_for).functions.values()
                untested -= {node.op for function in functions for node in function.nodes.values()}
    assert untested <= ALIASES, untested - ALIASES
