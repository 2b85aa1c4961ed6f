"""What a user is told to install when a framework is missing."""

import importlib
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from flow2onnx.errors import UsageError
from flow2onnx.readers.frameworks import keras_of_version


def test_the_advised_tf_keras_is_that_of_the_installed_tensorflow(monkeypatch):
    importlib.import_module("keras")
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(UsageError, match="pip install") as raised:
        keras_of_version("2.15.0")
    advised = Requirement(str(raised.value).partition("pip install ")[2].strip('"'))
    assert advised.name == "tf_keras"
    assert version("tensorflow") in advised.specifier and "2.15.0" not in advised.specifier


def test_the_command_imports_a_framework_without_its_optional_packages(tmp_path):
    (tmp_path / "pandas.py").touch()
    (tmp_path / "keras.py").write_text("try:\n    import pandas\nexcept ImportError:\n    pandas = None\n")
    program = """
import sys
from flow2onnx.readers import frameworks
if sys.argv[1] == "command":
    frameworks.skip_optional_packages()
print(frameworks.import_framework("keras").pandas is None)
import pandas
"""
    for caller, is_skipped in [("command", True), ("api", False)]:
        command = [sys.executable, "-c", program, caller]
        assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == str(is_skipped)
