"""Running a graph that calls its functions very many times, without a copy of them for each call.

TensorFlow inlines calls before it runs a graph. If each of 16 functions calls the next one twice, that takes
gigabytes and minutes. Left as calls, the same ops run in a second.
"""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from flow2onnx.readers.protobuf import schema
from flow2onnx.readers.protobuf.schema import Message

MOST_COPIES = 20_000  # If inlining would add more nodes than this, it is turned off.
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def copies_by_inlining(graph_def: Message) -> int:
    """Return how many nodes a graph would gain if each call had its own copy of its function.

    Only the ops in `_CALLS` are followed, so the calls in the body of an If or a While are not counted.
    """
    bodies = {function.signature.name: function.node_def for function in graph_def.library.function}

    def callees(nodes: Iterable[Message]) -> list[str]:
        names = (entry.value.func.name for node in nodes if node.op in _CALLS for entry in node.attr)
        return [name for name in names if name in bodies]

    called = {name: callees(body) for name, body in bodies.items()}
    sizes: dict[str, int] = {}
    try:
        for name in TopologicalSorter(called).static_order():
            sizes[name] = len(bodies[name]) + sum(sizes[callee] for callee in called[name])
    except CycleError:  # TensorFlow refuses such a graph by itself
        return 0
    return sum(sizes[name] for name in callees(graph_def.node)) - sum(map(len, bodies.values()))


def configure_calls(graph_def: Message, config: bytes) -> None:
    """Set this serialized ConfigProto on each call. A call that is not inlined ignores the session's."""
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in nodes:
            if node.op in _CALLS:
                own = schema.entries(node.attr).get("config_proto")
                (node.attr.add(key="config_proto").value if own is None else own).s = config
