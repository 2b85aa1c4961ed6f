"""Lets one test's child processes serve the next, as the workers of `flow2onnx repository` do.

Starting TensorFlow in a child takes longer than most tests. A test of the children themselves gets new ones
by the marker `own_children`.
"""

import os
import sys

import pytest

from flow2onnx.runtimes import child_process
from flow2onnx.runtimes.child_server import send

_MOST_IDLE = 5
_idle = {}


def _kind(child):
    """Tell which children are alike. They are, although pytest puts each test's name into the environment."""
    environment = {name: text for name, text in child._environment.items() if name != "PYTEST_CURRENT_TEST"}
    return child._preload, frozenset(environment.items()), child._python, tuple(sys.path)


def _end_all_but(count):
    while len(_idle) > count:
        child_process._end(_idle.pop(next(iter(_idle))))


@pytest.fixture(autouse=True)
def reused_children(request):
    if request.node.get_closest_marker("own_children"):
        _end_all_but(0)
        yield
        return
    send_preload = child_process.Child._send_preload

    def follow_into_the_tests_folder(child):
        if child._preload:
            send(child._process.stdin, "preload", (os.chdir, (os.getcwd(),)))
        send_preload(child)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child_process, "_idle", _idle)
        patch.setattr(child_process.Child, "_kind", property(_kind))
        patch.setattr(child_process.Child, "_send_preload", follow_into_the_tests_folder)
        yield
    _end_all_but(_MOST_IDLE)
