"""The op XlaCallModule as a call of ordinary functions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flow2onnx.errors import Flow2OnnxError, ModelError, UnsupportedError
from flow2onnx.readers.source import FunctionRef, SourceFunction, SourceModel, SourceNode

CALL_MODULE = "XlaCallModule"
_LAST_VERSION = 10


def holds_module(source: SourceModel) -> bool:
    graphs = [source.nodes, *(function.nodes for function in source.functions.values())]
    return any(node.op == CALL_MODULE for nodes in graphs for node in nodes.values())


@contextmanager
def opened_module(node: SourceNode) -> Iterator[Any]:
    """The `ir.Module` of an XlaCallModule node."""
    try:
        from flow2onnx.readers.stablehlo.bytecode import opened
    except ImportError as error:
        raise UnsupportedError(
            f"it holds StableHLO, and reading that needs jaxlib ({error}): pip install 'flow2onnx[jax]'"
        ) from error
    if node.attrs.get("version", 0) > _LAST_VERSION:
        raise UnsupportedError(
            f"it has version {node.attrs['version']}, and the last that we know is {_LAST_VERSION};"
            " upgrade flow2onnx, or export with an earlier calling convention"
        )
    with opened(code_of(node)) as module:
        yield module


def code_of(node: SourceNode) -> bytes:
    code = node.attrs.get("module", "")
    return code if isinstance(code, bytes) else str(code).encode(errors="surrogateescape")


def with_stablehlo(source: SourceModel, has_handler: Callable[[str], bool]) -> SourceModel:
    """A composite stays one node if `has_handler` says so of it, and is else replaced by its decomposition.

    A node whose module cannot be read stays, with the error in its attribute `refusal`.
    """
    if not holds_module(source):
        return source
    added: dict[str, SourceFunction] = {}

    def called(node: SourceNode) -> SourceNode:
        if node.op != CALL_MODULE or "refusal" in node.attrs:
            return node
        try:
            main, functions = module_functions(node, has_handler, f"stablehlo_{len(added)}:")
        except Flow2OnnxError as error:
            return replace(node, attrs={**node.attrs, "refusal": error})
        added.update(functions)
        return replace(node, op="PartitionedCall", attrs={"f": main, "Tout": node.attrs.get("Tout", [])})

    def in_graph(nodes: Mapping[str, SourceNode]) -> dict[str, SourceNode]:
        return {name: called(node) for name, node in nodes.items()}

    nodes = in_graph(source.nodes)
    functions = {name: replace(f, nodes=in_graph(f.nodes)) for name, f in source.functions.items()}
    return replace(source, nodes=nodes, functions=functions | added)


def module_functions(
    node: SourceNode, has_handler: Callable[[str], bool], prefix: str = "", *, as_written: bool = False
) -> tuple[FunctionRef, dict[str, SourceFunction]]:
    """`as_written` keeps one node for each op of the module, so that their results can be compared."""
    with opened_module(node) as module:
        from flow2onnx.readers.stablehlo import broadcasts, functions, idioms, importer, scans

        program = importer.import_module(module, node.attrs, has_handler)
    if len(program.main.parameters) != len(node.inputs):
        raise ModelError(
            f"it gives {len(node.inputs)} arguments to a module that takes {len(program.main.parameters)}"
        )
    idioms.empty_results_as_constants(program)
    if not as_written:
        idioms.raise_idioms(program)
        scans.raise_scans(program)
        broadcasts.broadcast_implicitly(program)
    return functions.source_functions(program, prefix)
