"""Computing the tensors inside a graph, which a normal run does not give.

`compute` does that for an ONNX graph in memory, and `fetch` for a source in TensorFlow. Both are used on a
graph that has just gone wrong, so if a part of it fails, they return the tensors of the other parts.
"""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from flow2onnx.builder import Builder
from flow2onnx.ir import Model, Value
from flow2onnx.ir.dtypes import UNKNOWN, is_narrow
from flow2onnx.ir.graph import Origin
from flow2onnx.onnx_file.encoder import encode
from flow2onnx.onnx_file.streams import ExternalData
from flow2onnx.runtimes import Array, Arrays, onnxruntime
from flow2onnx.runtimes.child_process import Child, ChildRunner
from flow2onnx.runtimes.errors import RunError, Stopped
from flow2onnx.targets import ONNXRUNTIME, lower
from flow2onnx.writer import LARGEST_FILE

Tensors = dict[Value, Array]
_MOST_FAILED_FETCHES = 40  # After so many failed requests, `fetch` returns what it has.


def is_computed(b: Builder, value: object) -> bool:
    """Tell whether this is a tensor that the main graph computes, and that we can get as an array."""
    if not isinstance(value, Value) or value.dtype is UNKNOWN or value.type_proto:
        return False
    if is_narrow(value.dtype):  # onnxruntime cannot hand that to NumPy.
        return False
    return value.node is not None and value.node.graph is b.model.graph


@contextmanager
def _as_file(model: Model, child: Child) -> Iterator[Path]:
    """Write a lowered model to a temporary file for `child`, so that we hold no copy of its weights."""
    with TemporaryDirectory(prefix="flow2onnx-", ignore_cleanup_errors=True) as folder:
        streams = {"model.onnx": encode(model)}
        if streams["model.onnx"].size > LARGEST_FILE:
            external = ExternalData("weights")
            streams = {"model.onnx": encode(model, external), external.location: external.content}
        for name, stream in streams.items():
            with Path(folder, name).open("wb") as file:
                file.writelines(stream.chunks())
        try:
            yield Path(folder, "model.onnx")
        finally:
            child.unload()


def compute(b: Builder, values: list[Value], feed: Arrays, child: Child) -> tuple[Tensors, Origin | None]:
    """Run the graph in onnxruntime, and return the arrays of `values`.

    If the run fails, a bisection finds the first node that fails. The result is then the arrays that are
    computed before that node, and the node's origin. The graph of `b` is changed, and cannot be used again.
    """
    model, graph = b.model, b.model.graph
    named = {f"tensor {index}": value for index, value in enumerate(dict.fromkeys(values))}
    old_count = len(graph.outputs)  # The model's own outputs are replaced by `values`.
    for name, value in named.items():
        b.output(value, name)
    del graph.sink.inputs[:old_count]
    del model.output_names[:old_count]
    lower(b, ONNXRUNTIME)
    nodes = graph.nodes
    outputs = dict(zip(named, graph.outputs))
    arrays: Tensors = {}

    def fails(count: int) -> bool:
        """Tell whether running the first `count` nodes fails. If not, add their results to `arrays`."""
        graph.nodes = nodes[:count]
        made = {value for node in graph.nodes for value in node.outputs}
        model.output_names = [name for name, value in outputs.items() if value in made]
        graph.sink.inputs = [outputs[name] for name in model.output_names]
        if not model.output_names:
            return False
        try:
            with _as_file(model, child) as path:
                optimized = False  # We want each node's own result.
                results = child.open(onnxruntime.Runner, path, optimized).run(feed)
        except Stopped:
            raise
        except RunError:
            return True
        arrays.update((named[name], array) for name, array in results.items())
        return False

    if not fails(len(nodes)):
        return arrays, None
    smallest_failing_count = bisect.bisect_left(range(len(nodes)), True, key=fails)
    return arrays, nodes[smallest_failing_count - 1].origin


def fetch(runner: ChildRunner, feed: Arrays, tensors: Sequence[str]) -> Arrays:
    """Return those of the named tensors that the source can compute.

    One tensor that TensorFlow cannot give, such as one in a branch that is not taken, fails the whole
    request. So a request that fails is split in halves, and each half is tried by itself.
    """
    arrays: Arrays = {}
    pending = [tensors]
    failures = 0
    while pending and failures < _MOST_FAILED_FETCHES:
        part = pending.pop()
        try:
            arrays |= runner.call("evaluate", feed, part)
        except Stopped:
            raise
        except RunError:
            failures += 1
            if len(part) > 1:
                middle = len(part) // 2
                pending += [part[middle:], part[:middle]]
    return arrays
