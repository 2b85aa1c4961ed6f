"""The optimizer: a fixed order of passes over a model. It imports `rewrite` and `targets`, and no handler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.errors import InternalError, UnsupportedError
from flow2onnx.optimizer.clean_up import clean_up
from flow2onnx.optimizer.control_flow import simplify_control_flow
from flow2onnx.optimizer.fusions.activations import fuse_activations, spell_out_gates
from flow2onnx.optimizer.fusions.affine import fold_affine, fuse_products
from flow2onnx.optimizer.fusions.attention import fuse_attention
from flow2onnx.optimizer.fusions.dilation import fuse_dilated_convolutions
from flow2onnx.optimizer.fusions.lookups import fold_into_lookups
from flow2onnx.optimizer.fusions.normalization import fuse_normalizations
from flow2onnx.optimizer.fusions.pads import fold_padding
from flow2onnx.optimizer.fusions.quantized import choose_quantized_forms, move_integers
from flow2onnx.optimizer.fusions.rearrangements import fuse_rearrangements
from flow2onnx.optimizer.fusions.recurrent import fuse_recurrent_layers
from flow2onnx.optimizer.fusions.spelled_dilation import fuse_spelled_dilations
from flow2onnx.optimizer.needless_work import drop_needless_work
from flow2onnx.optimizer.raising import raise_spelled_out_ops
from flow2onnx.optimizer.ranks import limit_rank
from flow2onnx.optimizer.reshapes import collapse_reshapes, sink_squeezes
from flow2onnx.optimizer.runtime_forms import choose_runtime_forms
from flow2onnx.optimizer.transposes import TransposeOptimizer
from flow2onnx.optimizer.transposes.absorption import absorb_transposes
from flow2onnx.optimizer.transposes.cancellation import merge_transposes
from flow2onnx.rewrite import Rules
from flow2onnx.targets.block_ops import expand_block_ops


class Pass(NamedTuple):
    name: str
    run: Callable[[Builder], object]


_TIDY = Rules(simplify_control_flow, merge_transposes, collapse_reshapes, clean_up, drop_needless_work)
_FOLD = Rules(sink_squeezes, fold_padding, fold_affine, fuse_products, fuse_rearrangements, _TIDY)
_EXPAND_BLOCK_OPS = Pass("expand block ops", expand_block_ops)
_FUSE_ATTENTION = Pass("fuse attention", fuse_attention)

PASSES = (
    Pass("fuse flattened products", fuse_products),  # before their reshapes merge with others
    Pass("clean up", Rules(_TIDY, raise_spelled_out_ops)),
    Pass("move quantized integers", Rules(move_integers, _TIDY)),
    Pass("fuse normalizations and activations", Rules(fuse_normalizations, fuse_activations)),
    Pass("fuse recurrent layers", fuse_recurrent_layers),
    Pass("fuse dilated convolutions", Rules(fuse_dilated_convolutions, fuse_spelled_dilations)),
    _EXPAND_BLOCK_OPS,
    Pass("fold into convolutions and products", _FOLD),
    Pass("choose layouts", TransposeOptimizer()),
    Pass("absorb transposes", Rules(absorb_transposes, spell_out_gates, _FOLD)),
    Pass("choose runtime forms", Rules(choose_runtime_forms, fold_into_lookups, collapse_reshapes)),
    Pass("choose quantized forms", Rules(choose_quantized_forms, collapse_reshapes)),
    _FUSE_ATTENTION,  # last, since the others would respell it
)


def passes_for(max_rank: int | None, optimizing: bool = True) -> Sequence[Pass]:
    return _with_rank_limit(PASSES if optimizing else (), max_rank)


def optimize(b: Builder, max_rank: int | None = None, passes: Sequence[Pass] = PASSES) -> None:
    """Run the passes. With `max_rank`, leave no tensor with more dims than that, or refuse the model."""
    for step in _with_rank_limit(passes, max_rank):
        try:
            step.run(b)
        except (UnsupportedError, MemoryError):
            raise
        except Exception as error:
            raise InternalError(
                f"the optimizer pass {step.name!r} failed: {type(error).__name__}: {error};"
                " --no-optimize converts without the optimizer"
            ) from error


def _with_rank_limit(passes: Sequence[Pass], max_rank: int | None) -> Sequence[Pass]:
    if max_rank is None:
        return passes
    kept = [step for step in passes if step is not _FUSE_ATTENTION or max_rank >= 4]
    return (*kept, _EXPAND_BLOCK_OPS, Pass("limit the rank", partial(limit_rank, limit=max_rank)))
