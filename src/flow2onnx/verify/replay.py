"""The interface through which the verifier has stages of a conversion run again.

To find the pass that made a graph wrong, the verifier needs the graph as it was after each pass. The pipeline
knows how to build those, but it imports the verifier, and so cannot be imported from here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from flow2onnx.builder import Builder
    from flow2onnx.targets import Target
    from flow2onnx.writer import Draft


class Replay(Protocol):
    """Runs stages of the conversion again. The searches for a faulty pass and for a precision both use it.

    The pipeline implements it, so that only the pipeline knows the order of the stages.
    """

    @property
    def pass_names(self) -> Sequence[str]:
        """The names of the optimizer's passes, in the order in which they ran."""

    def after_passes(self, count: int) -> Builder:
        """Return a new graph on which only the first `count` passes have run.

        Its inputs and outputs have the layouts of the file, but still the names of the source.
        """

    def write_trial(
        self,
        b: Builder,
        folder: Path,
        target: Target,
        after_lowering: Callable[[Builder], object] | None = None,
        *,
        external_data: bool = False,
    ) -> Draft:
        """Lower a graph for `target`, and write it into `folder`. `b` cannot be used again.

        `after_lowering` is called on the lowered graph, before that is written. With `external_data`, the
        weights get a file of their own.
        """
