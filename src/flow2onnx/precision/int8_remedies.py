"""The order in which int8's layers go back to float32, if the budget is missed: the cheapest help first.

The order follows the error that goes away for each unit of cost. Going by the error alone would be worse, for
two reasons. Layers differ a hundredfold in the time that 8 bits save. And a float32 layer between integer
ones has *borders*, at which each tensor is converted and changes its layout. That can take longer than the
layer does. Counting the borders as a cost makes the float32 layers lie together.

The layers *at* a tensor are the integer layers that compute it or read it in 8 bits.

Costs are estimated from sizes and not timed, so that the same command writes the same file. Their unit is the
time of one multiplication and addition in float32. The figures come from profiles of onnxruntime on x86.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from flow2onnx.builder import Builder
from flow2onnx.ir import Node, Value
from flow2onnx.precision.int8_layers import WEIGHTED, main_node, readers_behind_moves
from flow2onnx.precision.scheme import Remedy, is_heavy, stored
from flow2onnx.precision.search import Ranked
from flow2onnx.precision.weights import channel_axis

_SAVED_SHARE = 0.7  # the share of a product's time that an integer kernel saves
# A kernel that sums over fewer channels than this, such as a depthwise one, is hardly faster on integers.
_FEW_CHANNELS, _SAVED_WITH_FEW_CHANNELS = 8, 0.1
_PER_WEIGHT = 8  # the cost of a weight's three more bytes in float32, which are stored and read in each run
_PER_ELEMENT = 1  # the cost of holding one element of a layer's inputs or result in float32
_PER_ELEMENT_AT_A_BORDER = 64  # the cost of converting one element between 8 bits and float32
# A step that removes borders may save time. Its cost is still taken as at least this share of its layers'.
_LEAST_SHARE = 0.1

_Step = tuple[Node, ...]  # layers that go back to float32 together


def cheapest_first(
    ranking: Sequence[Ranked[Node]], tensors: Mapping[Node, Sequence[Value]], sizes: Mapping[Value, int]
) -> list[Remedy]:
    """Return a remedy for each ranked layer, in the order in which the search should take them.

    `tensors` holds what each integer layer reads or gives in 8 bits, and `sizes` their numbers of elements.
    Of the layers that are products or have weights, the one with the least error comes last. The search never
    takes that remedy, since the file would then gain nothing.
    """
    plan = _Plan(ranking, tensors, sizes)
    last = [layer for layer, _ in ranking if is_heavy(main_node(layer))][-1:]
    return [remedy for step in plan.best_steps(sparing=last) for remedy in plan.take(step)]


class _Plan:
    """Keeps track of the layers that are still lowered, and of what a further step would gain and cost.

    A *step* takes layers back to float32. A tensor is rounded as long as any layer at it is lowered, so a
    step is either a single layer, or all the layers at one tensor.
    """

    def __init__(
        self,
        ranking: Sequence[Ranked[Node]],
        tensors: Mapping[Node, Sequence[Value]],
        sizes: Mapping[Value, int],
    ) -> None:
        self._sizes = sizes
        self._own_errors = dict(ranking)
        self._tensors = {layer: list(dict.fromkeys(tensors.get(layer, ()))) for layer, _ in ranking}
        self._costs = {layer: _cost(layer, tensors.get(layer, ()), sizes) for layer, _ in ranking}
        self._lowered = set(self._own_errors)
        self._layers_at: dict[Value, list[Node]] = defaultdict(list)
        for layer, values in self._tensors.items():
            for value in values:
                self._layers_at[value].append(layer)
        self._lowered_at = {value: len(layers) for value, layers in self._layers_at.items()}
        self._always_borders = set(filter(self._has_a_float_end, self._layers_at))
        self._shared_errors = self._move_errors_to_tensors()

    def _has_a_float_end(self, value: Value) -> bool:
        """Tell whether a node that is never lowered gives or reads the tensor."""
        layers = self._layers_at[value]
        return value.node not in layers or not readers_behind_moves(value) <= set(map(main_node, layers))

    def _move_errors_to_tensors(self) -> dict[Value, float]:
        """Return the error from rounding each tensor, and take it out of the errors of the layers at it.

        Each layer was measured alone, with all its tensors rounded. So an error that all the layers at a
        tensor have is put down to that tensor. If the layer that computes it has the error 5, and the one
        that reads it has 4, then the tensor gets 4, and the layers keep 1 and 0.
        """

        def common(value: Value) -> float:
            return min(self._own_errors[layer] for layer in self._layers_at[value])

        errors = dict.fromkeys(self._layers_at, 0.0)
        shared = [value for value, layers in self._layers_at.items() if len(layers) > 1]
        for value in sorted(shared, key=common, reverse=True):
            errors[value] = common(value)
            for layer in self._layers_at[value]:
                self._own_errors[layer] -= errors[value]
        return errors

    def best_steps(self, sparing: Collection[Node]) -> Iterator[_Step]:
        """Yield the step with the most gain for its cost, again and again. The caller has to `take` each.

        The layers in `sparing` are left for the very end.
        """
        groups = [*((layer,) for layer in self._own_errors), *map(tuple, self._layers_at.values())]
        groups = [step for step in dict.fromkeys(groups) if not any(layer in step for layer in sparing)]
        affected: dict[Node, set[_Step]] = defaultdict(set)  # the steps whose worth changes with a layer
        for step in groups:
            neighbours = (each for value in self._left_lowered(step) for each in self._layers_at[value])
            for layer in (*step, *neighbours):
                affected[layer].add(step)
        worths = {step: self._worth(step) for step in groups}
        while worths:
            best = self._still_lowered(max(worths, key=worths.__getitem__))
            yield best
            for step in set().union(*(affected[layer] for layer in best)) & worths.keys():
                if rest := self._still_lowered(step):
                    worths[step] = self._worth(rest)
                else:
                    del worths[step]
        yield from ((layer,) for layer in sparing)

    def take(self, step: _Step) -> list[Remedy]:
        """Mark these layers as float32, and return a remedy for each.

        The last remedy gets the whole error of the step, since a tensor is rounded until all of it is taken.
        """
        error = self._error_removed(step)
        self._lowered -= set(step)
        self._lowered_at |= self._left_lowered(step)
        return [*(Remedy(layer, 0.0) for layer in step[:-1]), Remedy(step[-1], error)]

    def _worth(self, step: _Step) -> float:
        """Return the error that the step removes, divided by its cost, which includes that of new borders."""
        cost = sum(self._costs[layer] for layer in step)
        borders = sum(
            self._border(value, left) - self._border(value, self._lowered_at[value])
            for value, left in self._left_lowered(step).items()
        )
        return self._error_removed(step) / max(cost + borders, _LEAST_SHARE * cost)

    def _error_removed(self, step: _Step) -> float:
        exact = [value for value, left in self._left_lowered(step).items() if not left]
        return sum(map(self._own_errors.__getitem__, step)) + sum(map(self._shared_errors.__getitem__, exact))

    def _border(self, value: Value, lowered: int) -> int:
        """Return the cost of converting the tensor, if so many of the layers at it are lowered."""
        is_needed_in_float32 = value in self._always_borders or lowered < len(self._layers_at[value])
        return _PER_ELEMENT_AT_A_BORDER * self._sizes[value] if lowered and is_needed_in_float32 else 0

    def _left_lowered(self, step: _Step) -> dict[Value, int]:
        """Return each tensor at the step's layers, with the number of lowered layers that it would keep."""
        taken = Counter(value for layer in step for value in self._tensors[layer])
        return {value: self._lowered_at[value] - count for value, count in taken.items()}

    def _still_lowered(self, step: _Step) -> _Step:
        return tuple(layer for layer in step if layer in self._lowered)


def _cost(layer: Node, tensors: Sequence[Value], sizes: Mapping[Value, int]) -> float:
    """Estimate how much more a layer costs in float32 than lowered.

    A layer without `tensors` computes in float32 either way, and lowering only stores its weights in 8 bits.
    """
    node = main_node(layer)
    constants = filter(Builder.is_weight, filter(None, map(stored, node.inputs)))
    cost = 1.0 + _PER_WEIGHT * sum(each.array().size for each in constants)
    cost += _PER_ELEMENT * sum(sizes[value] for value in tensors)
    if not tensors or node.op not in WEIGHTED:
        return cost
    weight = (stored(node[1]) or node[1]).array()
    outputs = weight.shape[channel_axis(node, 1)]
    if node.op == "Conv":
        products, channels = sizes[layer.output] * weight.size // outputs, weight.shape[1]
    else:
        products, channels = sizes[node[0]] * outputs, weight.size // outputs
    return float(cost + products * (_SAVED_WITH_FEW_CHANNELS if channels < _FEW_CHANNELS else _SAVED_SHARE))
