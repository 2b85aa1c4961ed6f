"""What all tests share: a quiet and repeatable TensorFlow, and the choice of opsets.

    pytest tests/handlers --opset 11,18,23

A test that takes the fixture `opset` runs once for each of these. The default is 18 alone, which is quicker.
"""

import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a test may import onnxruntime before flow2onnx
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# With oneDNN, the processor would decide which kernels are the oracle.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

pytest_plugins = ["reused_children"]


def pytest_addoption(parser):
    parser.addoption("--opset", default="18", help="the opsets to test at, such as 18 or 11,18,23")


def _opsets(config):
    return [int(opset) for opset in config.getoption("--opset").split(",")]


def pytest_generate_tests(metafunc):
    """Run a test that takes `opset` once for each. Its `min_opset` replaces the opsets below that."""
    if "opset" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("min_opset")
        lowest = marker.args[0] if marker else 0
        metafunc.parametrize("opset", sorted({max(opset, lowest) for opset in _opsets(metafunc.config)}))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Fail a test that skips in CI, where a missing package would otherwise go unnoticed."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def opsets(request):
    """All the opsets at once, for a test whose reference is worth computing only once."""
    return _opsets(request.config)
