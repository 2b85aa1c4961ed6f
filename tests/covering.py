"""Which handlers a test runs. `test_every_op.py` asks for a test of each registered op.

An op counts if a row of a test module's `ROWS` uses it. A test that is no row says so itself:

@covers("RandomUniform", "RandomUniformInt")
def test_uniform_draws(opset): ...
"""

import functools
from contextlib import contextmanager
from unittest import mock

from flow2onnx.translate import translator


@contextmanager
def handled_ops():
    """Gives a set that gathers each op whose handler runs to its end."""
    ops, call_handler = set(), translator.call_handler

    def recording(b, handler, *arguments, **keywords):
        outputs = call_handler(b, handler, *arguments, **keywords)
        ops.add(handler.op)
        return outputs

    with mock.patch.object(translator, "call_handler", recording):
        yield ops


def covers(*ops):
    """Marks a test as the one that holds `ops` against their own runtime. It fails if it converts none."""

    def mark(test):
        @functools.wraps(test)
        def checked(*arguments, **keywords):
            with handled_ops() as handled:
                test(*arguments, **keywords)
            assert handled & set(ops), f"this test converts none of {ops}"

        checked.covered_ops = ops
        return checked

    return mark
