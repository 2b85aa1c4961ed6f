"""Weights that are quantized in blocks. With one block to a row, they are quantized per row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.errors import UnsupportedError
from flow2onnx.readers.tflite.tensors import Grid, Tensor


class Blocks(NamedTuple):
    rows: np.ndarray  # the integers, with one row for each block
    grid: Grid


def blocks_of(tensor: Tensor, tensors: Sequence[Tensor]) -> Blocks:
    """Blocks are runs of elements along the last axis. Scales and zero points are tensors of their own."""
    details, shape = tensor.table.quantization.details, tensor.shape
    stated = getattr(details, "blockShape", None)
    *outer, size = [details.blockSize] if stated is None or not len(stated) else stated.tolist()
    if size < 1 or not shape or details.scales < 0:
        raise ValueError(f"{tensor.name!r} has impossible blocks")
    if math.prod(outer) != 1 or shape[-1] % size:
        raise UnsupportedError(
            f"{tensor.name!r} is quantized in blocks that span rows or overhang them: "
            "quantize it in blocks that divide its last axis"
        )
    rows = tensor.array.reshape(-1, size)
    scale = tensors[details.scales].array.astype(np.float32).ravel()
    zero_point = (
        np.zeros(scale.shape) if details.zeroPoints < 0 else tensors[details.zeroPoints].array.ravel()
    )
    if not len(rows) == len(scale) == len(zero_point) or not np.isfinite(scale).all():
        raise ValueError(f"{tensor.name!r} has impossible scales or zero points")
    return Blocks(rows, Grid(scale, zero_point.astype(rows.dtype)))
