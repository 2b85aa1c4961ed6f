"""Choosing an order for every site.

One move takes a layout that some tensor is wanted or made in, carries it through the region around that
tensor, and lets a minimum cut decide which sites take it on. With two layouts that is exact.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import groupby

from flow2onnx.optimizer.transposes.axes import Order
from flow2onnx.optimizer.transposes.layout_cost import RESHAPE_COST, Port, Site, Tensor
from flow2onnx.optimizer.transposes.min_cut import SINK, SOURCE, UNCUTTABLE, Network
from flow2onnx.rewrite.patterns import Perm

Proposal = dict[Site, Order]
Region = dict[Tensor, Perm]


def plan(tensors: Iterable[Tensor]) -> dict[Site, Order]:
    """Make moves from these tensors while the cost falls. Gives each changed site's former order."""
    former: dict[Site, Order] = {}
    seeds = list(tensors)
    while seeds:
        tried: set[tuple[Tensor, Perm]] = set()
        changed: dict[Tensor, None] = {}
        for tensor in seeds:
            missing = tensor.missing_layouts()
            for layout in missing and [*missing, tensor.made_layout()]:
                if (tensor, layout) not in tried:
                    proposal, region = _spread(tensor, layout, tried)
                    switched = _switch_the_best(proposal) or _switch_the_best(_agreeing(proposal, region))
                    if switched:
                        former |= {site: order for site, order in switched.items() if site not in former}
                        changed |= dict.fromkeys(region)
        seeds = list(changed)
    return former


def _spread(seed: Tensor, layout: Perm, tried: set[tuple[Tensor, Perm]]) -> tuple[Proposal, Region]:
    """The order that each site of the region needs for `seed` to have `layout` with no transpose."""
    orders: Proposal = {}
    reached: Region = {}
    certain: deque[tuple[Site, Order]] = deque()
    guessed: deque[tuple[Site, Order]] = deque()  # from a tensor that lacks some of the site's axes

    def reach(tensor: Tensor, layout: Perm) -> None:
        reached[tensor] = layout
        tried.add((tensor, layout))
        for port in [*tensor.readers, *filter(None, [tensor.maker])]:
            if port.site not in orders and (order := _order_for(port, layout)) and port.site.accepts(order):
                if len(set(port.labels)) == len(order):
                    certain.append((port.site, order))
                elif order != port.site.order:
                    guessed.append((port.site, order))

    reach(seed, layout)
    while certain or guessed:
        site, order = (certain or guessed).popleft()
        if site not in orders:
            orders[site] = order
            for port in site.ports:
                if port.tensor not in reached:
                    reach(port.tensor, port.layout(order))
    return {site: order for site, order in orders.items() if order != site.order}, reached


def _agreeing(proposal: Proposal, region: Region) -> Proposal:
    """The proposal without its conflicted sites, whose cost a cut overrates. Empty if there are none.

    In x + Transpose(x), no order of the Add suits both inputs, so the Add is conflicted.
    """
    agreeing = {
        site: order
        for site, order in proposal.items()
        if all(port.layout(order) == region[port.tensor] for port in site.ports)
    }
    return agreeing if len(agreeing) < len(proposal) else {}


def _order_for(port: Port, layout: Perm) -> Order | None:
    """The order in which the site has the port's tensor in `layout`. None if that would split a block.

    A label that the tensor lacks stays behind its present neighbour. A ReduceSum over axis 1 has the output
    labels (0, 2, 3); to give that output as (0, 3, 2), it runs in the order (0, 1, 3, 2).
    """
    labels, current = port.labels, port.site.order
    axes = [port.through.index(axis) for axis in layout]
    if len(set(labels)) == len(labels):
        order = [labels[axis] for axis in axes]
    else:
        units = port.tensor.units
        bound = [axis for axis in axes if port.through[axis] not in units or labels.count(labels[axis]) == 1]
        blocks = [list(block) for _, block in groupby(bound, labels.__getitem__)]
        order = [labels[block[0]] for block in blocks]
        if len(set(order)) < len(order) or any(block != sorted(block) for block in blocks):
            return None
    for index, label in enumerate(current):
        if label not in order:
            order.insert(order.index(current[index - 1]) + 1 if index else 0, label)
    return tuple(order)


def _switch_the_best(proposal: Proposal) -> dict[Site, Order]:
    """Give the cheapest subset of the sites their proposed order. Gives the orders that they had."""
    network = Network()
    vertices = {site: network.vertex() for site in proposal}  # on the sink's side means switched
    tensors = list({port.tensor: None for site in proposal for port in site.ports})
    for tensor in tensors:
        if tensor.units:
            _add_cost(network, vertices, proposal, tensor, tensor.in_memory, tensor.cost)
        _add_cost(network, vertices, proposal, tensor, tuple, RESHAPE_COST + tensor.cost * (not tensor.units))
    for site, vertex in vertices.items():
        if gain := site.cost(site.order) - site.cost(proposal[site]):
            network.edge(*((vertex, SINK) if gain > 0 else (SOURCE, vertex)), abs(gain))
    sink_side = network.sink_side()
    former = {site: site.order for site, vertex in vertices.items() if vertex in sink_side}
    # The network never underrates a choice and rates "no change" exactly; the smallest cut changes nothing
    # unless that is a gain.
    for site in former:
        site.order = proposal[site]
    return former


def _add_cost(
    network: Network,
    vertices: dict[Site, int],
    proposal: Proposal,
    tensor: Tensor,
    key: Callable[[Perm], Perm],
    cost: int,
) -> None:
    """Charge `cost` for each layout, told apart by `key`, that a reader wants and the maker does not give.

    Readers that want the same layout share one Transpose. So if A and B both want NHWC unless they switch,
    and the maker gives NHWC unless it switches, the edges are A -> anyone and B -> anyone, which cannot be
    cut, and anyone -> maker at `cost`. It is paid once if the maker switches and either reader does not.
    """

    def layouts(port: Port) -> tuple[Perm, Perm]:
        """Without and with the switch."""
        kept = key(port.layout(port.site.order))
        return kept, key(port.layout(proposal[port.site])) if port.site in proposal else kept

    made = layouts(tensor.maker) if tensor.maker else (key(tensor.given),) * 2
    always = {key(layout): None for layout in tensor.wanted}
    wanting: dict[tuple[Perm, int], list[int]] = defaultdict(list)
    for port in tensor.readers:
        options = layouts(port)
        if options[0] == options[1]:
            always[options[0]] = None
        else:
            for state, layout in enumerate(options):
                wanting[layout, state].append(vertices[port.site])
    for layout in always:
        wanting.pop((layout, 0), None)
        wanting.pop((layout, 1), None)
        if layout in made:  # a reader that has no choice is a vertex fixed on one side
            state = made.index(layout)
            wanting[layout, state] = [SINK if state else SOURCE]

    for (layout, state), readers in wanting.items():
        if made[0] == made[1] == layout:
            continue
        never = SOURCE if state else SINK
        maker = vertices[tensor.maker.site] if tensor.maker and made[state] == layout else never
        anyone = readers[0] if len(readers) == 1 else network.vertex()
        edges = [(reader, anyone, UNCUTTABLE) for reader in readers if reader != anyone]
        for tail, head, capacity in [*edges, (anyone, maker, cost)]:
            network.edge(*((head, tail) if state else (tail, head)), capacity)
