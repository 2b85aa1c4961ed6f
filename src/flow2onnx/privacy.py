"""Keeping the libraries that we start from reporting on the user and their models."""

import os


def turn_off_telemetry() -> None:
    """Turn off the libraries' usage reports, in this process and in each child that it starts.

    The libraries read these variables as they are imported, so `import flow2onnx` calls this. A value that
    the user has set stays. OpenVINO has no such variable: its runner blocks the module that reports.
    """
    # onnxruntime queues a device id, the names of model files and errors under the user's home, to upload.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Hugging Face's library names the installed frameworks and their versions in each request.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # TensorFlow and JAX set this to 1 if it is not set, for the runtime of a TPU to read.
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
