"""Running a variant of the model on the samples, with its state fed back, and measuring its outputs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from flow2onnx.precision.measurement import AmountErrors, LabelErrors, LogitErrors, Measurement
from flow2onnx.runtimes import Array, Arrays, Run


class Call(NamedTuple):
    """One batch of samples, in the file's names and layout, and what the model should give for it."""

    feed: Arrays  # without the state, since each variant carries its own
    expected: Arrays
    masked: Arrays  # for the outputs that may hold a mask: the elements that do
    # Errors are summed by group of calls, and the spread between groups tells how certain the total is.
    # A call without a group adds no error, and may only show a flaw, such as a NaN.
    group: int | None
    continues: bool  # whether the call is fed the state that the one before it gave


@dataclass(frozen=True)
class Interface:
    """What has to be known of the model to measure it."""

    states: Mapping[str, str]  # each state's input, with the output that holds its next value
    # The integer outputs that are quantities, such as pixels, and not labels. They are measured like floats.
    integer_amounts: Collection[str]
    logits: str | None = None  # of a language model, the output that alone is measured

    def next_state(self, outputs: Arrays) -> Arrays:
        """Return the state that the next call is fed, by the names of its inputs."""
        return {name: outputs[output] for name, output in self.states.items()}

    def measure(self, run: Run, calls: Iterable[Call]) -> list[Measurement]:
        """Run the calls and measure each output.

        The model is fed its own state, so that an error in the state shows in all later outputs.
        """
        errors: dict[str, AmountErrors | LabelErrors] = {}
        state: Arrays = {}
        for call in calls:
            actual = run(call.feed | state if call.continues else call.feed)
            state = self.next_state(actual)
            for name in [self.logits] if self.logits else call.expected:
                expected = call.expected[name]
                if name not in errors:
                    errors[name] = self._errors_for(name, expected)
                errors[name].add(call.group, actual.get(name), expected, call.masked.get(name))
        return [found.result(name) for name, found in errors.items()]

    def _errors_for(self, name: str, expected: Array) -> AmountErrors | LabelErrors:
        if name == self.logits:
            return LogitErrors()
        return AmountErrors() if expected.dtype.kind == "f" or name in self.integer_amounts else LabelErrors()
