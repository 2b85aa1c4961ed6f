"""`python -m flow2onnx.verify`: check an ONNX file, from any converter, against its source."""

from flow2onnx.cli.verify import COMMAND

if __name__ == "__main__":
    COMMAND.main()
