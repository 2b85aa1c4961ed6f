"""A TensorFlow.js model in node, on the CPU backend."""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flow2onnx.verify.runners import Array, Arrays
from flow2onnx.verify.runners.child_process import Crashed, Missing, RunError, die_with_parent

_MISSING = (
    "TensorFlow.js is not installed: get node, and run npm install @tensorflow/tfjs"
    " in the current folder or one that NODE_PATH leads to"
)

# Each line of its input is a request, and gets a line in reply. Numbers travel as hex, which keeps NaN.
_SCRIPT = r"""
const fs = require("fs"), path = require("path");
const reply = (message) => process.stdout.write(JSON.stringify(message) + "\n");
console.log = console.info = console.error;
const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };
let tf, model, layers;

const bytesOf = (buffer) => new Uint8Array(buffer).buffer;
const toTensor = ({ data, shape, dtype }) =>
  tf.tensor(dtype in ARRAYS ? new ARRAYS[dtype](bytesOf(Buffer.from(data, "hex"))) : data, shape, dtype);

function fromTensor(tensor) {
  const { shape, dtype } = tensor, values = tensor.dataSync();
  const data = dtype in ARRAYS ? Buffer.from(ARRAYS[dtype].from(values).buffer).toString("hex") : values;
  return { data, shape, dtype };
}

async function load(request) {
  try { tf = require("@tensorflow/tfjs"); } catch { return { missing: true }; }
  tf.enableProdMode();
  await tf.setBackend("cpu");
  const json = JSON.parse(request.json), groups = (json.weightsManifest ||= []);
  const shards = groups.flatMap((group) => group.paths);
  const bytes = Buffer.concat(shards.map((shard) => fs.readFileSync(path.join(request.folder, shard))));
  const artifacts = tf.io.getModelArtifactsForJSONSync(json, tf.io.getWeightSpecs(groups), bytesOf(bytes));
  layers = request.layers;
  model = await (layers ? tf.loadLayersModel : tf.loadGraphModel)(tf.io.fromMemory(artifacts));
  return {};
}

async function run({ inputs, outputs }) {
  const named = Object.entries(inputs).map(([name, value]) => [name, toTensor(value)]);
  const results = layers
    ? model.predict(named.map(([, tensor]) => tensor))
    : await model.executeAsync(Object.fromEntries(named), outputs);
  return { results: [results].flat().map(fromTensor) };
}

(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    reply(await (model ? run : load)(JSON.parse(line)).catch((error) => ({ error: `${error}` })));
  }
})();
"""


class TfjsRunner:
    """`inputs` and `outputs` lead from our names to those of the tensors. A layers model goes by order."""

    def __init__(
        self, path: Path, layers: bool, inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        from flow2onnx.files import read_json

        if not (node := shutil.which("node")):
            raise Missing(_MISSING)
        self._inputs, self._outputs = inputs, outputs
        self._node = subprocess.Popen(
            [node, "-e", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        if self._ask(json=json.dumps(read_json(path)), folder=str(path.parent), layers=layers).get("missing"):
            raise Missing(_MISSING)

    def run(self, feed: Arrays) -> Arrays:
        inputs = {tensor: _to_json(feed[name]) for name, tensor in self._inputs.items()}
        results = self._ask(inputs=inputs, outputs=list(self._outputs.values()))["results"]
        return dict(zip(self._outputs, map(_to_array, results)))

    def _ask(self, **request: object) -> Any:
        assert self._node.stdin and self._node.stdout
        self._node.stdin.write(json.dumps(request).encode() + b"\n")
        self._node.stdin.flush()
        if not (line := self._node.stdout.readline()):
            raise Crashed("crashed")
        reply = json.loads(line)
        if "error" in reply:
            raise RunError(reply["error"][:400])
        return reply


def _to_json(array: Array) -> dict[str, object]:
    if array.dtype.hasobject:
        return {"data": array.ravel().tolist(), "shape": array.shape, "dtype": "string"}
    dtype = {"f": "float32", "b": "bool"}.get(array.dtype.kind, "int32")
    return {"data": array.astype(dtype).tobytes().hex(), "shape": array.shape, "dtype": dtype}


def _to_array(tensor: dict[str, Any]) -> Array:
    if tensor["dtype"] == "string":
        return np.array(tensor["data"], object).reshape(tensor["shape"])
    return np.frombuffer(bytes.fromhex(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])
