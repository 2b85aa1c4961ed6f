"""The releases of a runtime, and which of them `--target NAME` and `--target NAME:VERSION` write for.

A file for one release is written to run in all later known ones too. So it outlives an upgrade, and any later
release that is installed can check it. For OpenCV, whose known releases are 4.12 and 5:

    opencv:4.12    4.12 and 5. A model that 4.12 cannot run is refused.
    opencv:4.13    the same, since the release lies between those two.
    opencv:5       only 5.
    opencv         4.12 and 5, but 4.12 is *optional*: if no rewrite makes the model run there, the
                   conversion starts again without that release (`pipeline/attempts.py`).

An *edition* is a variant of a runtime with version numbers of its own, such as TensorRT-RTX. Its name stands
in the place of a version: `tensorrt:rtx` writes for that edition alone, `tensorrt:10.0` ignores it, and
plain `tensorrt` treats it as optional.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flow2onnx.builder.schemas import Schema
from flow2onnx.errors import UsageError
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dtypes import DType
from flow2onnx.ir.graph import Origin
from flow2onnx.runtimes.versions import is_release, numbers_of
from flow2onnx.targets.allowances import Allowances
from flow2onnx.targets.limits import Gap, Limit, RuntimeRelease
from flow2onnx.targets.served import Served
from flow2onnx.targets.target import Target
from flow2onnx.targets.traits import Trait


@dataclass(frozen=True)
class LastOpset(Limit):
    """Refuses a model whose opset is later than the last one that a release loads."""

    label: str  # the release, as messages name it
    opset: int
    later: tuple[tuple[str, int | None], ...] = ()  # each later release as "NAME:VERSION", and its last opset

    def model_gaps(self, model: Model, allowances: Allowances) -> Iterator[tuple[Origin, Gap]]:
        if model.opset > self.opset:
            reason = f"{self.label} ends at opset {self.opset}, and the file would have {model.opset}"
            yield (
                Origin(model.name, "model"),
                Gap(reason, self._way_out(model), what="ends at an earlier opset"),
            )

    def _way_out(self, model: Model) -> str:
        """Return the advice for the refusal: first a later release that loads the opset, then a lower opset.

        The release comes first, since the model may need its opset.
        """
        able = [name for name, last in self.later if last is None or last >= model.opset]
        other_target = f"write for a later release with --target {able[0]}" if able else "drop the --target"
        if model.is_imported:  # optimizing cannot lower an opset
            return f"{other_target}, or export the model at opset {self.opset}"
        return f"{other_target}; or, if you chose that opset yourself, pass --opset {self.opset}"


class _OfRelease(Limit):
    """A limit of one release, whose gaps say which release that is."""

    def __init__(self, limit: Limit, release: RuntimeRelease) -> None:
        self._limit = limit
        self._release = release
        self.can_refuse = limit.can_refuse
        self.is_measured = limit.is_measured

    def gaps(self, node: Node) -> list[Gap]:
        return [gap._replace(release=self._release) for gap in self._limit.gaps(node)]

    def model_gaps(self, model: Model, allowances: Allowances) -> Iterator[tuple[Origin, Gap]]:
        for origin, gap in self._limit.model_gaps(model, allowances):
            yield origin, gap._replace(release=self._release)

    def supports(self, schema: Schema, dtype: DType | None) -> bool:
        return self._limit.supports(schema, dtype)

    def allows(self, op: str, dtype: DType | None, traits: Iterable[Trait]) -> bool:
        return self._limit.allows(op, dtype, traits)


@dataclass(frozen=True)
class Releases:
    """A runtime with its known releases. The `name` of each release's target is its version."""

    title: str  # the runtime's name in messages
    common: Target  # what holds for every release. Its name is the one that `--target` takes
    releases: Sequence[Target]  # what each release adds to that, from the oldest to the newest
    editions: Sequence[Target] = ()
    # A fixed target for plain `--target NAME`. If it is None, that flag writes for all releases it can.
    without_version: Target | None = None
    # By version, the limits and passes that a release adds only if it is the oldest that a file serves.
    # A file that meets those of the oldest release meets those of the later ones too.
    if_oldest: Mapping[str, Target] = field(default_factory=dict)

    def target(self, version: str, left_out: Collection[str], opset: int | None) -> Target:
        """Return the target for `--target NAME:VERSION`. An empty version stands for `--target NAME`.

        The last two arguments rule out optional releases. `left_out` holds those that an earlier attempt has
        given up, each as "NAME:VERSION". `opset` is the one that the user or the model demands, if any, and
        rules out the releases that do not load it.
        """
        if self.without_version and not version:
            return self.without_version
        chosen = self._named(version) if version else self._within_reach(left_out, opset)
        if addition := self.if_oldest.get(chosen[0].name):
            chosen[0] = replace(addition.combined(chosen[0]), name=chosen[0].name)
        chosen = [self._with_labelled_gaps(self._with_last_opset(each)) for each in chosen]
        optional = [each for each in chosen if not version and each.name != self.releases[-1].name]
        oldest = chosen[0].name
        served = Served(
            self.common.name,
            self.title,
            releases=(oldest, *(each.name for each in chosen[1:] if self._release_of(each).is_edition)),
            asked=version,
            runners=self.common.runners,
            optional=tuple(map(self._release_of, optional)),
        )
        target = replace(self.common, served=(served,), notes=self._notes(version, oldest))
        for each in chosen:
            target = target.combined(replace(each, opset_gives_way=opset is None and each in optional))
        return replace(target, name=self.common.name, when_alone=chosen[0].when_alone)

    @property
    def versions(self) -> list[str]:
        """The versions of all releases, from the oldest to the newest, and then those of the editions."""
        return [each.name for each in (*self.releases, *self.editions)]

    def _release_of(self, release: Target) -> RuntimeRelease:
        is_edition = any(release.name == each.name for each in self.editions)
        return RuntimeRelease(self.common.name, release.name, is_edition)

    def _key(self, release: Target) -> str:
        return str(self._release_of(release))

    def _with_labelled_gaps(self, release: Target) -> Target:
        """Return the release with limits whose gaps name it."""
        label = self._release_of(release)
        return replace(release, limits=tuple(_OfRelease(limit, label) for limit in release.all_limits))

    def _with_last_opset(self, release: Target) -> Target:
        """Return the release with a limit that refuses an opset above its last one, if it has a last one."""
        if release.max_opset is None:
            return release
        following = self.releases[self.versions.index(release.name) + 1 :]
        later = tuple((self._key(each), each.max_opset) for each in following)
        limit = LastOpset(f"{self.title} {release.name}", release.max_opset, later)
        return replace(release, limits=(*release.limits, limit))

    def _named(self, version: str) -> list[Target]:
        """Return the releases that must run a file for this version, the oldest first.

        For a version between two known releases, they start at the earlier one.
        """
        for edition in self.editions:
            if version.lower() == edition.name:
                return [edition]
        if ".".join(map(str, numbers_of(version))) == version:
            # A version without its minor number, such as "10", means the oldest release that starts so.
            for index, release in enumerate(self.releases):
                if is_release(release.name, version):
                    return list(self.releases[index:])
            earlier = [each for each in self.releases if numbers_of(each.name) <= numbers_of(version)]
            if earlier:
                return list(self.releases[len(earlier) - 1 :])
        known = ", ".join(self.versions)
        oldest = self._key(self.releases[0])
        raise UsageError(
            f"flow2onnx cannot write for {self.title} {version}: name one of {known}, or a later version."
            f" For an older one, try --target {oldest}, and check the file there with --target-python"
        )

    def _within_reach(self, left_out: Collection[str], opset: int | None) -> list[Target]:
        """Return all releases and editions that are not ruled out. The newest release never is."""

        def is_ruled_out(release: Target) -> bool:
            ends_too_early = opset is not None and release.max_opset is not None and release.max_opset < opset
            return ends_too_early or self._key(release) in left_out

        # A release that is ruled out takes all older ones with it, so that the rest is a range.
        ruled_out = [index for index, each in enumerate(self.releases[:-1]) if is_ruled_out(each)]
        first = max(ruled_out, default=-1) + 1
        return [*self.releases[first:], *(each for each in self.editions if not is_ruled_out(each))]

    def _notes(self, version: str, oldest: str) -> tuple[str, ...]:
        """Return the common notes, and one more if the user's version is not a known release."""
        if not version or is_release(version, oldest) or is_release(oldest, version):
            return self.common.notes
        note = f"flow2onnx has no table for {self.title} {version}, so it wrote for {oldest} and later"
        return (*self.common.notes, note)
