"""The samples of one check. Each is made when it is first needed, and kept."""

import itertools
from collections.abc import Iterator

from flow2onnx.verify.models import safety
from flow2onnx.verify.models.reference import Reference
from flow2onnx.verify.runners import Arrays
from flow2onnx.verify.runners.child_process import RunError
from flow2onnx.verify.samples.search import Sample, Sampler


class SampleSet:
    """Runs the source at once. Raises `RunError` with the reason if it takes no sample."""

    def __init__(self, reference: Reference, given: Arrays | None) -> None:
        self._spares: list[Sample] = []
        self._unmade: Iterator[Sample] = iter(())
        self.sampler: Sampler | None = None  # None for the user's own inputs
        try:
            self.first = self._draw(reference) if given is None else [Sample(given, reference.run(given))]
        except RunError as error:
            if given is not None:
                raise RunError(f"{reference.name} fails on the sample inputs: {error}") from error
            raise RunError(
                f"{reference.name} took none of the inputs that were tried ({error}): pass --sample-inputs"
            ) from error

    def spares(self) -> Iterator[Sample]:
        """For when the first samples show too little."""
        yield from list(self._spares)
        for sample in self._unmade:
            self._spares.append(sample)
            yield sample

    def _draw(self, reference: Reference) -> list[Sample]:
        self.sampler = Sampler(
            reference.specs,
            reference.run,
            is_large=reference.is_large,
            is_random=reference.find(safety.is_random) is not None,
            repairs=reference.repairs,
        )
        self._unmade = iter(self.sampler)
        return list(itertools.islice(self._unmade, 2 if reference.is_large else 5))
