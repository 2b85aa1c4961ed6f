"""Importing TensorFlow and Keras on use, for the formats that need them, and keeping their logs quiet.

Both print warnings as they load and trace, which say nothing about the model and would bury our summary.
"""

import importlib
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from flow2onnx.errors import UsageError

# Silencing changes state of the whole process, and Keras keeps global state of its own as it loads.
_LOCK = threading.RLock()
_OPTIONAL_PACKAGES = ("cv2", "IPython", "jax", "matplotlib", "pandas", "scipy.signal", "sklearn")
_skipped: set[str] = set()  # those of them that are hidden while TensorFlow or Keras is imported
# What TensorFlow and Keras put around the message of an error.
_WRAPPING = re.compile(
    r"""^[ ]*(in[ ]user[ ]code|Traceback[ ]\(most[ ]recent[ ]call[ ]last\)):
    | ^(?P<indent>[ ]*)File[ ]".*(\n(?P=indent)[ ]+.*)*  # a frame, with the code that is indented below it
    | ^[ ]*(Call[ ]a|A)rguments[ ]received(?s:.*)
    | You[ ]can[ ]attempt[ ]the[ ]following(?s:.*)  # advice for whoever writes the model
    | \x1b\[\d+m  # bold type
    """,
    re.MULTILINE | re.VERBOSE,
)
_CALLED_LAYER = re.compile(r"^.*Exception encountered when calling (?:layer )?['\"]?([\w-]+).*", re.MULTILINE)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop all warnings and TensorFlow's Python logs inside the block, which one thread enters at a time."""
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
    """Discard what is written to file descriptor 2. TensorFlow's C++ code writes there at any log level."""
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def skip_optional_packages() -> None:
    """From now on, import TensorFlow and Keras as if their optional packages were not installed.

    Those serve for plots, data sets and training, and can take half the time of the import. They can still be
    imported afterwards, but the frameworks then go on treating them as missing. So this is for our own
    command, and not for a user's program that calls our API.
    """
    _skipped.update(_OPTIONAL_PACKAGES)


@contextmanager
def _hidden(packages: Iterable[str]) -> Iterator[None]:
    """Make the import of these packages fail inside the block, unless they are imported already."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            sys.modules.pop(name, None)


def import_framework(name: str) -> ModuleType:
    """Import a package such as `tensorflow`, `keras` or `keras_hub` quietly, or say what to install.

    This sets Keras's backend to TensorFlow, since TensorFlow can trace a Keras model only on that backend. If
    the program has imported Keras already, its backend stays.
    """
    if sys.modules.get(name):
        return importlib.import_module(name)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    skipped = _skipped if name in ("tensorflow", "keras") else ()
    try:
        with _LOCK, _muted_stderr(), _hidden(skipped), warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"this model needs {name} ({error}): pip install {_package_of(name)}") from error


def _package_of(name: str) -> str:
    """Return what pip must be asked for to install this module.

    `tf_keras` is pinned to the installed TensorFlow's version, since for any other release pip would replace
    TensorFlow. KerasHub works with only some versions of Keras, so it comes with our extra, which pins those.
    """
    if name.partition(".")[0] in ("keras_hub", "huggingface_hub", "safetensors", "sentencepiece"):
        return '"flow2onnx[hub]"'
    if name == "tf_keras":
        major, minor, *_ = import_framework("tensorflow").__version__.split(".")
        return f'"tf_keras=={major}.{minor}.*"'
    return "tensorflow" if name == "keras" else name


def keras_of_version(version: object) -> ModuleType:
    """Return the module of the Keras whose major version has written a file.

    Keras 3 cannot load every model of Keras 2. Beside Keras 3, the package `tf_keras` provides Keras 2. Up
    to TensorFlow 2.15, `keras` itself is Keras 2.
    """
    keras = import_framework("keras")
    has_keras_3 = keras.__version__.startswith("3")
    if not str(version).startswith("3"):
        return import_framework("tf_keras") if has_keras_3 else keras
    if not has_keras_3:
        raise UsageError(f"this model needs Keras 3, not {keras.__version__}: pip install 'tensorflow>=2.16'")
    return keras


def reason_of(error: BaseException) -> str:
    """Shorten one of TensorFlow's or Keras's long errors to the line or two that say what is wrong.

    Such an error often wraps another, and quotes it after a traceback of the user's code. This goes down to
    the innermost error that is quoted, and drops the traceback. If Keras names the layer, so does the result.
    """
    layers = _CALLED_LAYER.findall(str(error))
    while cause := error.__cause__ or error.__context__:
        if not str(cause) or str(cause)[:200] not in str(error):
            break
        error = cause
    text = _CALLED_LAYER.sub("", _WRAPPING.sub("", str(error)))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    kind = type(error).__name__
    place = f" in {layers[-1]}" if layers else ""
    return f"{kind}{place}: {' '.join(lines[:3]).removeprefix(f'{kind}: ')[:400]}"
