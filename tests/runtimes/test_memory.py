"""All child processes share one budget of memory."""

import pytest

from flow2onnx.runtimes import memory
from flow2onnx.runtimes.child_process import Child, Limits
from flow2onnx.runtimes.errors import Stopped
from flow2onnx.runtimes.memory import MemoryBudget

MEGABYTE = 2**20


def budget_of(monkeypatch, megabytes, nodes=0):
    monkeypatch.setattr(memory, "_BASE_BYTES", megabytes * MEGABYTE + memory._RESERVE_BYTES)
    return MemoryBudget(weight_bytes=0, held=0, nodes=nodes)


def holding(child, megabytes):
    """Open a runner that holds this much memory, and whose method `wait` takes some seconds."""
    fields = f"held=b'x' * {megabytes * MEGABYTE}, wait=__import__('time').sleep"
    return child.open(eval, f"__import__('types').SimpleNamespace({fields})")


def test_children_take_turns_when_they_do_not_fit_together(monkeypatch):
    with budget_of(monkeypatch, 300), Child() as first, Child() as second:
        holding(first, 10)
        holding(second, 10).call("wait", 0.1)
        assert first.memory() and second.memory()

        in_first = holding(first, 150)
        holding(second, 150).call("wait", 0.1)
        assert not first.memory() and second.memory() > 150 * MEGABYTE
        in_first.call("wait", 0.1)  # which loads it again
        assert not second.memory() and first.memory() > 150 * MEGABYTE


def test_a_run_may_take_what_the_budget_leaves_and_no_more(monkeypatch):
    with budget_of(monkeypatch, 250), Child() as child:
        runner = child.open(__import__, "builtins", limits=Limits(memory=MEGABYTE))
        allocate = "held = b'x' * ({} << 20); __import__('time').sleep({})"
        runner.call("exec", allocate.format(100, 0.1), {})
        with pytest.raises(Stopped):
            runner.call("exec", allocate.format(300, 60), {})


def test_children_of_a_graph_with_very_many_nodes_have_room_side_by_side(monkeypatch):
    assert memory.bytes_for_check(0, nodes=10_000) == memory.bytes_for_check(0)
    with budget_of(monkeypatch, 1, nodes=65_536), Child() as first, Child() as second:
        holding(first, 10)
        holding(second, 10).call("wait", 0.1)
        assert first.memory() and second.memory()
