"""Verifying the float32 file on all of the user's samples, however many they are.

Verification keeps its samples in memory, and may run the source many times to explain one difference. So the
batches are first only compared, one at a time. Verification then gets those that differ, and a few others.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from flow2onnx.errors import UsageError
from flow2onnx.options import Progress
from flow2onnx.precision.baseline import Baseline
from flow2onnx.precision.kept_outputs import KeptOutputs
from flow2onnx.precision.sample_files import SampleFiles
from flow2onnx.runtimes.errors import RunError
from flow2onnx.verify import Check, Status, Verdict
from flow2onnx.verify.models.target_file import TargetFile
from flow2onnx.verify.tolerances import compare, relative_error

_AT_A_TIME = 8  # one verification gets up to this many batches that differ, and as many evenly spaced ones


def verify_on_all_batches(
    check: Check,
    file: Path,
    baseline: Baseline,
    targets: Sequence[TargetFile],
    files: SampleFiles,
    source_outputs: KeptOutputs,
    progress: Progress,
) -> Verdict:
    """Return the verdict on `file`. `check` must have been given the first batch as its sample inputs.

    The source's outputs are stored in `source_outputs`, so that measuring the precision can reuse them.
    """
    suspects = _suspect_batches(check, file, baseline, files, source_outputs, progress)
    evenly_spaced = range(len(files))[:: math.ceil(len(files) / _AT_A_TIME)]

    def verify(start: int, targets: Sequence[TargetFile]) -> Verdict:
        """Verify the next suspects from `start` on, and the evenly spaced batches. `check` adds batch 0."""
        numbers = sorted({*evenly_spaced, *suspects[start : start + _AT_A_TIME]} - {0})
        feeds = [batch.feed for batch in files.batches(numbers)]
        return check.run(file, baseline.boundary, baseline.replay, targets, feeds, progress)

    verdict = verify(0, targets)
    # Any further suspects are verified in onnxruntime alone, without the runtimes of `targets`.
    for start in range(_AT_A_TIME, len(suspects), _AT_A_TIME):
        if verdict.status == Status.VERIFIED and (further := verify(start, ())).status != Status.VERIFIED:
            return further
    return verdict


def _suspect_batches(
    check: Check,
    file: Path,
    baseline: Baseline,
    files: SampleFiles,
    source_outputs: KeptOutputs,
    progress: Progress,
) -> list[int]:
    """Return the numbers of the batches on which the file is past the tolerance, the worst first.

    If there is none, the result holds just the batch with the largest error. It is empty if the source or
    the file cannot be run at all.
    """
    try:
        check.samples()
        run_file = check.open(file, baseline.boundary)
    except RunError:  # the source or the file does not run at all, which the verdict will say
        return []
    assert baseline.settings is not None
    tolerance = check.reference.tolerance.overridden(baseline.settings.rtol, baseline.settings.atol)
    errors: dict[int, tuple[bool, float]] = {}  # whether each batch is past the tolerance, and its error
    for number, batch in enumerate(files.batches(range(len(files)))):
        progress("verifying float32", number / len(files))
        try:
            expected = check.reference.run(batch.feed)
        except RunError as error:
            raise UsageError(
                f"{check.reference.name} fails on batch {number + 1} of {len(files)} of the sample inputs"
                f" ({error}): leave that one out"
            ) from error
        source_outputs.keep(number, expected)
        try:
            actual = run_file(batch.feed)
        except RunError:
            errors[number] = True, math.inf
            continue
        names = expected.keys() & actual.keys()
        is_off = not all(compare(name, actual[name], expected[name], tolerance).matches for name in names)
        errors[number] = is_off, max((relative_error(actual[n], expected[n]) for n in names), default=0.0)
    worst_first = sorted(errors, key=errors.__getitem__, reverse=True)
    return [number for number in worst_first if errors[number][0]] or worst_first[:1]
