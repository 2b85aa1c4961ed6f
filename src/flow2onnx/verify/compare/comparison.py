"""From samples to a verdict."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from flow2onnx.verify.compare.evidence import Evidence
from flow2onnx.verify.compare.rounding_noise import neighbourhoods
from flow2onnx.verify.models import safety
from flow2onnx.verify.models.candidate import InterfaceMismatch
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.runners import Array, Arrays, Run
from flow2onnx.verify.runners.child_process import RunError, Stopped
from flow2onnx.verify.samples.search import Sample, Sampler
from flow2onnx.verify.tolerances import FULL, STRICT, Tolerance, compare, form, spread_of
from flow2onnx.verify.verdict import Cause, Difference, Status, Verdict

_NONE = np.empty((0,) * 9)  # stands for an item that a sequence lacks
Spreads = Mapping[str, Array | None]  # how far rounding moves each output of the source
_NO_SPREADS: Spreads = {}
_REPEATS = 6  # of one sample, to see whether the source agrees with itself


class Ambiguity(NamedTuple):
    """No op is wrong: some had a choice. `outputs` are the source's if it chooses as the file does."""

    note: str
    outputs: Arrays


class Failure(NamedTuple):
    sample: Sample
    outputs: list[str]  # those that are off
    is_right: Callable[[Arrays], bool]  # whether some other model's outputs would pass


Locate = Callable[[Failure], Cause | Ambiguity | None]


@dataclass
class Comparison:
    reference: Reference
    tolerance: Tolerance
    given: Arrays | None  # the user's own inputs
    _samples: Iterator[Sample] = field(default_factory=lambda: iter(()))
    _notes: dict[str, None] = field(default_factory=dict)
    _nondeterministic: dict[str, str] = field(
        default_factory=dict
    )  # why an output's values cannot be compared
    _has_checked_ops: bool = False

    @property
    def _wanted(self) -> int:
        if self.given is not None:
            return 1
        return 2 if self.reference.is_large else 5

    def prepare(self) -> None:
        """Run the source on the first samples. Raises `RunError` with the reason if it takes none."""
        reference = self.reference
        try:
            if self.given is not None:
                self._samples = iter([Sample(self.given, reference.run(self.given))])
                return
            is_random = reference.find(safety.is_random) is not None
            sampler = Sampler(
                reference.specs, reference.run, is_large=reference.is_large, is_random=is_random
            )
            samples = iter(sampler)
            self._samples = itertools.chain(list(itertools.islice(samples, self._wanted)), samples)
        except RunError as error:
            if self.given is not None:
                raise RunError(f"{reference.name} fails on the sample inputs: {error}") from error
            raise RunError(
                f"{reference.name} took none of the inputs that were tried ({error}): pass --sample-inputs"
            ) from error

    def judge(self, run: Run, locate: Locate) -> Verdict:
        evidence = Evidence(self.reference)
        for sample in self._samples:
            if mismatch := self._try(sample, run, locate, evidence):
                return replace(mismatch, reference=self.reference.name, samples=evidence.samples + 1)
            if evidence.samples >= self._wanted and (self._nondeterministic or evidence.is_enough()):
                break
        verdict = evidence.verdict(is_given=self.given is not None)
        if doubt := next(iter(self._nondeterministic.values()), None):
            verdict = replace(verdict, status=Status.NOT_VERIFIED, reason=doubt)
        elif self.reference.caveat and verdict.status == Status.VERIFIED:
            self._notes[f"as flow2onnx reads the model, {verdict.reason}"] = None
        if self.reference.caveat:
            verdict = replace(verdict, status=Status.NOT_VERIFIED, reason=self.reference.caveat)
        return replace(verdict, notes=(*verdict.notes, *self._notes))

    def cause_of_failure(self, locate: Locate) -> Cause | None:
        """For a file that does not even load."""
        found = locate(self._failure(next(self._samples)))
        return found if isinstance(found, Cause) else None

    def _failure(self, sample: Sample, names: Iterable[str] = (), spreads: Spreads = _NO_SPREADS) -> Failure:
        return Failure(sample, list(names or sample.expected), lambda y: not self._off(y, sample, spreads))

    def _try(self, sample: Sample, run: Run, locate: Locate, evidence: Evidence) -> Verdict | None:
        """The verdict, if the file is wrong on this sample."""
        try:
            actual = run(sample.feed)
        except Stopped:
            raise
        except RunError as error:
            reason = f"onnxruntime fails on {_described(sample.feed)}, which the source takes: {error}"
            found = locate(self._failure(sample))
            if isinstance(found, Ambiguity):
                self._notes[found.note] = None
                return None
            return Verdict(
                Status.MISMATCH, str(error) if isinstance(error, InterfaceMismatch) else reason, cause=found
            )

        spreads = _NO_SPREADS
        if off := self._off(actual, sample, spreads):
            self._find_nondeterministic(sample, list(off))
        if off := self._off(actual, sample, spreads):
            for base, neighbours in neighbourhoods(self.reference, sample):
                spreads = {
                    name: spread_of(base[name], [n.get(name, _NONE) for n in neighbours]) for name in base
                }
                if not (off := self._off(actual, sample, spreads)):
                    self._notes["some values are as far off as the source's own rounding moves them"] = None
                    break
        if off:
            found = locate(self._failure(sample, off, spreads))
            if not isinstance(found, Ambiguity):
                matching = [each for name, each in evidence.differences.items() if name not in off]
                return _mismatch(off, sample, found, matching)
            self._notes[found.note] = None
            sample = Sample(sample.feed, sample.expected | found.outputs)
            off = self._off(actual, sample, spreads)
        elif not spreads and (faint := self._small_fault(actual, sample, locate)):
            return faint
        compared = sample.expected.keys() - off.keys() - self._nondeterministic.keys()
        evidence.add(actual, {name: array for name, array in sample.expected.items() if name in compared})
        return None

    def _small_fault(self, actual: Arrays, sample: Sample, locate: Locate) -> Verdict | None:
        """Later layers can shrink a wrong op's error to within the tolerance, if not quite to rounding."""
        if self._has_checked_ops or self.tolerance != FULL or self.reference.is_large:
            return None
        strict = replace(self, tolerance=STRICT)
        if not (off := strict._off(actual, sample, {})):
            return None
        self._has_checked_ops = True
        found = locate(strict._failure(sample, off))
        return _mismatch(off, sample, found) if isinstance(found, Cause) and found.kind == "handler" else None

    def _off(self, actual: Arrays, sample: Sample, spreads: Spreads) -> dict[str, Difference]:
        """A spread of None excuses all: not even the source's shape withstands rounding."""
        differences = []
        for name, expected in sample.expected.items():
            found = actual.get(name, _NONE)
            is_excused = name in self._nondeterministic or (name in spreads and spreads[name] is None)
            if not is_excused or found.dtype != expected.dtype:
                spread = spreads.get(name)
                fits = spread is not None and spread.shape == expected.shape
                differences.append(compare(name, found, expected, self.tolerance, spread if fits else None))
        return {difference.output: difference for difference in differences if not difference.matches}

    def _find_nondeterministic(self, sample: Sample, names: list[str]) -> None:
        reference = self.reference
        repeats: list[Arrays] = []
        writer = reference.find(safety.is_writer)
        for name in names:
            node = reference.find(safety.is_random, name)
            if not (node or writer):
                continue
            repeats = repeats or [reference.run(sample.feed) for _ in range(_REPEATS)]
            expected = sample.expected[name]
            varies = not all(
                compare(name, again[name], expected, self.tolerance).matches for again in repeats
            )
            # With a seed of its own, an op repeats its numbers, but onnxruntime draws others.
            if node and (varies or node.op.startswith("Stateless")):
                self._nondeterministic[name] = (
                    f"the source is random: its output {name!r} depends on the {node.op} op {node.name!r};"
                    " if that is dropout or augmentation, export the model with training=False"
                )
            elif writer and varies:
                self._nondeterministic[name] = (
                    f"the source keeps state between calls, as in its {writer.op} op {writer.name!r},"
                    f" so its output {name!r} changes from call to call, and the file's does not"
                )


def _mismatch(
    off: dict[str, Difference], sample: Sample, cause: Cause | None, matching: Sequence[Difference] = ()
) -> Verdict:
    first = next(iter(off.values()))
    reason = f"the output {first.output!r} {first.detail}"
    notes = (f"the inputs were {_described(sample.feed)}",) if sample.feed else ()
    return Verdict(Status.MISMATCH, reason, "", 0, (*off.values(), *matching), cause, notes)


def _described(feed: Arrays) -> str:
    forms = {name: "a sequence" if isinstance(x, list) else form(x) for name, x in feed.items()}
    return ", ".join(f"{name}: {text}" for name, text in forms.items())
