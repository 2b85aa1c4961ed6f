"""Making generated token ids resemble text, for a model that looks them up in an embedding.

Ids that are drawn evenly are nearly all rare words. Real text is mostly frequent ones, and is framed by
markers such as BERT's [SEP], at which some activations are a hundred times their usual size. Without those,
outlier channels are missed, and the error looks far smaller than it is on text.

No tokenizer is at hand, so both kinds are found from the model. Frequent words are taken to be those whose
embeddings have the smallest norms, as is usual after training. Markers are looked for among the first and the
last ids of the vocabulary, and are those that make the activations largest.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flow2onnx.builder import Builder, op_kinds
from flow2onnx.ir import Value
from flow2onnx.ir.dtypes import FLOAT32, Array
from flow2onnx.precision.probe import Probe
from flow2onnx.precision.scheme import stored, watch_name, watching
from flow2onnx.precision.weight_uses import matrix_of, picks_rows
from flow2onnx.runtimes import Arrays

_FEWEST_WORDS = 1000  # a smaller table is no vocabulary
_SHORTEST_TEXT = 4
_FREQUENT_WORDS, _SHARE_OF_FREQUENT_WORDS = 256, 0.6
_FIRST_IDS, _LAST_IDS = 256, 64  # among which markers are looked for
_MARKERS, _SHARE_OF_INNER_MARKERS = 4, 0.05
_MOST_RUNS = 48  # the model is run at most this often to find the markers
_KEEPING_IDS = {"Cast", "Clip", "Identity", "Max", "Min", *op_kinds.RESHAPES}


class Vocabulary(NamedTuple):
    """An input of ids, and the embedding in which they are looked up."""

    input: str
    table: Value


def find_vocabulary(b: Builder) -> Vocabulary | None:
    """Return the largest embedding that an input of the shape [batch, length] indexes, if any."""
    found = []
    for node in filter(picks_rows, b.model.graph.nodes):
        table, ids = stored(node[0]), node[1]
        while ids.node is not None and ids.node.op in _KEEPING_IDS:
            ids = ids.node[0]
        is_input = ids in b.model.graph.inputs and len(ids.known_shape or ()) == 2
        if table is not None and is_input and len(table.array()) >= _FEWEST_WORDS:
            found.append(Vocabulary(ids.name, table))
    return max(found, key=lambda each: len(each.table.array()), default=None)


def texts_like(b: Builder, vocabulary: Vocabulary, feeds: Sequence[Arrays]) -> Iterator[Array]:
    """Yield ids like those of a text for each feed. An id of 0 stays, since it may stand for padding."""
    table, random = vocabulary.table.array(), np.random.default_rng(0)
    squared_norms = np.einsum("ij,ij->i", table, table, dtype=FLOAT32)
    frequent = np.argsort(squared_norms, kind="stable")[:_FREQUENT_WORDS]
    largest = max(feeds, key=lambda feed: feed[vocabulary.input].size)
    markers = _markers(b, vocabulary, largest, frequent)
    for ids in (feed[vocabulary.input] for feed in feeds):
        draw = random.random(ids.shape)
        text = np.where(draw < _SHARE_OF_FREQUENT_WORDS, random.choice(frequent, ids.shape), ids)
        is_marker: Array = np.asarray(draw) < _SHARE_OF_INNER_MARKERS
        if ids.size and ids.shape[1] >= _SHORTEST_TEXT:
            is_marker[:, [0, -1]] = True
        if len(markers):
            text = np.where(is_marker, random.choice(markers, ids.shape), text)
        yield np.where(ids == 0, ids, text).astype(ids.dtype)


def _markers(b: Builder, vocabulary: Vocabulary, feed: Arrays, frequent: Array) -> Array:
    """Return the ids that make some product's input largest at their place, relative to the other places.

    Each run has the shapes of `feed`. Every second place holds a candidate, and the others frequent words.
    """
    ids, count = feed[vocabulary.input], len(vocabulary.table.array())
    products = [node for node in b.model.graph.nodes if matrix_of(node) and node[0].rank == 3]
    watched = list(dict.fromkeys(node[0] for node in products))
    if not watched or not ids.size or ids.shape[1] < _SHORTEST_TEXT:
        return np.zeros(0, int)
    probe, random = Probe(watching(b, watched).builder), np.random.default_rng(0)
    places = ids[:, 1::2].shape
    candidates = np.r_[
        count - _LAST_IDS : count, :_FIRST_IDS
    ]  # if runs are short, the end of this is not tried
    runs = min(-(-len(candidates) // ids[:, 1::2].size), _MOST_RUNS)
    relative_peaks = np.zeros(count)
    for tried in np.resize(candidates, (runs, *places)):
        text = random.choice(frequent, ids.shape).astype(ids.dtype)
        text[:, 1::2] = tried
        arrays = probe.run(feed | {vocabulary.input: text})
        for array in (arrays[watch_name(index)] for index in range(len(watched))):
            peaks = np.abs(array).max(axis=2, initial=0)
            if peaks.shape == ids.shape and (typical := np.median(peaks)) > 0:
                np.fmax.at(relative_peaks, tried, peaks[:, 1::2] / typical)
    return np.argsort(-relative_peaks, kind="stable")[:_MARKERS]
