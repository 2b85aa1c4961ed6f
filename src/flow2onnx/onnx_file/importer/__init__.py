"""Any ONNX model, rebuilt with the Builder, so that the optimizer knows as much of it as of our own."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnx

from flow2onnx.builder import Builder
from flow2onnx.builder.runtime import Runtime
from flow2onnx.builder.schemas import PRIVATE_DOMAIN
from flow2onnx.errors import ModelError, UnsupportedError
from flow2onnx.ir import Model
from flow2onnx.onnx_file.importer.graphs import GraphImporter
from flow2onnx.onnx_file.importer.old_opsets import OLDEST_OPSET
from flow2onnx.onnx_file.importer.source import OnnxSource, Source, all_nodes, fields

_CARRIED_FIELDS = "producer_name producer_version domain model_version doc_string metadata_props functions"


class Imported(NamedTuple):
    builder: Builder
    ops: dict[str, int]  # how many nodes of each type the original has, in subgraphs too
    files: list[Path]  # the model's file, and then those of its external data


def import_model(model: Source, runtime: Runtime) -> Imported:
    """A proto that is given stays as it is."""
    source = OnnxSource(model)
    proto = source.proto
    domains = {
        "" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import
    }
    opset = domains.pop("", OLDEST_OPSET if domains else 1)
    _refuse_what_cannot_be_kept(proto, opset)
    is_old = opset < OLDEST_OPSET
    carried = fields(proto, _CARRIED_FIELDS)
    for function in carried.functions:
        source.embed_external_data(function)
    result = Model(max(opset, OLDEST_OPSET), domains=domains, is_foreign=True)
    result.ir_version = max(proto.ir_version, 6) if is_old else proto.ir_version
    result.extra = carried.SerializeToString()
    b = Builder(result, runtime)
    if is_old:
        b.note(
            f"the model was upgraded from opset {opset} to {OLDEST_OPSET}, the oldest that flow2onnx writes"
        )
    GraphImporter(b, source, opset).main_graph()
    ops = Counter(node.op_type for node in all_nodes(proto.graph.node))
    return Imported(b, dict(ops.most_common()), source.files)


def _refuse_what_cannot_be_kept(proto: onnx.ModelProto, opset: int) -> None:
    if opset < 1:
        raise ModelError(f"the model declares opset {opset}, which does not exist: export it again")
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"opset {opset} is newer than the installed onnx: run `pip install -U onnx`")
    # Each of these refers to tensors or nodes that the optimizer may rename or remove.
    obstacles = {
        "training information": proto.training_info,
        "device configurations": getattr(proto, "configuration", None),  # from onnx 1.18 on
        f"local functions at opset {opset}": opset < OLDEST_OPSET and proto.functions,
        f"ops of the domain {PRIVATE_DOMAIN}": any(e.domain == PRIVATE_DOMAIN for e in proto.opset_import),
    }
    for what, is_present in obstacles.items():
        if is_present:
            raise UnsupportedError(f"the model has {what}, which cannot be kept: export it without them")
