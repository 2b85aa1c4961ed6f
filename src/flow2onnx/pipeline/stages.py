"""The stages of a run. Their order stands here, in `STAGES`, and nowhere else.

A *bundle* holds the graphs of one run, each as a *part*: one for a single model, or one for each signature.
Each stage takes the bundle as the one before left it. A conversion runs all the stages. Everything else runs
only some of them:

    inspection                     all that can refuse a model, without running it
    the check of an error budget   up to `name`, for the float32 graph that a finished file is measured by
    the search for a faulty pass   up to `optimize`, with only the first few passes
    the search for a precision     from `lower_to_target` to `write`, for each variant that it tries

The two searches lie in packages below this one, so they reach the stages through a `JobReplay`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from flow2onnx import optimizer, targets
from flow2onnx.builder import Builder
from flow2onnx.errors import UsageError
from flow2onnx.onnx_file.streams import digest
from flow2onnx.optimizer.boundaries import make_channels_first
from flow2onnx.options import AUTO
from flow2onnx.pipeline.bundle import Bundle, Part, SingleFile
from flow2onnx.pipeline.jobs import Job
from flow2onnx.pipeline.report import describe_layout
from flow2onnx.targets.shared_weights import store_weights_once_across
from flow2onnx.writer import Draft
from flow2onnx.writer.atomic_files import Staging

Stage = Callable[[Bundle], None]


def translate(bundle: Bundle) -> None:
    """Make each part's ONNX graph: the handlers' raw output for a source, or an ONNX file as imported."""
    bundle.progress("translating")
    for part in bundle.parts:
        part.builder = part.job.translate()


def optimize(bundle: Bundle) -> None:
    """Give the inputs and outputs the layouts that the user asked for, and run the optimizer's passes."""
    bundle.progress("optimizing")
    for part in bundle.parts:
        make_channels_first(part.builder, part.job.inputs_as_nchw, part.job.outputs_as_nchw)
        optimizer.optimize(part.builder, passes=part.passes)


def name(bundle: Bundle) -> None:
    """Give the inputs and outputs their names in the file.

    The advice on transposes is taken first, because it names flags, and those take the source's names.
    """
    for part in bundle.parts:
        part.layout = describe_layout(part.builder, part.job.options)
        part.job.apply_names(part.builder.model)


def share_weights(bundle: Bundle) -> None:
    """Make the parts store a weight that they have in common in one form, so that it is written once."""
    if len(bundle.parts) > 1:
        identify = cache(lambda weight: (weight.known_shape, digest(weight)))
        store_weights_once_across([part.builder for part in bundle.parts], identify)


def refuse_unfit_precision(bundle: Bundle) -> None:
    """Refuse a `--precision` that cannot apply to the graph, as far as that shows without running it."""
    for part in bundle.parts:
        if precision := part.job.options.precision:
            from flow2onnx.precision.stage import refuse_what_cannot_be_lowered

            if precision.name == AUTO and len(bundle.parts) > 1:
                raise UsageError(
                    "--precision auto is for one signature: let it choose for the one that matters most, and"
                    " pass the flags that it gives for all"
                )
            refuse_what_cannot_be_lowered(part.builder, part.target, precision.name)


def lower_precision(bundle: Bundle) -> None:
    """Replace each float32 graph with its smallest variant within the error budget, if there is a budget.

    This stage gives such a part its verdict too: it verifies the float32 graph, and measures the variant.
    """
    if not bundle.parts[0].job.options.precision:
        return
    from flow2onnx.precision import stage

    models = [part.job.lowering(part.builder, JobReplay(part.job), bundle.progress) for part in bundle.parts]
    for part, found in zip(bundle.parts, stage.lower_precision(models, bundle.progress)):
        lowered = part.job.settle_precision(found)
        part.builder, part.verdict, part.evidence = lowered.builder, lowered.verdict, lowered.evidence
        part.survey = lowered.survey


def finish(bundle: Bundle) -> None:
    """Let each job make its last changes, such as leaving out the logits that generating text never reads."""
    for part in bundle.parts:
        part.job.finish(part.builder)


def lower_to_target(bundle: Bundle) -> None:
    """Rewrite each graph into what its opset and its target have, or refuse it."""
    for part in bundle.parts:
        targets.lower(part.builder, part.target)


def describe(bundle: Bundle) -> None:
    """Put into each file's metadata what it was made from and how, and the user's own entries."""
    for part in bundle.parts:
        part.builder.model.metadata |= part.job.metadata()


def validate(bundle: Bundle) -> None:
    """Refuse a graph that would be no valid file, before any time is spent on writing its weights.

    A file that will be verified is not loaded in onnxruntime here, since `check` loads it anyway.
    """
    bundle.progress("writing")
    for part in bundle.parts:
        part.job.validate(part.builder)
        if not part.job.verifies_draft:
            part.loads = part.job.check_loads(part.builder.model)


def write(bundle: Bundle) -> None:
    """Write each graph as a draft, in a hidden folder beside the output."""
    for part in bundle.parts:
        part.draft = bundle.destination.write_draft(part.name, part.builder.model)


def check(bundle: Bundle) -> None:
    """Compare each draft with its source, and refuse one that onnxruntime or a target's runtime rejects.

    Where verification has loaded the draft in a runtime, it is not loaded there again. A job is closed as
    soon as its part is checked, so that only one source is in memory at a time. That is why its test
    data, which needs the source, is made here too.
    """
    for part in bundle.parts:
        with part.job as job:
            model = part.builder.model
            in_targets = job.in_target_runtimes(part.draft)
            if job.verifies_draft:
                bundle.progress("verifying")
                part.verdict = job.verify(part.draft.path, JobReplay(job), in_targets, bundle.progress)
                # Any other verdict may mean that the file did not load, or that verification never tried.
                part.loads = part.verdict.status == "verified" or job.check_loads(model)
            notes = [note for draft in in_targets for note in draft.check_loads(bundle.progress)]
            if not job.verification:  # a verdict says more than these notes
                model.notes += notes
            if part.hand_over:
                part.hand_over.write(part.draft.path, part.verdict)


def plot(bundle: Bundle) -> None:
    """Draw the error by layer, or what `--precision auto` has tried, if `--plot` asks for it."""
    for part in bundle.parts:
        if path := part.job.options.plot:
            from flow2onnx.precision.plot import write_plot

            protected = [*part.draft.stage.inputs, part.draft.stage.target]
            part.builder.model.notes += write_plot(
                path, part.survey or part.evidence, part.verdict, protected
            )


def publish(bundle: Bundle) -> None:
    """Put all the drafts in place at once. If a check has failed, they get names of their own."""
    label = bundle.failure_label()
    bundle.files = bundle.destination.publish(label)
    if label:  # an earlier file keeps the output's name, and so it keeps its tokenizer
        bundle.tokenizer = None
    if bundle.tokenizer:
        bundle.tokenizer.publish()
    for part in bundle.parts:
        if part.hand_over:
            part.test_data = part.hand_over.finish(has_failed=bool(label))


STAGES: tuple[Stage, ...] = (
    translate,
    optimize,
    name,
    share_weights,
    refuse_unfit_precision,
    lower_precision,
    finish,
    lower_to_target,
    describe,
    validate,
    write,
    check,
    plot,
    publish,
)


def run_stages(
    bundle: Bundle, first: Stage = STAGES[0], last: Stage = STAGES[-1], skip: Collection[Stage] = ()
) -> None:
    """Take the bundle through the stages from `first` to `last`, both included, but for those in `skip`."""
    for stage in STAGES[STAGES.index(first) : STAGES.index(last) + 1]:
        if stage not in skip:
            stage(bundle)


@dataclass(frozen=True)
class JobReplay:
    """Runs some of a job's stages again, on a graph of its own. It implements `verify.Replay`."""

    job: Job

    @property
    def pass_names(self) -> list[str]:
        return [each.name for each in self.job.passes]

    def after_passes(self, count: int) -> Builder:
        """Return a new graph of the job, on which only the first `count` passes of the optimizer have run."""
        part = Part(self.job, self.job.passes[:count], self.job.target)
        run_stages(Bundle([part]), last=optimize)
        return part.builder

    def write_trial(
        self,
        b: Builder,
        folder: Path,
        target: targets.Target,
        after_lowering: Callable[[Builder], object] | None = None,
        *,
        external_data: bool = False,
    ) -> Draft:
        """Lower a graph for `target`, and write it into `folder`. `b` cannot be used again.

        The file is not validated, because whoever asks for a trial is about to load it.
        """
        part = Part(self.job, self.job.passes, target)
        part.builder = b
        bundle = Bundle([part])
        bundle.destination = SingleFile(Staging(folder / "model.onnx", folder, ()), external_data)
        run_stages(bundle, first=lower_to_target, last=lower_to_target)
        if after_lowering:
            after_lowering(b)
        run_stages(bundle, first=write, last=write)
        return part.draft
