"""A report as the JSON data that `--report` writes, and that `flow2onnx.export` returns.

docs/command-line.md lists its keys. Within one version of the format, keys are only ever added.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flow2onnx.files import sha256_of
from flow2onnx.version import __version__

if TYPE_CHECKING:
    from flow2onnx.pipeline.report import Report
    from flow2onnx.translate.problems import Obstacle

REPORT_VERSION = 1
REPORT_START = b'{\n  "flow2onnx_report": '  # the first bytes of every report

# The packages that read or run models, under each name by which they are installed.
_RUNTIME_PACKAGES = """
    onnx onnxruntime onnxruntime-gpu onnxruntime-openvino onnxruntime-directml onnxruntime-extensions numpy
    tensorflow tensorflow-cpu tensorflow-macos tf-nightly tensorflow-text keras tf_keras ai-edge-litert jax
    jaxlib openvino opencv-python opencv-python-headless tract tensorrt tensorrt-rtx-cu12-bindings keras-hub
    flax onnxruntime-genai tokenizers
""".split()


def report_as_data(exit_code: int, seconds: float, report: Report) -> dict[str, Any]:
    """Return the report of a run that ended without an error, in the types that JSON has."""
    data = common_keys(exit_code, seconds, None, ())
    data["source"] = {
        "format": report.format,
        "files": report.files_read,
        "sha256": _hashes(report.files_read),
        "fingerprint": report.fingerprint,
    }
    data |= _keys_of_one_file(report, _hashes(report.result.files) if report.result else {})
    hashes = data["result"]["sha256"] if report.result else {}
    data["signatures"] = {name: _keys_of_one_file(part, hashes) for name, part in report.signatures.items()}
    plain: dict[str, Any] = json.loads(json.dumps(data, default=str))  # paths become text, and tuples lists
    return plain


def failure_as_data(
    exit_code: int, seconds: float, message: str, obstacles: Sequence[Obstacle]
) -> dict[str, Any]:
    """Return the report of a run that ended in an error."""
    return common_keys(exit_code, seconds, message, obstacles)


def common_keys(
    exit_code: int, seconds: float, error: str | None, obstacles: Sequence[Obstacle]
) -> dict[str, Any]:
    """Return the keys with which every report starts."""
    return {
        "flow2onnx_report": REPORT_VERSION,
        "exit_code": int(exit_code),
        "error": error,
        "obstacles": [{"op": each.op, "node": each.node, "reason": str(each.error)} for each in obstacles],
        "seconds": round(seconds, 3),
        "versions": installed_versions(),
    }


def installed_versions() -> dict[str, str]:
    """Return our version, Python's, and that of each runtime that is installed. None of them is imported."""
    import platform
    from importlib import metadata

    versions = {"flow2onnx": __version__, "python": platform.python_version()}
    for package in _RUNTIME_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _hashes(files: Sequence[Path]) -> dict[str, str]:
    return {str(file): sha256_of(file) for file in files if file.is_file()}


def _keys_of_one_file(report: Report, hashes: dict[str, str]) -> dict[str, Any]:
    """Return the keys that stand both at the top of a report and under each of several signatures.

    `hashes` are those of all the files of the run, so that weights which they share are read only once.
    """
    result = None
    if report.result:
        result = asdict(report.result) | {
            "sha256": {str(file): hashes[str(file)] for file in report.result.files},
            "nodes": sum(report.result.ops.values()),
            "ops_before": report.ops_before,
            "transposes": report.result.ops.get("Transpose", 0),
        }
    return {
        "result": result,
        "options": report.options,
        "notes": report.notes,
        "verification": verdict_as_data(report),
        "precision": asdict(report.precision) if report.precision else None,
        "test_data": asdict(report.test_data) if report.test_data else None,
        "precision_survey": asdict(report.survey) if report.survey else None,
        "tokenizer": report.tokenizer,
        "generation": asdict(report.generation) if report.generation else None,
    }


def verdict_as_data(report: Report) -> dict[str, Any]:
    """Return the verdict as a dict. A run with `--no-verify` has none, and gets one that says so."""
    if report.verdict:
        return asdict(report.verdict)
    loads = "; the file loads in onnxruntime" if report.result and report.result.loads else ""
    return {
        "status": "not verified",
        "reason": f"--no-verify was given{loads}",
        "reference": "",
        "samples": 0,
        "differences": [],
        "cause": None,
        "coverage": None,
        "notes": [],
    }
