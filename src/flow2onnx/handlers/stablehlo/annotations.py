"""Ops that only guide a compiler and so translate to nothing, and the StableHLO ops that are always refused.

Each refusal says why ONNX cannot express the op, and how to export the model without it.
"""

from typing import Any, NoReturn

from flow2onnx.builder import Builder
from flow2onnx.errors import Flow2OnnxError, UnsupportedError
from flow2onnx.translate.registry import refuse, tf_op
from flow2onnx.translate.values import Item


@tf_op("custom_call.Sharding", "custom_call.LayoutConstraint", "custom_call.annotate_device_placement")
@tf_op("custom_call.xla.sdy.FuncResultSharding", "custom_call.MoveToHost", "custom_call.MoveToDevice")
@tf_op("XlaSharding")
def placement(b: Builder, x: Item, **_: Any) -> Item:
    """Return `x`. These ops say on which device or in which memory layout it lies, and keep its values."""
    return x


@tf_op("XlaOptimizationBarrier")
def barrier(b: Builder, items: list[Item]) -> list[Item]:
    """Return the inputs. The op only keeps XLA from moving computations across it."""
    return items


@tf_op("XlaCallModule")
def unread_module(
    b: Builder, items: list[Item], *, refusal: Flow2OnnxError | None = None, **_: Any
) -> NoReturn:
    """Raise the error that kept the reader from reading this op's StableHLO module.

    The reader replaces each XlaCallModule that it can read with a call. It leaves any other in the graph,
    with the error as `refusal`, so that the conversion fails only if an output needs the op.
    """
    raise refusal or UnsupportedError("its module was not read")


def _in_stablehlo(ops: str) -> str:
    """Put "stablehlo." before each of these names, which are separated by spaces."""
    return " ".join(f"stablehlo.{op}" for op in ops.split())


refuse(
    _in_stablehlo(
        "all_gather all_reduce all_to_all collective_broadcast collective_permute partition_id reduce_scatter"
        " replica_id"
    )
    + " sdy.manual_computation custom_call.SPMDFullToShardShape custom_call.SPMDShardToFullShape",
    "an ONNX model runs on one device; export the function without shard_map and pmap",
)
refuse(
    _in_stablehlo("infeed recv"),
    "an ONNX model is fed by its caller alone; make that value an argument of the function",
)
refuse(
    "stablehlo.batch_norm_grad",
    "it computes a gradient; export the function that predicts, not the one that trains",
)
refuse(
    _in_stablehlo("rng rng_bit_generator") + " custom_call.stablehlo.dynamic_rng_bit_generator",
    "each compiler draws other numbers for it; use JAX's default keys (threefry), which convert exactly",
)
