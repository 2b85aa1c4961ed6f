"""The places in the optimizer at which a target adds rules for its runtime.

Some choices depend on the runtime: which of two equal forms has the faster kernel, or which spelling it fuses
as it loads a file. The optimizer knows no runtime. But such rules have to run among its passes, so that its
clean-up follows them, and before the precision is lowered. So it asks the Builder's target for them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from flow2onnx.builder import Builder
from flow2onnx.rewrite import Rules


@dataclass(frozen=True)
class PreferredForms:
    """The rules that a target adds to the optimizer. The fields stand in the order in which they run."""

    # While the last transposes are absorbed. Arithmetic that these rules make is still folded into weights.
    before_folding: Rules = field(default_factory=Rules)
    # Once the layouts are set and all folding is done, for the choice among equal layers.
    layers: Rules = field(default_factory=Rules)
    # After that, for the places and the types of the quantizers.
    quantizers: Rules = field(default_factory=Rules)
    # Last, on a model that has `FusedAttention` nodes. Each spells those that it can, and leaves the others.
    attention: tuple[Callable[[Builder], object], ...] = ()

    def combined(self, other: PreferredForms) -> PreferredForms:
        """Return the rules of both. At each place these come first, except in spelling attention.

        The default target, which comes first in a combination, spells every layer, and would leave none.
        """
        return PreferredForms(
            before_folding=Rules(self.before_folding, other.before_folding),
            layers=Rules(self.layers, other.layers),
            quantizers=Rules(self.quantizers, other.quantizers),
            attention=other.attention + self.attention,
        )


@runtime_checkable
class _HasPreferredForms(Protocol):
    """`targets.Target` implements this. The optimizer cannot name that class, since `targets` imports it."""

    @property
    def preferred_forms(self) -> PreferredForms: ...


def preferred_forms(b: Builder) -> PreferredForms:
    """Return the rules that the Builder's target adds to the optimizer."""
    assert isinstance(b.target, _HasPreferredForms)
    return b.target.preferred_forms
