"""The *unrounded source*: a model in bfloat16, changed to compute in float32, in its own runtime.

The file computes in float32. A deep network in bfloat16 differs from that by 10% and more, through its own
rounding alone, and a tolerance for that would let real faults pass. The unrounded source has no such noise.
So a file that is past the tolerance against its source is compared with the unrounded one instead.

It still rounds to bfloat16 where the file does (`translate/narrow_types.py`): in weights, and where a cast
feeds a step function such as a comparison. In a StableHLO module, `wide_module.py` only approximates that.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.errors import Flow2OnnxError
from flow2onnx.ir.dtypes import FLOAT32, narrow_type
from flow2onnx.readers.signatures import signature_of
from flow2onnx.readers.stablehlo.module_calls import CALL_MODULE, code_of
from flow2onnx.readers.stablehlo.original import JaxOriginal
from flow2onnx.runtimes.child_process import Child
from flow2onnx.runtimes.errors import RunError
from flow2onnx.source.calls import Frame, with_each_graph
from flow2onnx.source.graph import DType, Ref, SourceModel, SourceNode
from flow2onnx.source.original import Original
from flow2onnx.translate.narrow_types import MOVES, casts_shown_by, rounds_coarsely
from flow2onnx.verify.models.complex_outputs import with_real_outputs
from flow2onnx.verify.models.reference import Reference, describe_source
from flow2onnx.verify.models.runtimes import start
from flow2onnx.verify.tolerances import FULL

_HALF_A_STEP = 2.0**-9  # This is about the relative error of rounding a number to bfloat16.
_STORED = ("Const", "ReadVariableOp", "VariableV2")


def start_unrounded(reference: Reference, source: SourceModel, stack: ExitStack) -> Reference | None:
    """Load the unrounded source in a child process that ends with `stack`.

    Return None if it cannot be loaded, or if `--decoded-inputs` has changed the source.
    """
    if source.before_decoding:
        return None
    reference.progress("verifying: loading the source in float32")
    try:
        unrounded = _unrounded(source)
        twin = describe_source(unrounded, reference.op_libraries)
        # The file and the twin may round a constant to different bfloat16 numbers. That shifts all quantized
        # activations after it, so for such a model the spreads are measured with an error of that size.
        twin.tolerance = (
            replace(FULL, perturbation=_HALF_A_STEP) if any(map(_quantizes, twin.all_nodes)) else FULL
        )
        twin.progress = reference.progress
        twin.has_user_inputs, twin.is_private = reference.has_user_inputs, reference.is_private
        start(
            twin, unrounded, stack.enter_context(Child(environment=twin.environment(is_fast=twin.is_large)))
        )
    except (RunError, Flow2OnnxError):
        return None
    run = with_real_outputs(twin.run)
    twin.run = lambda feed: twin.with_file_types(run(twin.source_feed(feed)))
    return twin


def _quantizes(node: SourceNode) -> bool:
    """Tell whether a node rounds to whole numbers or to a float of 8 bits."""
    return node.op in ("Round", "stablehlo.round_nearest_even") or rounds_coarsely(node)


def _unrounded(source: SourceModel) -> SourceModel:
    """Return the model with float32 in place of bfloat16."""
    model = with_each_graph(source, lambda nodes: _widened_graph(nodes, source))
    functions = {
        name: replace(
            function,
            parameter_dtypes=_widened(list(function.parameter_dtypes)),
            result_dtypes=_widened(list(function.result_dtypes)),
        )
        for name, function in model.functions.items()
    }
    inputs = [replace(each, dtype=_widened(each.dtype), value=_widened(each.value)) for each in model.inputs]
    model = replace(model, functions=functions, inputs=inputs)
    if isinstance(source.original, JaxOriginal):
        variables = {name: _widened(saved) for name, saved in source.original.variables.items()}
        original = replace(source.original, exported=_widened_export(source.original), variables=variables)
        return replace(model, original=original)
    # No file holds this model, so TensorFlow can only run its graph.
    return replace(model, original=Original(format=source.original.format), runs_only_as_read=True)


def _widened_export(original: JaxOriginal) -> bytes:
    """Return a function that `jax.export` has serialized, with its module widened."""
    from jax import export

    from flow2onnx.verify.instruments.wide_module import widened_module

    data = original.exported.read_bytes() if isinstance(original.exported, Path) else original.exported
    exported = export.deserialize(bytearray(data))
    module = widened_module(exported.mlir_module_serialized)
    inputs, outputs = (
        tuple(each.update(dtype=_widened(each.dtype)) for each in declared)
        for declared in (exported.in_avals, exported.out_avals)
    )
    return bytes(
        replace(exported, mlir_module_serialized=module, in_avals=inputs, out_avals=outputs).serialize()
    )


def _is_bfloat16(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.name == "bfloat16"


def _widened(attribute: Any) -> Any:
    """Return a type, an array or a list of types with float32 for bfloat16. Anything else stays."""
    if isinstance(attribute, list):
        return list(map(_widened, attribute))
    if isinstance(attribute, np.ndarray) and _is_bfloat16(attribute.dtype):
        return attribute.astype(FLOAT32)
    return FLOAT32 if _is_bfloat16(attribute) else attribute


def _widened_graph(nodes: Mapping[str, SourceNode], source: SourceModel) -> dict[str, SourceNode]:
    """Return the nodes of the main graph or of one function in float32, with casts where the file rounds."""
    frame = Frame(nodes, source.functions)
    from_weights = _computed_from_weights(nodes)
    result: dict[str, SourceNode] = {}
    for node in nodes.values():
        added: list[SourceNode] = []
        inputs = list(node.inputs)
        for position in casts_shown_by(frame, node):
            added += _rounding(f"{node.name}/input_{position}", inputs[position])
            inputs[position] = Ref(added[-1].name)
        wide = replace(node, inputs=inputs, attrs={key: _widened(value) for key, value in node.attrs.items()})
        if node.op == CALL_MODULE:
            from flow2onnx.verify.instruments.wide_module import widened_module

            module = widened_module(code_of(node)).decode(errors="surrogateescape")
            added.append(replace(wide, attrs={**wide.attrs, "module": module}))
        elif node.op == "Bitcast":
            added += _between_casts(node)
        elif node.name in from_weights and node.op not in MOVES and _gives_one_bfloat16(node):
            before = replace(wide, name=f"{node.name}/unrounded")
            added += [before, *_rounding(node.name, Ref(before.name))]
        else:
            added.append(wide)
        result |= {each.name: each for each in added}
    return result


def _rounding(name: str, ref: Ref) -> list[SourceNode]:
    """Return the casts of a tensor to bfloat16 and back. The second has this name."""
    bfloat16 = narrow_type("bfloat16")
    narrow = _cast(f"{name}/rounded", ref, FLOAT32, bfloat16)
    return [narrow, _cast(name, Ref(narrow.name), bfloat16, FLOAT32)]


def _gives_one_bfloat16(node: SourceNode) -> bool:
    signature = signature_of(node.op)
    dtypes = signature.output_dtypes(node.attrs) if signature else []
    return len(dtypes) == 1 and _is_bfloat16(dtypes[0])


def _computed_from_weights(nodes: Mapping[str, SourceNode]) -> set[str]:
    """Return the nodes that depend on nothing but constants and variables, which a conversion folds.

    Weights in 8-bit integers do not count, since the file keeps those, and scales them without rounding.
    """
    found: set[str] = set()
    while True:
        count = len(found)
        for node in nodes.values():
            is_stored = node.op in _STORED and node.attrs.get("dtype") not in (np.int8, np.uint8)
            if is_stored or (node.inputs and all(ref.node in found for ref in node.inputs)):
                found.add(node.name)
        if len(found) == count:
            return found


def _between_casts(bitcast: SourceNode) -> Iterator[SourceNode]:
    """Yield a bit cast with its own types, and the casts that join it to the widened graph."""
    before, after = bitcast.attrs["T"], bitcast.attrs["type"]
    yield (narrow := _cast(f"{bitcast.name}/narrow", bitcast.inputs[0], _widened(before), before))
    yield (bits := replace(bitcast, name=f"{bitcast.name}/bits", inputs=[Ref(narrow.name)]))
    yield _cast(bitcast.name, Ref(bits.name), after, _widened(after))


def _cast(name: str, ref: Ref, before: DType, after: DType) -> SourceNode:
    return SourceNode(name, "Cast", [ref], {"SrcT": before, "DstT": after})
