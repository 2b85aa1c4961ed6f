"""Reading from the source graph what each input is meant to hold.

A model declares only the type and the shape of an input. But if an integer input is the index of a Gather
from 30,522 rows, it holds token ids below that number. `find_hints` collects such facts in a `Hint`.

A hint is only a guess, and a wrong one does no harm beyond a wasted run: the source refuses the feed, and the
sampler tries another. So the rules here go by the names of ops, and need not be exact. They use TensorFlow's
names and some of ONNX's. `stablehlo_view.py` renames StableHLO's ops to match.
"""

import math

from flow2onnx.readers.signatures import is_text_op
from flow2onnx.source.graph import SourceInput, SourceModel
from flow2onnx.verify.samples.hints.comparisons import MOST_THRESHOLDS, compared_sizes, thresholds_of
from flow2onnx.verify.samples.hints.lookups import add_lookup, table_keys
from flow2onnx.verify.samples.hints.roles import divides_a_prediction, roles_of, sets_sizes
from flow2onnx.verify.samples.hints.uses import Uses
from flow2onnx.verify.samples.hints.zeros import ZeroPaths
from flow2onnx.verify.samples.spec import Hint, Role

_TESTED_VALUES = {
    "IsNan": [math.nan],
    "IsNaN": [math.nan],
    "IsInf": [math.inf, -math.inf],
    "IsFinite": [math.nan, math.inf, -math.inf],
}


def find_hints(source: SourceModel) -> dict[str, Hint]:
    """Return the hint of each input, by its name. `source` must have its calls inlined."""
    uses = Uses(source.nodes)
    zero_paths = ZeroPaths(uses, source.inputs)
    return {each.name: _hint(uses, zero_paths, each) for each in source.inputs}


def _hint(uses: Uses, zero_paths: ZeroPaths, source_input: SourceInput) -> Hint:
    """Gather what every use of one input tells about it."""
    ref, is_text = source_input.ref, source_input.dtype.hasobject
    hint = Hint()
    all_uses = list(uses.of(ref))
    for use in all_uses:
        hint.roles.update(roles_of(uses, use))
        hint.special_values += _TESTED_VALUES.get(use.node.op, ())
        hint.thresholds += thresholds_of(uses, use)
        if use.is_direct:
            add_lookup(hint, uses, use, is_text)

    hint.roles.update(zero_paths.roles(ref.node))
    if source_input.dtype.kind == "f" and source_input.shape in ((), (1,)) and sets_sizes(uses, ref):
        if any(divides_a_prediction(uses, use) for use in all_uses):
            hint.roles |= {Role.SETS_SIZES, Role.SPEED}
        elif source_input.shape == ():
            hint.roles.add(Role.SETS_SIZES)
    if is_text and any(is_text_op(node.op) for node in uses.nodes.values()):
        hint.roles |= {Role.SENTENCES, Role.TOKENIZED}
    if is_text and (not hint.keys or Role.SENTENCES in hint.roles):
        # Text is often split or changed on its way to a table, where `uses` loses it. Any table may be meant.
        for node in uses.nodes.values():
            hint.keys += table_keys(uses, node)

    hint.keys = [key for key in hint.keys if isinstance(key, str) == is_text]
    hint.thresholds = list(dict.fromkeys(hint.thresholds))[:MOST_THRESHOLDS]
    hint.compared_sizes = compared_sizes(uses, ref, all_uses)
    return hint
