"""Giving one name in the file to the dims of several inputs that the model forces to be equal.

    token_ids[token_ids_batch, token_ids_sequence]           ->  token_ids[batch, sequence]
    padding_mask[padding_mask_batch, padding_mask_sequence]  ->  padding_mask[batch, sequence]

These are only *labels*, which the writer puts in the place of the symbols. The graph keeps the symbols apart,
so no rewrite depends on them.

Dims are equal where an op demands it, as Concat does. Broadcasting does not, since either dim may be 1, and
users rely on that to score one query against many items. The exception is a text: its ids, its mask and its
cache meet only by broadcasting, but they all describe the same tokens.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, takewhile
from typing import NamedTuple

from flow2onnx.builder.dim_equations import DimEquations, DimPair, broadcast_pairs, forced_pairs
from flow2onnx.ir import Model, Node
from flow2onnx.ir.dims import Dim, Expr, broadcast_operands, substituted, symbol, symbols_in
from flow2onnx.source.graph import SourceInput
from flow2onnx.translate.dim_names import BATCH, SEQUENCE, as_identifier, axis_names, is_per_token, unlike

_PAST = "past_sequence"


class _InputDim(NamedTuple):
    """A dynamic dim of an input, for which we have made up the name."""

    tensor: str
    role: str  # the end of that name, such as "batch" or "height"


def find_dim_labels(model: Model, inputs: Sequence[SourceInput]) -> dict[str, Dim]:
    """Return the label for each symbol that `dim_names.py` made up, or nothing if no dims are equal."""
    shapes = {value.name: value.known_shape or () for value in model.graph.inputs}
    made_up: dict[str, _InputDim] = {}
    axis_of: dict[str, int] = {}
    for given in inputs:
        for axis, (dim, role) in enumerate(zip(shapes.get(given.name, ()), axis_names(given))):
            if isinstance(dim, Expr):
                axis_of[str(dim)] = axis
                if given.shape and given.shape[axis] is None:
                    made_up[str(dim)] = _InputDim(given.name, role)
    if len({dim.tensor for dim in made_up.values()}) < 2:
        return {}

    named_by_user = axis_of.keys() - made_up.keys()
    texts = [shapes[given.name] for given in inputs if is_per_token(given) and given.name in shapes]
    lengths = {str(length) for _, length in texts if isinstance(length, Expr)}
    forced = _between_symbols(
        [*model.equal_dims, *(p for node in model.graph.nodes for p in forced_pairs(node))]
    )
    broadcast = _broadcasts_of_features(model) if _embeds_one_of(model, texts) else []
    of_lengths = [pair for pair in broadcast if lengths & (symbols_in(pair[0]) | symbols_in(pair[1]))]
    equations = DimEquations(axis_of, named_by_user)
    count = -1
    while count < len(equations.solved):  # one solution can make another equation solvable
        count = len(equations.solved)
        for left, right in [*forced, *of_lengths, *_batches_of_one_text(texts, broadcast, equations.solved)]:
            equations.equate(left, right)
    if not equations.solved:
        return {}

    # In a sum such as `past + new`, a symbol that is not the length of a text is the length of a cache.
    for name in {name for pair in of_lengths for dim in pair for name in _addends(dim)} - lengths:
        if name in made_up:
            made_up[name] = made_up[name]._replace(role=_PAST)
    return _labels(made_up, equations.solved, named_by_user)


def _between_symbols(pairs: Iterable[DimPair]) -> list[DimPair]:
    """Keep each pair of two different dynamic dims once, and drop those with a number."""
    return [(a, b) for a, b in dict.fromkeys(pairs) if isinstance(a, Expr) and isinstance(b, Expr) and a != b]


def _embeds_one_of(model: Model, shapes: Sequence[Sequence[Dim]]) -> bool:
    """Tell whether ids of one of these shapes pick rows of a table. Without that, they are no text."""
    lookups = (node for node in model.graph.nodes if node.op == "Gather")
    return any(len(node[0].static_shape or ()) == 2 and node[1].known_shape in shapes for node in lookups)


def _broadcasts_of_features(model: Model) -> list[DimPair]:
    """Return the dims that are broadcast or reshaped to each other, in tensors of three or more dims.

    At that rank, ids have become embeddings, and a padding mask has become an attention mask. Tensors of two
    dims are left out, since integer matrices that are broadcast as they are need not be a text.
    """
    nodes = [
        node for node in model.graph.nodes if node.outputs and len(node.outputs[0].known_shape or ()) > 2
    ]
    pairs = _between_symbols(pair for node in nodes for pair in (*broadcast_pairs(node), *_reshaped(node)))
    groups = [(*broadcast_operands(left), *broadcast_operands(right)) for left, right in pairs]
    return _between_symbols(pair for group in groups for pair in combinations(group, 2))


def _reshaped(node: Node) -> Iterable[DimPair]:
    """Pair a matrix's two dims with those of its Reshape, if all the other dims of the result are 1.

    Such a Reshape is taken to only insert axes, as when a mask [batch, length] becomes [batch, 1, 1, length].
    """
    if node.op != "Reshape" or node[0].known_shape is None:
        return ()
    before, after = ([dim for dim in value.shape if dim != 1] for value in (node[0], node.output))
    is_swapped = before[:1] == after[1:] or before[1:] == after[:1]
    return zip(before, after) if len(before) == len(after) == node[0].rank == 2 and not is_swapped else ()


def _batches_of_one_text(
    texts: Sequence[Sequence[Dim]], broadcast: Sequence[DimPair], solved: Mapping[str, Dim]
) -> list[DimPair]:
    """Return the batch dims of those per-token inputs that are broadcast together and have tied lengths.

    Lengths are tied if they are equal, or if one is a sum with the other. A query and a document have two
    free lengths, and so keep two batches.
    """
    length_of = {batch: substituted(length, solved) for batch, length in texts}
    pairs = [(a, b) for a, b in broadcast if a in length_of and b in length_of]
    return [
        (a, b)
        for a, b in pairs
        if length_of[a] == length_of[b] or symbols_in(length_of[a]) & symbols_in(length_of[b])
    ]


def _addends(dim: Dim) -> set[str]:
    """Return the symbols of a plain sum of several, such as `past + new`, and none for any other dim."""
    names = symbols_in(dim)
    return names if len(names) > 1 and dim == sum(map(symbol, names)) else set()


def _labels(
    made_up: Mapping[str, _InputDim], solved: Mapping[str, Dim], named_by_user: set[str]
) -> dict[str, Dim]:
    """Name each group of equal dims after its role, and express the solved dims in those names.

    If several groups have one role, each gets a prefix: `encoder_sequence` and `decoder_sequence`.
    """
    groups: dict[str, list[_InputDim]] = defaultdict(list)  # by the unsolved symbol that they all equal
    for name, dim in made_up.items():
        free_symbol = str(solved.get(name, name))
        if free_symbol in made_up:
            groups[free_symbol].append(dim)
    roles = {name: min((dim.role for dim in group), key=_rank_of_role) for name, group in groups.items()}
    counts = Counter(roles.values())
    taken = set(named_by_user)
    labels: dict[str, Dim] = {}
    for name, role in roles.items():
        prefix = _shared_start([dim.tensor for dim in groups[name]]) + "_" if counts[role] > 1 else ""
        label = unlike(prefix + role, taken)
        taken.add(label)
        labels[name] = symbol(label)
    return labels | {name: substituted(solution, labels) for name, solution in solved.items()}


def _rank_of_role(role: str) -> int:
    """Return the sort key that picks a group's role. One such as "width" comes last, as it is a guess."""
    telling = (_PAST, SEQUENCE, BATCH)
    return telling.index(role) if role in telling else len(telling)


def _shared_start(tensors: Sequence[str]) -> str:
    """Return the words with which all these names start, or else the first name."""
    names = [as_identifier(tensor).split("_") for tensor in tensors]
    shared = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*names))]
    return "_".join(shared or names[0])
