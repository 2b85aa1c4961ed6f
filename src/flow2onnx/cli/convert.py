"""`flow2onnx MODEL`: the command that converts a model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from flow2onnx.cli.command import Command
from flow2onnx.cli.flags import Parser, source_of
from flow2onnx.options import Progress, flags
from flow2onnx.version import __version__

if TYPE_CHECKING:
    from flow2onnx.pipeline.report import Report

_EXAMPLES = {
    "flow2onnx model.keras": "write model.onnx, and check it against Keras",
    "flow2onnx saved_model/ --target openvino --opset 17 -o out.onnx": "for OpenVINO, and checked in it",
    "flow2onnx model.tflite --precision float16": "half the size, within an error budget",
    "flow2onnx preset/ --task text-generation -o folder/": "a language model, for onnxruntime-genai",
    "flow2onnx inspect MODEL": "show what a model holds, and all that keeps it from converting",
    "flow2onnx optimize FILE.onnx": "optimize an ONNX file from any exporter",
    "flow2onnx repository IN -o OUT": "convert all the models of TF Serving or Triton, for Triton",
    "flow2onnx verify MODEL --onnx FILE.onnx": "check an ONNX file against its source",
}


def _parser() -> Parser:
    parser = Parser(
        "flow2onnx",
        "MODEL [--output FILE] [options]",
        "Convert a TensorFlow, Keras or JAX model to ONNX, and verify the file.",
        _EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"flow2onnx {__version__}")
    add_conversion_flags(parser)
    return parser


def add_conversion_flags(parser: Parser) -> None:
    """Add all the flags of a conversion. `inspect` takes them too, to judge the same conversion."""
    parser.add_output("the model's name + .onnx")
    parser.add_model()
    parser.add_flags(flags.CONVERSION)


def _convert(args: argparse.Namespace, progress: Progress) -> Report:
    source = source_of(args)
    from flow2onnx.pipeline import requests  # only now, so that `--help` and wrong flags are answered at once

    return requests.convert(source, vars(args), progress)


COMMAND = Command(_parser, _convert)
