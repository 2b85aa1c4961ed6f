"""The optimizer: a fixed sequence of passes that make the ONNX graph lean without changing its results.

It runs on a translated model or an imported ONNX file, before the precision is lowered and before the model
is lowered to its target. Nearly every pass is a set of `Rules`, which one walk over the graph applies. The
modules at this level clean up, and the packages do the rest:

- `raising/` turns the arithmetic that StableHLO spells out back into ONNX's ops;
- `fusions/` replaces patterns of several nodes with one layer, or folds nodes into a layer's weights;
- `transposes/` chooses the layouts, so that few transposes remain;
- `ranks/` brings all tensors within --max-rank.

The optimizer names no runtime. A target adds the rules for its own through `preferred_forms.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from flow2onnx.builder import Builder
from flow2onnx.errors import InternalError, UnsupportedError
from flow2onnx.formulas.attention import FUSED_ATTENTION
from flow2onnx.optimizer.clean_up import clean_up
from flow2onnx.optimizer.control_flow import simplify_control_flow
from flow2onnx.optimizer.dead_channels import drop_dead_channels
from flow2onnx.optimizer.fusions.activations import fuse_activations
from flow2onnx.optimizer.fusions.adapters import merge_adapters
from flow2onnx.optimizer.fusions.affine import fold_affine
from flow2onnx.optimizer.fusions.attention import fuse_attention
from flow2onnx.optimizer.fusions.dilation import fuse_dilated_convolutions
from flow2onnx.optimizer.fusions.integer_products import fuse_integer_products
from flow2onnx.optimizer.fusions.lookups import fold_into_lookups
from flow2onnx.optimizer.fusions.normalization import fuse_normalizations
from flow2onnx.optimizer.fusions.pads import fold_padding
from flow2onnx.optimizer.fusions.products import choose_gemm, fuse_products
from flow2onnx.optimizer.fusions.quantized_moves import move_integers
from flow2onnx.optimizer.fusions.rearrangements import fuse_rearrangements
from flow2onnx.optimizer.fusions.recurrent import fuse_recurrent_layers
from flow2onnx.optimizer.fusions.spelled_dilation import fuse_spelled_dilations
from flow2onnx.optimizer.fusions.upsampling import fuse_upsampling
from flow2onnx.optimizer.needless_work import drop_needless_work
from flow2onnx.optimizer.preferred_forms import preferred_forms
from flow2onnx.optimizer.raising import raise_spelled_out_ops
from flow2onnx.optimizer.reshapes import collapse_reshapes
from flow2onnx.optimizer.shape_arithmetic import shorten_shape_arithmetic
from flow2onnx.optimizer.squeezes import sink_squeezes
from flow2onnx.optimizer.transposes import TransposeOptimizer
from flow2onnx.optimizer.transposes.absorption import absorb_transposes
from flow2onnx.optimizer.transposes.cancellation import merge_transposes
from flow2onnx.optimizer.unused_rows import skip_unused_rows
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.block_ops import expand_block_ops


class Pass(NamedTuple):
    """One step of the optimizer, which changes the Builder's model in place."""

    name: str  # for messages, when the pass fails or is found to change the results
    run: Callable[[Builder], object]


# These two sets take part in several passes, since one rewrite often makes another possible. Where several
# rules match a node, the one that is listed first wins.
_TIDY = Rules(
    simplify_control_flow,
    merge_transposes,
    collapse_reshapes,
    clean_up,
    shorten_shape_arithmetic,
    drop_needless_work,
)
_FOLD = Rules(
    sink_squeezes,
    fold_padding,
    fold_affine,
    merge_adapters,
    choose_gemm,
    fuse_products,
    fuse_rearrangements,
    fuse_upsampling,
    _TIDY,
)
_EXPAND_BLOCK_OPS = Pass("expand block ops", expand_block_ops)
_FUSE_ATTENTION = Pass("fuse attention", fuse_attention)
_ATTENTION_RANK = 4  # fused attention works on [batch, heads, steps, features]


def _fuse_rotations(b: Builder) -> None:
    """Replace each rotary position embedding with one op, if the opset and the target have that."""
    if b.supports("RotaryEmbedding"):
        from flow2onnx.optimizer.fusions.rotary import fuse_rotations

        if fuse_rotations(b):
            _TIDY(b)


def _spell_attention(b: Builder) -> None:
    """Let the target write each `FusedAttention` in the ops that it has."""
    if any(node.op == FUSED_ATTENTION for node in b.model.graph.walk()):
        from flow2onnx.optimizer.fusions.attention.heads import simplify_heads

        simplify_heads(b)  # since the first time, a repetition of heads may have become a Resize
        for spell in preferred_forms(b).attention:
            spell(b)


def _absorb_transposes(b: Builder) -> None:
    """Absorb the transposes that are left, and fold again, since nodes that they separated are neighbours."""
    Rules(absorb_transposes, preferred_forms(b).before_folding, _FOLD)(b)


def _choose_runtime_forms(b: Builder) -> None:
    """Choose the layers that the target runs best, and simplify the tables of lookups and the kernels."""
    Rules(preferred_forms(b).layers, fold_into_lookups, drop_dead_channels, collapse_reshapes)(b)


def _choose_quantized_forms(b: Builder) -> None:
    """Place the quantizers as the target needs them, and merge the reshapes that this brings together."""
    Rules(preferred_forms(b).quantizers, collapse_reshapes)(b)


FUSE_ROTATIONS = Pass("fuse rotary embeddings", _fuse_rotations)  # a language model's step is derived next
PASSES = (
    # This comes before the clean-up, which would merge the reshapes around such a product with others.
    Pass("fuse flattened products", fuse_products),
    Pass("clean up", Rules(_TIDY, raise_spelled_out_ops)),
    Pass("move quantized integers", Rules(move_integers, _TIDY)),
    Pass("fuse normalizations and activations", Rules(fuse_normalizations, fuse_activations)),
    Pass("fuse integer products", fuse_integer_products),
    _FUSE_ATTENTION,
    FUSE_ROTATIONS,
    Pass("fuse recurrent layers", fuse_recurrent_layers),
    Pass("fuse dilated convolutions", Rules(fuse_dilated_convolutions, fuse_spelled_dilations)),
    # A SpaceToBatch or BatchToSpace that is left belongs to no dilated convolution.
    _EXPAND_BLOCK_OPS,
    Pass("fold into convolutions and products", Rules(_FOLD, skip_unused_rows)),
    Pass("choose layouts", TransposeOptimizer()),
    Pass("absorb transposes", _absorb_transposes),
    Pass("choose runtime forms", _choose_runtime_forms),
    Pass("choose quantized forms", _choose_quantized_forms),
    # This comes last, since the other passes would rewrite the exact form that it gives to attention.
    Pass("spell attention", _spell_attention),
)


def passes_for(max_rank: int | None, optimizing: bool = True) -> Sequence[Pass]:
    """Return the passes that a conversion runs. Without `optimizing`, those are only for the rank limit.

    With `max_rank`, the last pass leaves no tensor with more dims than that, or else refuses the model.
    """
    return _with_rank_limit(PASSES if optimizing else (), max_rank)


def optimize(b: Builder, passes: Sequence[Pass] = PASSES) -> None:
    """Run the passes on the model that `b` holds.

    A pass may refuse the model. Any other failure is our fault, and becomes an `InternalError` that names
    the pass.
    """
    for step in passes:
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
    """Return `passes`, followed by those that meet the rank limit if there is one.

    The block ops are expanded here too, in case `passes` does not do it, since their expansion has tensors
    of more dims than the ops themselves.
    """
    if max_rank is None:
        return passes
    from flow2onnx.optimizer.ranks import limit_rank

    if max_rank < _ATTENTION_RANK:
        passes = [step for step in passes if step is not _FUSE_ATTENTION]
    return (*passes, _EXPAND_BLOCK_OPS, Pass("limit the rank", partial(limit_rank, limit=max_rank)))
