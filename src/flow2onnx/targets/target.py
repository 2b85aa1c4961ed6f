"""`Target`: what a runtime or a device cannot run, and the rules and passes that make a model fit it.

A conversion has one Target. `registry.target_for` combines it from the default target and from each one that
the user names. The Builder asks it which ops to choose, and `lower.py` applies it as the last step.

A *gap* is something about a node that a runtime cannot do, and a *limit* finds gaps (`limits.py`). A *support
table* is a limit that was measured, by running each op in the runtime. A *trait* is what may cause a gap
beside a node's op and type, such as `mode="reflect"` on a Pad (`traits/`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from flow2onnx.builder import Builder
from flow2onnx.builder.capabilities import Evaluator
from flow2onnx.builder.schemas import Schema
from flow2onnx.formulas.blocks import BlockForms
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dtypes import DType
from flow2onnx.ir.graph import Origin
from flow2onnx.optimizer.preferred_forms import PreferredForms
from flow2onnx.rewrite import Rules
from flow2onnx.rewrite.rules import Rule
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.limits import FunctionLimit, Gap, GapFinder, Limit
from flow2onnx.targets.served import Served
from flow2onnx.targets.traits import Trait

Edit: TypeAlias = Callable[[Builder], object]
# A pass that adds nodes to protect one runtime. It gets the whole target, since every other runtime in it
# has to run those nodes too.
Guard: TypeAlias = Callable[[Builder, "Target"], object]


@dataclass(frozen=True)
class Passes:
    """A target's passes, by phase. The fields stand in the order in which the phases run."""

    # Among the optimizer's passes. All the other phases are steps of `lower.py`.
    optimizing: PreferredForms = field(default_factory=PreferredForms)
    # Before the `Check` nodes, which are our run-time assertions, become standard ops. So these passes may
    # add more of them.
    input_checks: tuple[Guard, ...] = ()
    # After `shared_weights.py` has undone the folds that copied a weight. These passes put a node into an If,
    # so that it is skipped on an input that the runtime cannot take, such as an empty sequence.
    node_guards: tuple[Guard, ...] = ()
    # Rules for kernels that fall short of ONNX's definition or of the source's accuracy. An imported file is
    # spared them, since its author saw and accepted the results of those kernels.
    workarounds: Rules = field(default_factory=Rules)
    # Another target's workarounds that must not run, because this target cannot run what they make.
    skipped_workarounds: frozenset[Rule] = frozenset()
    # Just before `Target.rules`. A rewrite that must not see its own result, or that needs a view of the
    # whole graph, belongs here.
    before_rules: tuple[Edit, ...] = ()
    # After all rules and refusals, for edits that any further walk over the graph would undo.
    last_edits: tuple[Edit, ...] = ()

    def combined(self, other: Passes) -> Passes:
        """Return the passes of both. Within each phase, these come first."""
        return Passes(
            optimizing=self.optimizing.combined(other.optimizing),
            input_checks=self.input_checks + other.input_checks,
            node_guards=self.node_guards + other.node_guards,
            workarounds=Rules(self.workarounds, other.workarounds),
            skipped_workarounds=self.skipped_workarounds | other.skipped_workarounds,
            before_rules=self.before_rules + other.before_rules,
            last_edits=self.last_edits + other.last_edits,
        )

    def wanted_workarounds(self) -> Rules:
        """Return the workarounds without those that are skipped."""
        wanted = Rules()
        for op, rules in self.workarounds.by_op.items():
            wanted.by_op[op] = [rule for rule in rules if rule not in self.skipped_workarounds]
        return wanted


@dataclass(frozen=True)
class StepForm:
    """How a target wants the step of a language model, for `--task text-generation`."""

    opset: int | None = None  # the one to use unless the user names one. None is the usual default.
    gives_all_logits: bool = True  # if not, it gives those of each text's last token


@dataclass(frozen=True)
class Target:
    """A runtime or a device that a file must run in, or several of them together."""

    name: str
    # These alone decide whether a node runs. The model is refused if it has a gap that no rule removes.
    limits: tuple[Limit | GapFinder, ...] = ()
    # Limits that nobody has measured, such as those in a device's documentation. They only make a note.
    warnings: tuple[GapFinder, ...] = ()
    # The target's own rewrite rules. They come after the shared ones of `decompositions/`.
    rules: Rules = field(default_factory=Rules)
    passes: Passes = field(default_factory=Passes)
    max_rank: int | None = None  # the most dims that a tensor may have
    max_opset: int | None = None  # the last opset that it loads
    opset_gives_way: bool = False  # whether a model that is better off above `max_opset` may go there
    symmetric_int8: bool = False  # whether `--precision` must quantize to int8 with a zero point of 0
    block_forms: BlockForms | None = None  # its own ops for weights in blocks, which no other runtime has
    step_form: StepForm | None = None  # if it differs from the portable one
    when_alone: Target | None = None  # what it adds if the user names no other target, such as its own ops
    runners: tuple[str, ...] = ()  # the modules that run a file in the target's runtimes, to verify it
    evaluate: Evaluator | None = None  # computes the ops for which constant folding has no NumPy kernel
    allowances: Allowances = field(default_factory=Allowances)  # the losses that the user accepts
    notes: tuple[str, ...] = ()  # what the summary says of every file for this target
    served: tuple[Served, ...] = ()  # the releases that it stands for, of each runtime that has several
    python: Path | None = None  # the interpreter that runs the `runners`, if not our own

    @cached_property
    def all_limits(self) -> list[Limit]:
        """The limits, with each plain function wrapped as a `Limit`."""
        return [each if isinstance(each, Limit) else FunctionLimit(each) for each in self.limits]

    @property
    def can_refuse(self) -> bool:
        """Whether any of the limits can return a gap. With the default target alone, none can."""
        return any(limit.can_refuse for limit in self.all_limits)

    @property
    def is_measured(self) -> bool:
        """Whether the target includes a runtime that has a support table."""
        return any(limit.is_measured for limit in self.all_limits)

    @property
    def preferred_forms(self) -> PreferredForms:
        """The rules that the optimizer asks its Builder's target for."""
        return self.passes.optimizing

    def gaps(self, node: Node) -> list[Gap]:
        """Return all that stands in the way of running `node`. An empty list means that it runs."""
        return [gap for limit in self.all_limits for gap in limit.gaps(node)]

    def model_gaps(self, model: Model) -> Iterator[tuple[Origin, Gap]]:
        """Yield the gaps of the model as a whole, each with the place that a message should name."""
        for limit in self.all_limits:
            yield from limit.model_gaps(model, self.allowances)

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        """Tell whether a handler or a rule that has a choice of ops may choose this one, on this type.

        `Builder.supports` asks this. Unlike `allows`, it also consults limits that are no support table,
        such as the list of onnxruntime's kernels.
        """
        return all(limit.supports(schema, dtype) for limit in self.all_limits)

    def allows(self, op: str, dtype: DType | None = None, *traits: Trait) -> bool:
        """Tell whether no support table has a gap for a node of this op, type and traits.

        A decomposition asks this before it builds such a node in the place of another.
        """
        return all(limit.allows(op, dtype, traits) for limit in self.all_limits)

    def oldest_releases(self, model: Model) -> dict[str, tuple[str, ...]]:
        """Return the releases that run a lowered model, as in `Served.releases`, by the runtime's title."""
        found: dict[str, tuple[str, ...]] = {}
        for each in self.served:  # a release that the user names takes the place of the default's
            found[each.title] = each.find_releases(model) if each.find_releases else each.releases
        return {title: releases for title, releases in found.items() if releases}

    def combined(self, other: Target) -> Target:
        """Return the target that runs only what both run. It keeps our `evaluate` and the user's flags."""
        max_ranks = [rank for rank in (self.max_rank, other.max_rank) if rank]
        max_opsets = [opset for opset in (self.max_opset, other.max_opset) if opset]
        lowest = [each for each in (self, other) if each.max_opset == min(max_opsets, default=0)]
        return replace(
            self,
            name=f"{self.name}, {other.name}",
            limits=(*self.limits, *other.limits),
            warnings=(*self.warnings, *other.warnings),
            rules=Rules(self.rules, other.rules),
            passes=self.passes.combined(other.passes),
            max_rank=min(max_ranks, default=None),
            max_opset=min(max_opsets, default=None),
            opset_gives_way=bool(lowest) and all(each.opset_gives_way for each in lowest),
            symmetric_int8=self.symmetric_int8 or other.symmetric_int8,
            block_forms=self.block_forms or other.block_forms,
            step_form=self.step_form or other.step_form,
            runners=(*self.runners, *other.runners),
            notes=(*self.notes, *other.notes),
            served=(*self.served, *other.served),
        )


def target_of(b: Builder) -> Target:
    """Return the Builder's target as a `Target`. The Builder itself knows only a few of its methods."""
    assert isinstance(b.target, Target)
    return b.target


def may_narrow_float64(b: Builder) -> bool:
    """Tell whether the user allows a float64 op to be computed in float32 where no kernel takes float64."""
    return isinstance(b.target, Target) and b.target.allowances.float32_for_float64
