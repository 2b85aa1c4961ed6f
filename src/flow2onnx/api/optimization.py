"""The optimizer, for an ONNX model from any exporter."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from flow2onnx.api.pipeline_call import (
    FilePath,
    OptimizerKeywords,
    options_of,
    outcome,
    output_file,
    settings_of,
)
from flow2onnx.errors import UsageError

if TYPE_CHECKING:
    from onnx import ModelProto


def optimize_model(model: ModelProto | FilePath, **keywords: Unpack[OptimizerKeywords]) -> ModelProto:
    """An optimized copy of a model, verified against it. Without `output_path` it holds all its weights."""
    from onnx.external_data_helper import load_external_data_for_model

    from flow2onnx.jobs import Optimization
    from flow2onnx.pipeline import run

    options, settings = options_of(keywords, OptimizerKeywords), settings_of(keywords)
    original = Path(model) if isinstance(model, str | os.PathLike) else _encoded(model)
    job = Optimization(original, options, settings)
    with output_file(keywords) as output:
        result, _ = outcome(run(job, output), keywords)
        if not keywords.get("output_path"):
            load_external_data_for_model(result, str(output.parent))
    return result


def _encoded(model: ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except EncodeError as error:
        raise UsageError("the model exceeds 2 GB: save it with external data, and pass its path") from error
