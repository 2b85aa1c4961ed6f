"""The lines that list a model's inputs or outputs. A long list is folded by the pattern of its names.

    past.0.key: float32[batch, 3, past_0_length, 64]
    past.1.key: float32[batch, 3, past_1_length, 64]
    past.2.key: float32[batch, 3, past_2_length, 64]

become the one line

    past.N.key: float32[batch, 3, past_N_length, 64] for N = 0 to 2

No tensor is left out, since the caller has to feed them all.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from flow2onnx.cli.rows import tensor_text

_MOST_UNFOLDED = 12
_FEWEST_IN_A_FOLD = 3
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")  # without zeros in front, which N would lose


class ListedTensor(NamedTuple):
    name: str
    dtype: str | None
    shape: Sequence[int | str | None] | None


def tensor_lines(tensors: Sequence[ListedTensor], *, verbose: bool) -> list[str]:
    """Return a line for each tensor or, in a long list without `verbose`, one for each pattern."""
    if verbose or len(tensors) <= _MOST_UNFOLDED:
        return [tensor_text(*tensor) for tensor in tensors]
    choices = [_patterns(tensor) for tensor in tensors]
    counts = Counter(pattern for patterns in choices for pattern in patterns)
    best = [max(patterns, key=lambda pattern: counts[pattern], default="") for patterns in choices]
    chosen = Counter(best)
    numbers_by_line: dict[str, list[int]] = defaultdict(list)
    for tensor, patterns, pattern in zip(tensors, choices, best):
        if pattern and chosen[pattern] >= _FEWEST_IN_A_FOLD:
            numbers_by_line[pattern].append(patterns[pattern])
        else:
            numbers_by_line[tensor_text(*tensor)] = []
    return [
        f"{line} for N = {_ranges(numbers)}" if numbers else line for line, numbers in numbers_by_line.items()
    ]


def _patterns(tensor: ListedTensor) -> dict[str, int]:
    """Return a pattern for each number in a tensor's name, mapped to that number.

    A pattern is the tensor's line with N in the number's place, in its name and in the names of its dims.
    """
    patterns = {}
    for found in _NUMBER.finditer(tensor.name):
        name = f"{tensor.name[: found.start()]}N{tensor.name[found.end() :]}"
        in_dim_name = re.compile(rf"(?<=_){found[0]}(?=_)")
        shape = tensor.shape and [in_dim_name.sub("N", d) if isinstance(d, str) else d for d in tensor.shape]
        patterns[tensor_text(name, tensor.dtype, shape)] = int(found[0])
    return patterns


def _ranges(numbers: Sequence[int]) -> str:
    """Spell numbers in order, with each run of them as a range: `0 to 3, 7, 9 to 10`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ", ".join(f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
