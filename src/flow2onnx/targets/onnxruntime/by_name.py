"""What `--target onnxruntime` and `--target onnxruntime:VERSION` add to the default target.

The default target writes the standard forms that run in the most releases. Here, attention with a soft cap
keeps its plain ops, which are faster. If onnxruntime is the only target, and has no version or the newest,
the file may also use its own ops (`own_ops.py`) and the forms that it runs fastest (`fast_forms/`). With an
older version, a model that needs a later release is refused, and the rules of `older_edge_values.py` work
around kernels that mishandle NaN, infinity or an empty axis.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from flow2onnx.builder import Builder
from flow2onnx.builder.schemas import Schema
from flow2onnx.ir import Model
from flow2onnx.ir.dtypes import FLOAT16, DType, is_narrow
from flow2onnx.ir.graph import Origin
from flow2onnx.optimizer.preferred_forms import PreferredForms
from flow2onnx.rewrite import Rules
from flow2onnx.runtimes.versions import numbers_of
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.attention.plain import plain_ops_where
from flow2onnx.targets.limits import Gap, Limit
from flow2onnx.targets.onnxruntime.block_kernels import BlockKernels
from flow2onnx.targets.onnxruntime.fast_forms import write_fast_forms
from flow2onnx.targets.onnxruntime.group_query_attention import write_group_query_attention
from flow2onnx.targets.onnxruntime.kernels import first_release
from flow2onnx.targets.onnxruntime.known_releases import NEWEST, RELEASES, Release
from flow2onnx.targets.onnxruntime.missing_kernels import missing_kernels
from flow2onnx.targets.onnxruntime.needed_release import needs_of
from flow2onnx.targets.onnxruntime.older_edge_values import up_to_1_18, up_to_1_20, up_to_1_23
from flow2onnx.targets.onnxruntime.older_faults import avoid_older_faults
from flow2onnx.targets.onnxruntime.older_kernels import older_kernels
from flow2onnx.targets.releases import Releases
from flow2onnx.targets.target import Passes, StepForm, Target

_WITH_OWN_OPS = Target(
    "onnxruntime",
    block_forms=BlockKernels(),
    # Opset 23 has RMSNormalization and RotaryEmbedding, and runs wherever GroupQueryAttention takes a bias.
    step_form=StepForm(opset=23, gives_all_logits=False),
    passes=Passes(PreferredForms(attention=(write_group_query_attention,)), last_edits=(write_fast_forms,)),
)
_EDGE_RULES = {"1.18": up_to_1_18, "1.20": up_to_1_20, "1.23": up_to_1_23}
# On a CPU, the Attention kernel takes eight times as long with a soft cap as without one.
_EVERY_RELEASE = Target("onnxruntime", passes=Passes(plain_ops_where(lambda layer: bool(layer.softcap))))
# Up to 1.23, it takes hundreds of times as long in float16.
_WITHOUT_FLOAT16_ATTENTION = plain_ops_where(lambda layer: layer.q.dtype == FLOAT16)


@dataclass(frozen=True)
class _OlderRelease(Limit):
    """Refuses the nodes that need a later release than this one."""

    release: Release

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        """Rule out a narrow type, such as int4, whose kernel came later. Other types are worked around."""
        if dtype is None or not is_narrow(dtype):
            return True
        needed = first_release(schema, schema.input_type(0), dtype)
        return needed is None or numbers_of(needed) <= numbers_of(self.release.version)

    def model_gaps(self, model: Model, allowances: Allowances) -> Iterator[tuple[Origin, Gap]]:
        for node in model.graph.walk():
            for needed, what in dict.fromkeys(needs_of(node, model.opset)):
                if numbers_of(needed) > numbers_of(self.release.version):
                    origin = Origin(node.origin.name or node.output.name, node.origin.op or node.op)
                    reason = f"onnxruntime {self.release.version} cannot run {what}"
                    yield origin, Gap(reason, f"pass --target onnxruntime:{needed}")

    def fit_imported_file(self, b: Builder) -> None:
        """Give an imported ONNX file the workarounds for older releases, and an IR version that loads.

        A converted model gets these workarounds from the default target.
        """
        if b.model.is_imported:
            Rules(avoid_older_faults, older_kernels, missing_kernels)(b)
            if (b.model.ir_version or 0) > self.release.last_ir_version:
                b.model.ir_version = None  # the encoder then takes the one that goes with the opset


def _target_of(release: Release) -> Target:
    """Return what one release adds to the default target.

    `missing_kernels` runs with the release's rules, since they may make a node whose type has no kernel.
    """
    if release.version == NEWEST:
        return Target(release.version, when_alone=_WITH_OWN_OPS)
    passes = Passes(
        _WITHOUT_FLOAT16_ATTENTION, before_rules=(Rules(_EDGE_RULES[release.version], missing_kernels),)
    )
    return Target(release.version, passes=passes, max_opset=release.last_opset)


def _target_as_oldest(release: Release) -> Target:
    """Return what a release adds if it is the oldest that must run the file. Later ones then run it too."""
    older = _OlderRelease(release)
    return Target(release.version, limits=(older,), passes=Passes(before_rules=(older.fit_imported_file,)))


ONNXRUNTIME_RELEASES = Releases(
    "onnxruntime",
    common=_EVERY_RELEASE,
    releases=[_target_of(release) for release in RELEASES],
    without_version=replace(_EVERY_RELEASE, when_alone=_WITH_OWN_OPS),
    if_oldest={release.version: _target_as_oldest(release) for release in RELEASES[:-1]},
)
