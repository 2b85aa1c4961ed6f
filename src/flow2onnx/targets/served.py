"""`Served`: the releases of one runtime that a file is written for.

A file *serves* a release if that release runs it. `releases.py` decides which ones a file has to serve.
"""

from collections.abc import Callable
from dataclasses import dataclass

from flow2onnx.errors import UnsupportedError
from flow2onnx.ir import Model
from flow2onnx.targets.limits import RuntimeRelease


@dataclass(frozen=True)
class Served:
    """The releases of one runtime that a target's files must run in."""

    runtime: str  # as `--target` spells it, such as "opencv"
    title: str  # as messages spell it, such as "OpenCV"
    # The oldest release, which stands for all later ones too. After it come any editions, which are variants
    # of the runtime with version numbers of their own, as in ("10.0", "rtx").
    releases: tuple[str, ...]
    asked: str = ""  # the version that the user named, if any
    runners: tuple[str, ...] = ()  # those modules of `Target.runners` that run a file in this runtime
    optional: tuple[RuntimeRelease, ...] = ()  # the releases that the file is to serve only if it can
    # Computes `releases` for the report from the lowered model, as the default target does for onnxruntime.
    # It returns () if it cannot tell, as for a model with custom ops.
    find_releases: Callable[[Model], tuple[str, ...]] | None = None


class BeyondReleases(UnsupportedError):
    """A model cannot be lowered for some optional releases, so the conversion starts again without them."""

    def __init__(self, releases: frozenset[str]) -> None:
        super().__init__(f"the model cannot be written for {', '.join(sorted(releases))}")
        self.releases = releases  # each as "NAME:VERSION"
