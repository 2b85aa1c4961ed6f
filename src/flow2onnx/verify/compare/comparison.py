"""Judging a file on one sample after another.

An output is *off* if a value in it is past the tolerance. That is not yet a mismatch, because a right file
can be off too. So three excuses are tried, the cheapest first:

1. The source is random, or keeps state that the file does not (`nondeterminism.py`).
2. The source itself moves as far when its inputs change by a rounding error (`rounding_noise.py`).
3. An op met a tie, and the rest matches once the source chooses as the file did (`locate/`).

For a source in bfloat16, excuse 2 is that the file matches that source in float32 (`models/unrounded.py`).

What none of them explains is a mismatch. Everything else goes to the `Evidence`, along with the size of the
excuse that it needed, since a match under a huge allowance proves nothing.

The *spread* of an output value is how far it moves in the source under excuse 2. Its *allowance* is how far
the file may be off there: the tolerance, plus a few spreads. A *tie* is a choice that rounding can tip either
way, as that of ArgMax between two nearly equal scores.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from flow2onnx.runtimes import Arrays, Run
from flow2onnx.runtimes.errors import RunError, Stopped
from flow2onnx.verify.compare.evidence import Evidence
from flow2onnx.verify.compare.failure import Ambiguity, Failure, Locate
from flow2onnx.verify.compare.nondeterminism import nondeterministic_outputs
from flow2onnx.verify.compare.rounding_noise import RoundingNoise, Spreads
from flow2onnx.verify.models.candidate import InterfaceMismatch
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.samples.spec import Sample
from flow2onnx.verify.tolerances import (
    ABSENT,
    BFLOAT16,
    FULL,
    STRICT,
    Tolerance,
    allowance_needed,
    compare,
    largest_magnitude,
    spread_for_allowance,
    spread_of,
    type_and_shape,
)
from flow2onnx.verify.verdict import Cause, CauseKind, Difference, Status, Verdict

_NO_SPREADS: Spreads = {}
_MOST_CHECKED_ELEMENTS = 2**15  # of a sample on which the ops are checked one by one
_MOST_KEPT_BYTES = 2**27  # of the user's samples that are kept for later checks, since there may be many
_IN_FLOAT32 = "where bfloat16's rounding moves the source, the file matches the source computed in float32"


@dataclass
class Comparison:
    """The comparison of one file, in one runtime, with the source.

    Give it samples through `first_mismatch`. If that finds none, `verdict` sums up what they showed.
    """

    reference: Reference
    tolerance: Tolerance
    noise: RoundingNoise
    run: Run  # Runs the file.
    locate: Locate
    target_label: str | None = None  # The name of a target's runtime. None if the file runs in onnxruntime.
    # The samples that have passed, up to a limit. The checks of coverage and of targets reuse them.
    compared: list[Sample] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _nondeterministic: dict[str, str] = field(default_factory=dict)  # Why an output cannot be compared.
    _has_checked_ops: bool = False
    _kept_bytes: int = 0  # Those of `compared`.

    def __post_init__(self) -> None:
        self.evidence = Evidence(self.reference)

    def first_mismatch(self, samples: Iterable[Sample]) -> Verdict | None:
        """Compare samples until one is a mismatch, and return its verdict. Return None if all pass.

        A sample on which the file runs out of time or memory is skipped with a note. If no sample has passed
        before it, `Stopped` is raised instead.
        """
        for sample in samples:
            try:
                mismatch = self._judge(sample)
            except Stopped:
                if not self.compared:
                    raise
                self.add_note(f"{self._runtime} ran out of time or memory on {_described(sample.feed)}")
                continue
            if mismatch:
                return replace(mismatch, reference=self.reference.name, samples=self.evidence.samples + 1)
        return None

    def while_lacking(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Yield from `samples` until there is enough evidence, that is, until the outputs have varied.

        Stop as well once an output is known to be nondeterministic, since no sample can then verify the file.
        """
        while not (self._nondeterministic or self.evidence.is_enough()):
            sample = next(samples, None)
            if sample is None:
                return
            yield sample

    @property
    def shows_nothing(self) -> bool:
        """Whether the outputs can be compared, but their match proves nothing, as when they are all empty."""
        return not self._nondeterministic and self.evidence.verdict().status != Status.VERIFIED

    def add_note(self, note: str) -> None:
        """Add a note to the verdict, unless it has the same one already."""
        if note not in self._notes:
            self._notes.append(note)

    def verdict(self) -> Verdict:
        """Return the verdict on a file that had no mismatch: "verified", or why it is not."""
        verdict = self.evidence.verdict()
        notes = [*self.reference.notes, *self._notes]
        if self._nondeterministic:
            reason = next(iter(self._nondeterministic.values()))
            verdict = replace(verdict, status=Status.NOT_VERIFIED, reason=reason)
        if self.reference.caveat:  # Even a match is no proof, as when the source's own runtime is missing.
            if verdict.status == Status.VERIFIED:
                notes.append(f"as flow2onnx reads the model, {verdict.reason}")
            verdict = replace(verdict, status=Status.NOT_VERIFIED, reason=self.reference.caveat)
        return replace(verdict, notes=(*verdict.notes, *notes))

    def cause_of_failure(self, sample: Sample) -> Cause | None:
        """Search for the stage at fault in a file that does not even load."""
        found = self.locate(self._failure(sample))
        return found if isinstance(found, Cause) else None

    @property
    def _runtime(self) -> str:
        """The name of the runtime that runs the file, for messages."""
        return self.target_label or "onnxruntime"

    def _judge(self, sample: Sample) -> Verdict | None:
        """Run the file on a sample.

        Return the verdict if that is a mismatch, and else record the evidence.
        """
        try:
            actual = self.run(sample.feed)
        except Stopped:
            raise
        except RunError as error:
            return self._judge_failed_run(sample, error)

        self.evidence.measure(actual, sample.expected)
        if unrounded := self._unrounded_if_needed(actual, sample):
            return self._judge_by_unrounded(actual, sample, unrounded)
        off, spreads = self._unexcused(actual, sample)
        if off:  # Only a tie can still excuse these outputs.
            found = self.locate(self._failure(sample, off, spreads))
            if not isinstance(found, Ambiguity):
                matching = [each for name, each in self.evidence.differences.items() if name not in off]
                return _mismatch(off, sample, found, matching)
            self._add_excused(actual, self._with_ties_as_in_file(sample, found), spreads)
        elif spreads:  # The outputs pass, but only thanks to the spreads.
            self._add_excused(actual, self._without_leaps(actual, sample, spreads), spreads)
        elif mismatch := self._small_fault(actual, sample):
            return mismatch
        else:
            self.evidence.add(actual, self._comparable(sample), allowances={})
        self._keep(sample)
        return None

    def _keep(self, sample: Sample) -> None:
        """Add a sample that has passed to `compared`. The user's samples are kept only up to a size limit."""
        if self._kept_bytes < _MOST_KEPT_BYTES or not self.reference.has_user_inputs:
            self.compared.append(sample)
            self._kept_bytes += sample.nbytes

    def _unrounded_if_needed(self, actual: Arrays, sample: Sample) -> Sample | None:
        """Return the sample with the outputs of the unrounded source, if there is one and the file is off."""
        if self.tolerance != BFLOAT16 or not (off := self._off(actual, sample, _NO_SPREADS)):
            return None
        self._nondeterministic |= nondeterministic_outputs(self.reference, self.tolerance, sample, off)
        if self._off(actual, sample, _NO_SPREADS) and self.noise.unrounded:
            with suppress(RunError):
                outputs = self.noise.unrounded.reference.run(sample.feed)
                if outputs.keys() == sample.expected.keys():
                    return Sample(sample.feed, outputs)
        return None

    def _judge_by_unrounded(self, actual: Arrays, sample: Sample, unrounded: Sample) -> Verdict | None:
        """Judge a file that is off from a source in bfloat16 by what that source gives in float32.

        The file rounds in a few places, so it may be as far from the float32 outputs as the source itself is.
        The evidence records the source's own outputs, with that distance as their allowance, so that a match
        proves nothing if bfloat16's error is as large as the outputs. If a tie is needed as an excuse, it
        records the float32 outputs instead.
        """
        noise = self.noise.unrounded
        assert noise is not None
        gaps = {name: spread_of(y, [unrounded.expected[name]]) for name, y in sample.expected.items()}
        by_bfloat16 = {name: spread_for_allowance(gap) for name, gap in gaps.items() if gap is not None}
        for by_float32 in chain([_NO_SPREADS], noise.spreads(unrounded)):
            spreads = _summed(by_bfloat16, by_float32)
            if not (off := self._off(actual, unrounded, spreads)):
                break
        if off:
            found = self.locate(self._failure(unrounded, off, spreads)._replace(reference=noise.reference))
            if not isinstance(found, Ambiguity):
                return _mismatch(off, sample, found)
            self._add_excused(actual, self._with_ties_as_in_file(unrounded, found), spreads)
        else:
            self.add_note(_IN_FLOAT32)
            allowances = self._allowances(actual, unrounded, spreads)
            for name, gap in gaps.items():
                if gap is not None and self.tolerance.is_amount(name, sample.expected[name]):
                    allowances[name] = max(allowances.get(name, 0), float(gap.max(initial=0)))
            self.evidence.add(actual, self._comparable(sample), allowances)
        self._keep(sample)
        return None

    def _comparable(self, sample: Sample) -> Arrays:
        """Return the source's outputs without the nondeterministic ones."""
        return {name: y for name, y in sample.expected.items() if name not in self._nondeterministic}

    def _unexcused(self, actual: Arrays, sample: Sample) -> tuple[dict[str, Difference], Spreads]:
        """Return the outputs that neither randomness nor rounding excuses, and the spreads that were used.

        Spreads cost runs of the source, so they are measured only as far as some output needs them.
        """
        spreads = _NO_SPREADS
        off = self._off(actual, sample, spreads)
        if off:
            self._nondeterministic |= nondeterministic_outputs(self.reference, self.tolerance, sample, off)
            off = self._off(actual, sample, spreads)
        if off:
            for spreads in self.noise.spreads(sample):
                off = self._off(actual, sample, spreads)
                if not off:
                    break
        return off, spreads

    def _off(self, actual: Arrays, sample: Sample, spreads: Spreads) -> dict[str, Difference]:
        """Return the difference of each output that is past its allowance under these spreads.

        Of an output that is random, or whose very shape changes with rounding, only the type is compared.
        """
        off = {}
        for name, expected in sample.expected.items():
            if name not in actual and name in self.reference.state_outputs:
                continue  # The file leaves out a variable that no output depends on.
            found = actual.get(name, ABSENT)
            has_unsteady_shape = name in spreads and spreads[name] is None
            if (name in self._nondeterministic or has_unsteady_shape) and found.dtype == expected.dtype:
                continue
            spread = spreads.get(name)
            if spread is not None and spread.shape != expected.shape:
                spread = None
            difference = compare(name, found, expected, self.tolerance, spread)
            if not difference.matches:
                off[name] = difference
        return off

    def _failure(self, sample: Sample, names: Iterable[str] = (), spreads: Spreads = _NO_SPREADS) -> Failure:
        """Describe a failure for the search for its cause. Without `names`, all outputs count as off."""
        return Failure(sample, list(names or sample.expected), lambda y: not self._off(y, sample, spreads))

    def _with_ties_as_in_file(self, sample: Sample, ambiguity: Ambiguity) -> Sample:
        """Note a tie, and return the sample with what the source gives if the tie falls as in the file."""
        self.add_note(ambiguity.note)
        return Sample(sample.feed, sample.expected | ambiguity.outputs)

    def _without_leaps(self, actual: Arrays, sample: Sample, spreads: Spreads) -> Sample:
        """Return the sample, with other expected outputs if a tie is the reason for a huge allowance.

        At a tie, rounding makes an output leap by its whole size, and an allowance for that would let any
        file pass. So if an allowance is at least half of its output's largest value, we search for a tie. If
        there is one, we expect what the source gives when it chooses as the file did, and for that the usual
        tolerance is enough again. Ties can be traced only in onnxruntime.
        """
        leaping = []
        for name, allowance in self._allowances(actual, sample, spreads).items():
            if allowance >= largest_magnitude(sample.expected[name]) / 2:
                leaping.append(name)
        if leaping and self.target_label is None:
            found = self.locate(self._failure(sample, leaping)._replace(only_in_translation=True))
            if isinstance(found, Ambiguity):
                return self._with_ties_as_in_file(sample, found)
        return sample

    def _allowances(self, actual: Arrays, sample: Sample, spreads: Spreads) -> dict[str, float]:
        """Return the allowance that each output needs which is past the tolerance.

        Only amounts count, that is, floats and quantized numbers. Labels and text are left out. The allowance
        is infinite for an output that even its spread does not account for.
        """
        allowances = {}
        unexplained = self._off(actual, sample, spreads)
        for name in self._off(actual, sample, _NO_SPREADS):
            found, expected, spread = actual.get(name, ABSENT), sample.expected[name], spreads.get(name)
            if not self.tolerance.is_amount(name, expected):
                continue
            if name in unexplained or spread is None or not found.shape == expected.shape == spread.shape:
                allowances[name] = math.inf
            else:
                allowances[name] = allowance_needed(name, found, expected, self.tolerance, spread)
        return allowances

    def _add_excused(self, actual: Arrays, sample: Sample, spreads: Spreads) -> None:
        """Record a sample that is past the tolerance, but is excused by rounding or by a tie."""
        skipped = self._off(actual, sample, spreads).keys() | self._nondeterministic.keys()
        if self._off(actual, sample, _NO_SPREADS).keys() - skipped:
            self.add_note("some values are as far off as the source's own rounding moves them")
        expected = {name: array for name, array in sample.expected.items() if name not in skipped}
        self.evidence.add(actual, expected, self._allowances(actual, sample, spreads))

    def _judge_failed_run(self, sample: Sample, error: RunError) -> Verdict | None:
        """Return the mismatch for a sample that the file fails on, or None if a tie explains the failure."""
        found = self.locate(self._failure(sample))
        if isinstance(found, Ambiguity):
            self.add_note(found.note)
            return None
        if isinstance(error, InterfaceMismatch):
            return Verdict(Status.MISMATCH, str(error), cause=found)
        reason = f"{self._runtime} fails on {_described(sample.feed)}, which the source takes: {error}"
        return Verdict(Status.MISMATCH, reason, cause=found)

    def _small_fault(self, actual: Arrays, sample: Sample) -> Verdict | None:
        """Look for a wrong op behind outputs that match, but less closely than rounding would explain.

        Later layers can shrink the error of a wrong op to within the tolerance. So if an output is past a
        tenth of it, the ops are checked one by one, and a wrong one is a mismatch. That is slow, and is
        done at most once, for a small float32 model in onnxruntime.
        """
        is_cheap = not self.reference.is_large and sample.size <= _MOST_CHECKED_ELEMENTS
        if self._has_checked_ops or not is_cheap or self.tolerance != FULL or self.target_label is not None:
            return None
        strict = replace(self, tolerance=STRICT)
        off = strict._off(actual, sample, _NO_SPREADS)
        if not off:
            return None
        self._has_checked_ops = True
        found = self.locate(strict._failure(sample, off)._replace(only_in_translation=True))
        if isinstance(found, Cause) and found.kind == CauseKind.HANDLER:
            return _mismatch(off, sample, found)
        return None


def _summed(first: Spreads, second: Spreads) -> Spreads:
    """Add up two spreads of each output. None, for a shape that changes with rounding, stays None."""
    result = {**first, **second}
    for name in first.keys() & second.keys():
        one, other = first[name], second[name]
        result[name] = None if one is None or other is None else one + other
    return result


def _mismatch(
    off: dict[str, Difference], sample: Sample, cause: Cause | None, matching: Sequence[Difference] = ()
) -> Verdict:
    """Make the verdict for outputs that are off. Its reason names the first of them."""
    first = next(iter(off.values()))
    reason = f"the output {first.output!r} {first.detail}"
    notes = (f"the inputs were {_described(sample.feed)}",) if sample.feed else ()
    return Verdict(Status.MISMATCH, reason, differences=(*off.values(), *matching), cause=cause, notes=notes)


def _described(feed: Arrays) -> str:
    """Describe a feed without its values, as in "ids: int32[2, 9], mask: bool[2, 9]"."""
    parts = []
    for name, value in feed.items():
        description = "a sequence" if isinstance(value, list) else type_and_shape(value)
        parts.append(f"{name}: {description}")
    return ", ".join(parts)
