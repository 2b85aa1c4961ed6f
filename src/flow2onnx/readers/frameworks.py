"""TensorFlow and Keras, for the formats that need them: imported on use, and without their log noise."""

import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from flow2onnx.errors import UsageError

# Silencing changes state of the whole process, and Keras keeps global state of its own as it loads.
_LOCK = threading.RLock()


@contextmanager
def quiet() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("tensorflow", "absl")]
    drop = lambda record: False
    with _LOCK, warnings.catch_warnings(action="ignore"):
        for logger in loggers:
            logger.addFilter(drop)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(drop)


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """TensorFlow's libraries write to the descriptor as they load, whatever the log level."""
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def import_framework(name: str) -> ModuleType:
    """The module `tensorflow`, `keras` or `tf_keras`, or `h5py`, which comes with them."""
    if name in sys.modules:
        return importlib.import_module(name)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with _LOCK, _muted_stderr(), warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except ImportError as error:
        package = "tensorflow" if name == "keras" else name
        raise UsageError(f"this model needs {name} ({error}): pip install {package}") from error


def keras_of_version(version: object) -> ModuleType:
    """The Keras that reads what this version of it wrote. Up to TensorFlow 2.15, `keras` is Keras 2."""
    keras = import_framework("keras")
    has_keras_3 = keras.__version__.startswith("3")
    if not str(version).startswith("3"):
        return import_framework("tf_keras") if has_keras_3 else keras
    if not has_keras_3:
        raise UsageError(f"this model needs Keras 3, not {keras.__version__}: pip install 'tensorflow>=2.16'")
    return keras


def reason_of(error: BaseException) -> str:
    """The informative lines of one of TensorFlow's or Keras's long messages, which quote their causes."""
    while (cause := error.__cause__ or error.__context__) and str(cause)[:200] in str(error):
        error = cause
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    telling = [
        line for line in lines if not line.startswith(("in user code", "File ", "Exception encountered"))
    ]
    return f"{type(error).__name__}: {' '.join(telling[:3])[:400]}"
