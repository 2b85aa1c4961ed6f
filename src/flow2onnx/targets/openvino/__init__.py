"""The target for Intel OpenVINO, on the CPU.

Its table shows what single nodes do. This package adds the faults that take more to see. Most of them concern
integers, and those have modules of their own.
"""

from collections.abc import Iterator

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Node, Value
from flow2onnx.ir.dtypes import INT32
from flow2onnx.ir.edits import sort_nodes
from flow2onnx.rewrite import Rules
from flow2onnx.targets.float32_only import Float32Only
from flow2onnx.targets.int32_only import IntegersIn32Bits
from flow2onnx.targets.limits import Gap
from flow2onnx.targets.onnxruntime.integer_arithmetic import exact_product, exact_sum
from flow2onnx.targets.openvino.exact_integers import compute_without_floats
from flow2onnx.targets.openvino.integer_limits import integers_in_floats
from flow2onnx.targets.openvino.lookups import lookup_rules, ties_of_nearest
from flow2onnx.targets.openvino.narrow_integers import compute_in_int32, wrap_narrowing_casts
from flow2onnx.targets.openvino.release_2024_6 import OPENVINO_2024_6
from flow2onnx.targets.openvino.release_2024_6.control_flow import guard_unread_states
from flow2onnx.targets.openvino.top_k import order_ties
from flow2onnx.targets.releases import Releases
from flow2onnx.targets.required_state import RequiredState
from flow2onnx.targets.rounded_quotients import correct_rounded_quotients
from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Passes, Target
from flow2onnx.targets.traits import Kind, Trait, describe
from flow2onnx.targets.traits.finding import has_traits

_rules = Rules()


def _reshaping_loops(node: Node) -> Iterator[Gap]:
    """Yield a gap for a Loop whose state changes shape and whose sizes also vary with the iteration.

    Each of the two traits passes its probe alone. The gradient of a loop has both.
    """
    kinds = (Kind.STATE_CHANGES_SHAPE, Kind.SIZES_VARY_BY_ITERATION)
    if node.op != "Loop":
        return
    if has_traits(node, *kinds) or (has_traits(node, Kind.SIZES_VARY_BY_ITERATION) and _cuts_a_state(node)):
        both = frozenset(map(Trait, kinds))
        yield Gap(f"OpenVINO gives wrong results for a Loop with {describe(both, ' and ')}", traits=both)


def _cuts_a_state(loop: Node) -> bool:
    """Tell whether a Loop hands on a Slice of unknown size as a state, as it does when it pops from a list.

    In an imported file, that is all that shows of a state that shrinks.
    """
    body = loop.attrs["body"]
    states = zip(body.inputs[2:], body.outputs[1:])
    return any(new.made_by("Slice") and new.known_shape != old.known_shape for old, new in states)


def _images_from_branches(node: Node) -> Iterator[Gap]:
    """Yield a gap for an If that gives an image of one channel with a dynamic shape.

    One channel is the same in every layout, so a Conv takes a view of the image, and that view goes stale.
    """
    if node.op != "If":
        return
    for y in node.outputs:
        is_dynamic_image = y.static_shape is None and len(y.known_shape or ()) > 2
        if is_dynamic_image and 1 in (y.shape[1], y.shape[-1]):
            reason = "OpenVINO gives wrong results after an If that gives an image of one channel"
            yield Gap(reason, traits=frozenset({Trait(Kind.DYNAMIC_SHAPES)}))


def _dynamic_weights(node: Node) -> Iterator[Gap]:
    """Yield a gap for a convolution whose weights have a dynamic shape."""
    if node.op in ("Conv", "ConvTranspose") and node[1].static_shape is None:
        reason = f"OpenVINO cannot run ONNX's {node.op} with weights of an open shape"
        yield Gap(reason, traits=frozenset({Trait(Kind.DYNAMIC_SHAPES)}))


@_rules.rule("LRN")
def whole_bias(b: Builder, node: Node) -> Value | None:
    """Move the bias of an LRN into a factor, since OpenVINO drops its fraction.

    LRN(x, bias, alpha)  ->  LRN(x, 1, alpha / bias) * bias ** -beta
    """
    bias, alpha = node.attrs.get("bias", 1), node.attrs.get("alpha", 1e-4)
    if bias == int(bias) or bias < 0:
        return None
    factor: float = bias ** -node.attrs.get("beta", 0.75)
    return b.op("LRN", node[0], **node.attrs_with(bias=1.0, alpha=alpha / bias)) * factor


@_rules.rule("Div")
def constant_by_reduction(b: Builder, node: Node) -> Value | None:
    """Put a Max that changes nothing between an integer reduction and a Div that divides by it.

    constant / Reduce(integers)  ->  constant / Max(Reduce(integers), the lowest int32)

    Otherwise OpenVINO fuses the Div into the reduction, and swaps its operands on the way.
    """
    if node[0].dtype.kind != "i" or not node[0].is_const or not node[1].made_by(*op_kinds.REDUCTIONS):
        return None
    lowest = max(np.iinfo(INT32).min, np.iinfo(node[0].dtype).min)
    return node[0] / b.op("Max", node[1], lowest)


@_rules.rule("Unique")
def with_inverse_in_use(b: Builder, node: Node) -> list[Value] | None:
    """Make the results of an unsorted Unique depend on its inverse indices, which OpenVINO needs to be right.

    values  ->  values[: the largest inverse index + 1], which are all of them
    """
    is_inverse_used = len(node.outputs) > 2 and node.outputs[2].consumers
    if node.attrs.get("sorted", 1) or is_inverse_used:
        return None
    with b.inside(b.graph):  # so that the Builder does not hand back `node` itself
        results = b.ops("Unique", 4, node[0], **node.attrs)
    count = b.reduce("Max", b.pad(results[2] + 1, [0], [1]), keepdims=True)
    axes = [node.attrs.get("axis", 0), 0, 0, 0]
    cut = [b.slice(result, [0], count, [axis]) for result, axis in zip(results, axes)]
    return [cut[0], cut[1], results[2], cut[3]][: len(node.outputs)]


def _compute_empty_constants(b: Builder) -> None:
    """Replace each empty constant that a graph gives, or that a Concat or a Loop reads, with an empty Slice.

    OpenVINO reads an empty constant as a scalar, whereas a Slice keeps its shape.
    """
    graph = b.model.graph
    sinks = [graph.sink, *(subgraph.sink for node in graph.walk() for subgraph in node.subgraphs)]
    consumers = [*sinks, *(node for node in graph.walk() if node.op in ("Concat", "Loop"))]
    with b.as_written():  # or the Slice would become the constant again
        for node in consumers:
            for index, value in enumerate(node.inputs):
                if value and value.is_const and value.array().size == 0:
                    shape = value.array().shape
                    not_empty = b.const(np.zeros([max(size, 1) for size in shape], value.dtype))
                    node.set_input(index, b.slice(not_empty, [0] * len(shape), shape))
    sort_nodes(graph)


_FLOAT32_ONLY = Float32Only("OpenVINO")
_STATE = RequiredState("OpenVINO")

_EVERY_RELEASE = Target(
    name="openvino",
    limits=(
        IntegersIn32Bits("OpenVINO"),
        integers_in_floats,
        _reshaping_loops,
        _images_from_branches,
        _dynamic_weights,
        ties_of_nearest,
        _FLOAT32_ONLY,
        _STATE,
    ),
    rules=Rules(_rules, lookup_rules),
    passes=Passes(
        # onnxruntime's exact sum splits numbers into words of 32 bits, and its exact product needs a loop.
        # OpenVINO multiplies exactly, and gets a sum of its own.
        skipped_workarounds=frozenset({exact_sum, exact_product}),
        before_rules=(
            _STATE.drop_defaults,
            order_ties,
            guard_unread_states,
            correct_rounded_quotients,
            compute_in_int32,
            wrap_narrowing_casts,
            compute_without_floats,
        ),
        last_edits=(_compute_empty_constants, _FLOAT32_ONLY.note_narrowing),
    ),
    runners=("flow2onnx.runtimes.openvino",),
)

OPENVINO = Releases(
    "OpenVINO",
    _EVERY_RELEASE,
    releases=[OPENVINO_2024_6, Target("2026.5", limits=(support_table("openvino-2026.5"),))],
)
