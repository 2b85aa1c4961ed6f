"""Inputs that the source accepts, with what it computes for them."""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flow2onnx.verify.runners import Array, Arrays, Run
from flow2onnx.verify.runners.child_process import Crashed, RunError, Stopped
from flow2onnx.verify.samples import sizes, values
from flow2onnx.verify.samples.values import Spec

_SECONDS_PER_SAMPLE = 60
_MOST_CRASHES = 3
_MOST_FLAWED = 6  # accepted candidates to pass over, in the hope of a better one


class Sample(NamedTuple):
    feed: Arrays
    expected: Arrays

    @property
    def size(self) -> int:
        return sum(array.size for array in self.feed.values() if not isinstance(array, list))


class _Choice(NamedTuple):
    shapes: sizes.Shapes
    floats: str
    integers: tuple[str, ...]  # a style for each input; empty where it holds no integers


class Sampler:
    """Seeded: the same model gets the same samples. Iterating raises `RunError` if it accepts none."""

    def __init__(
        self,
        specs: Sequence[Spec],
        run: Run,
        *,
        is_large: bool,
        is_random: bool,
        repairs: Sequence[Callable[[Arrays], Arrays]] = (),
    ) -> None:
        self._repairs = repairs
        self._specs, self._run, self._is_large, self._is_random = specs, run, is_large, is_random
        self._styles = [values.integer_styles(spec, specs) for spec in specs]
        self._rng = np.random.default_rng(0)
        self._accepted: list[_Choice] = []
        self._mentioned: list[int] = []
        self._tolerated: set[str] = set()
        self._errors: list[RunError] = []

    def __iter__(self) -> Iterator[Sample]:
        for turn in range(len(values.FLOAT_STYLES) if self._specs else 1):
            if sample := self._search(turn):
                yield sample
            elif not self._accepted:
                raise self._errors[0]

    def _search(self, turn: int) -> Sample | None:
        flawed: list[tuple[set[str], _Choice, Sample]] = []
        least = 0.0  # the length below which a sequence is likely to be cropped away
        for choice in self._choices(turn):
            if (length := sizes.open_length(self._specs, choice.shapes)) and length < least:
                continue
            if sum(isinstance(error, Crashed | Stopped) for error in self._errors) >= _MOST_CRASHES:
                break
            feed = self._feed(choice, turn)
            try:
                sample = Sample(feed, self._run(feed))
            except RunError as error:
                self._errors.append(error)
                self._mentioned += [n for n in map(int, re.findall(r"\b\d{1,5}\b", str(error))) if n > 1][:6]
                continue
            flaws = {name for name, array in sample.expected.items() if _is_flawed(array)}
            flawed.append((flaws - self._tolerated, choice, sample))
            if not flawed[-1][0] or len(flawed) == _MOST_FLAWED:
                break
            if not any(array.size for array in sample.expected.values()):
                least = 3 * length
        if not flawed:
            return None
        flaws, choice, sample = min(flawed, key=lambda entry: len(entry[0]))
        self._tolerated |= flaws
        self._accepted.append(choice)
        return sample

    def _choices(self, turn: int) -> Iterator[_Choice]:
        floats = values.FLOAT_STYLES[turn]
        if turn == 1 and any("pixels" in spec.hint.roles for spec in self._specs):
            floats = "pixels"
        known = [choice.shapes for choice in self._accepted]
        has_open_dims = any(spec.has_open_dims for spec in self._specs)
        if turn < 3 and (has_open_dims or not known):
            plans = sizes.candidates(self._specs, turn, self._is_large, self._mentioned, self._rng)
            deadline = time.monotonic() + _SECONDS_PER_SAMPLE
            for number, shapes in enumerate(itertools.islice(plans, 40 if self._is_large else 150)):
                if time.monotonic() > deadline or (number and not has_open_dims):
                    break
                if shapes not in known:
                    first_draws = 12 if has_open_dims else 200
                    draws = 4 if number else first_draws
                    yield from self._variations(shapes, floats, turn, draws, is_first=not number)
        if known:
            earlier = self._accepted[turn % min(len(known), 2)]
            yield from self._variations(earlier.shapes, floats, turn, 30, True)
            yield from [earlier] * 10

    def _variations(
        self, shapes: sizes.Shapes, floats: str, turn: int, draws: int, is_first: bool
    ) -> Iterator[_Choice]:
        """The likeliest styles, then the same style for all that is uncertain, then random ones."""
        likeliest = tuple(
            "signed" if turn % 3 == 1 and styles[:1] == ["positive"] else "".join(styles[:1])
            for styles in self._styles
        )
        safer = "normal" if floats in ("large", "pixels") and self._accepted else "unit"
        if self._accepted and self._accepted[0].floats == "unit":
            safer = "unit"
        yield _Choice(shapes, floats, likeliest)
        has_floats = any(spec.dtype.kind == "f" and not style for spec, style in zip(self._specs, likeliest))
        if has_floats and floats != safer and (is_first or not self._is_large):
            yield _Choice(shapes, safer, likeliest)
        for draw in range(1, draws if any(self._styles) else 1):
            if draw == 1 and self._accepted:
                integers = self._accepted[-1].integers
            else:
                integers = tuple(self._other_style(each, draw if is_first else 99) for each in self._styles)
            yield _Choice(shapes, safer if draw % 4 == 3 else floats, integers)

    def _other_style(self, styles: list[str], draw: int) -> str:
        if not styles:
            return ""
        if styles[0] != "positive" and self._rng.random() < 0.6:  # the graph told us, so it is seldom wrong
            return styles[0]
        return {1: "factors", 2: "counts", 3: "bits"}.get(draw) or styles[self._rng.integers(len(styles))]

    def _feed(self, choice: _Choice, turn: int) -> Arrays:
        data = [math.prod(shape) for shape, style in zip(choice.shapes, choice.integers) if style != "shape"]
        feed: dict[str, Any] = {}
        for spec, shape, style in zip(self._specs, choice.shapes, choice.integers):
            if spec.dtype.kind == "b":  # in a graph with random ops, a switch is likely that for training
                is_on = self._rng.random() < (0, 1, 0.5)[min(turn, 2)] and not self._is_random
                style = "true" if is_on else "false"
            arguments = self._rng, spec, shape, style or choice.floats, max(data, default=1)
            if spec.is_sequence:
                feed[spec.name] = [values.make(*arguments) for _ in range(3 - turn % 2)]
            elif self._is_random and spec.dtype.kind == "f" and not shape and choice.floats != "unit":
                feed[spec.name] = np.ones((), spec.dtype)  # the share that dropout keeps
            else:
                feed[spec.name] = values.make(*arguments)
        for repair in self._repairs:
            feed = repair(feed)
        return feed


def _is_flawed(array: Array) -> bool:
    """Whether an output suggests that the input is not one that the model is meant for."""
    if array.dtype.kind != "f":
        return not array.size
    return not array.size or not np.isfinite(array).all() or (array.size > 1 and not array.any())
