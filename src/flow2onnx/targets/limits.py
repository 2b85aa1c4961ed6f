"""Limits: the one way in which a target says what its runtime cannot run.

A `Limit` looks at a node and returns a `Gap` for each thing about it that the runtime lacks or gets wrong. A
node with a gap is offered to the rules in `decompositions/`, and refused if none of them can replace it.

Most limits are a plain function from a node to its gaps, and that is all that a plug-in needs:

    def no_erf(node):
        return [Gap("my chip has no Erf")] if node.op == "Erf" else []

A limit that knows more is a subclass of `Limit`. A `SupportTable`, for example, can also answer for a node
that is not built yet, so that a handler or a rule chooses another op in the first place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from flow2onnx.builder.schemas import Schema
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dtypes import DType
from flow2onnx.ir.graph import Origin
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.traits import Trait


class RuntimeRelease(NamedTuple):
    """One release of a runtime, or one of its editions (see `releases.py`)."""

    runtime: str  # as `--target` spells it, such as "opencv"
    version: str
    is_edition: bool = False

    def __str__(self) -> str:
        return f"{self.runtime}:{self.version}"


class Gap(NamedTuple):
    """Something about a node that a runtime cannot do."""

    reason: str  # a sentence for the user, which names the runtime
    way_out: str = ""  # what the user can do, if there is better advice than to cut the model before the node
    traits: frozenset[Trait] = frozenset()  # the node's traits that are to blame; none if the op itself is
    is_of_type: bool = False  # whether the element type is to blame, so that a cast may close the gap
    # The reason without the runtime's name. Two releases that have the same gap agree in it, or in `reason`.
    what: str = ""
    release: RuntimeRelease | None = None  # the release that has the gap, unless all of the runtime's have it


GapFinder: TypeAlias = Callable[[Node], Iterable[Gap]]


class Limit:
    """What one source of knowledge says about a runtime. A subclass overrides the methods that it can answer.

    The methods here object to nothing.
    """

    can_refuse = True  # whether it ever returns a gap, so that a node which we add might be refused
    is_measured = False  # whether it comes from probing every op, so that `allows` can be relied on

    def gaps(self, node: Node) -> Iterable[Gap]:
        """Return what the runtime cannot do about this node."""
        return ()

    def model_gaps(self, model: Model, allowances: Allowances) -> Iterable[tuple[Origin, Gap]]:
        """Return the gaps that no rule can close, such as an input's type, each with the place to name."""
        return ()

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        """Tell whether a handler or a rule that has a choice of ops may choose this one, on this type."""
        return True

    def allows(self, op: str, dtype: DType | None, traits: Iterable[Trait]) -> bool:
        """Tell whether a node of this op, type and traits passed its probes. None stands for any type."""
        return True


@dataclass(frozen=True)
class FunctionLimit(Limit):
    """A limit that was given as a plain function."""

    find_gaps: GapFinder

    def gaps(self, node: Node) -> Iterable[Gap]:
        return self.find_gaps(node)
