"""Build every task and backbone of KerasHub at a tiny size, and convert each with verification.

    python -m tools.probe.keras_hub [-k WORDS] [--opset N] [--in-memory] [--verbose]

Each model gets random weights, is saved with `save_to_preset`, and is converted from that folder. The file
is then also compared with the model that was saved, so that a fault in loading shows. Where KerasHub cannot
read its own preset back, the model is converted in memory. Where the refusal asks for fixed sizes, it is
converted again with `--inputs`.

A run of all models at the default opset writes the table of docs/keras-hub.md. The exit code is 1 if a model
has no recipe, is not verified, is wrong, or meets an internal error. KerasHub must be installed.
"""

import argparse
import sys
import time

from flow2onnx.runtimes.child_process import Child, ChildRunner, Limits
from flow2onnx.runtimes.errors import RunError
from tools.probe.keras_hub import table
from tools.probe.keras_hub.results import FAILURES, Entry, Outcome, Result

LIMITS = Limits(seconds=300, memory=6 * 2**30)  # for each model


def attempt(worker: ChildRunner, entry: Entry) -> Result:
    """Have the worker try a model. If that ends the worker, the next call starts a new one."""
    try:
        return worker.call("attempt", entry)
    except RunError as error:
        return Result(Outcome.ERROR, str(error))


def line_for(entry: Entry, result: Result, seconds: float) -> str:
    remarks = {
        "": result.reason,
        "at fixed sizes: ": result.why_fixed_sizes,
        "in memory: ": result.why_in_memory,
    }
    lines = [f"{result.outcome:18}{seconds:5.1f} s  {entry.class_name}"]
    lines += [f"    {label}{' '.join(text.split()):.600}" for label, text in remarks.items() if text]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "-k",
        nargs="+",
        metavar="WORDS",
        help="only the models whose name has one of these words, in any case",
    )
    parser.add_argument("--opset", type=int, help="default: that of a conversion")
    parser.add_argument("--in-memory", action="store_true", help="convert the models without saving them")
    parser.add_argument("--verbose", action="store_true", help="also list the models that are verified")
    arguments = parser.parse_args()
    options = {"opset": arguments.opset} if arguments.opset else {}
    words = " ".join(arguments.k or ()).lower().split() or [""]

    results: dict[Entry, Result] = {}
    with Child(environment={"KERAS_BACKEND": "tensorflow"}) as child:
        try:
            worker = child.open(f"{__package__}.trial:Worker", options, arguments.in_memory, limits=LIMITS)
        except RunError as error:
            sys.exit(f"the worker did not start: {error}")
        versions = worker.call("versions")
        for entry in worker.call("entries"):
            if any(word in entry.class_name.lower() for word in words):
                start = time.monotonic()
                result = results[entry] = attempt(worker, entry)
                if arguments.verbose or result != Result(Outcome.VERIFIED):
                    print(line_for(entry, result, time.monotonic() - start), flush=True)
    if not results:
        parser.error(f"no model has {' or '.join(map(repr, words))} in its name")

    print(f"\n{versions}, {table.totals(results)}")
    if not (arguments.k or options or arguments.in_memory):
        table.write(results, versions)
    return int(any(result.outcome in FAILURES for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
