"""Opening a model in onnxruntime."""

from pathlib import Path
from typing import Any

from flow2onnx.targets.onnxruntime.extensions import cpu_session


def open_session(model: bytes | Path, *, optimized: bool = True, threads: int = 0) -> Any:
    """A silent CPU session. Without `optimized`, each node runs as it stands in the file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return cpu_session(onnxruntime, model, options)
