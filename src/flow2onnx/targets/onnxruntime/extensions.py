"""Sessions of files that use the ops of onnxruntime-extensions."""

from pathlib import Path
from typing import Any

_DOMAIN = "ai.onnx.contrib"


def cpu_session(runtime: Any, model: bytes | Path, options: Any) -> Any:
    """The extension takes a second to import, so it is loaded only once onnxruntime misses its ops."""
    arguments = {"providers": ["CPUExecutionProvider"], "enable_fallback": False}
    try:
        return runtime.InferenceSession(model, options, **arguments)
    except Exception as error:  # onnxruntime's errors share no other base
        if _DOMAIN not in str(error):
            raise
        try:
            from onnxruntime_extensions import get_library_path
        except ImportError:
            raise RuntimeError(f"pip install 'flow2onnx[text]' for the ops of {_DOMAIN}: {error}") from error
    options.register_custom_ops_library(get_library_path())
    return runtime.InferenceSession(model, options, **arguments)
