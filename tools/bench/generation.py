"""Measure SmolLM2-135M's generation in our folders, in those of onnxruntime-genai's builder, and llama.cpp.

    micromamba create -p PEERS/llama -c conda-forge llama.cpp
    micromamba create -p PEERS/builder -c conda-forge python=3.12 pytorch-cpu pip
    PEERS/builder/bin/pip install gguf onnx onnx-ir onnxruntime-genai transformers
    python -m tools.bench.generation FOLDER --builder PEERS/builder --llama-cpp PEERS/llama

It needs the extras `hub` and `genai`. Every file stays in FOLDER for the next run, and ours are made again
only if our code has changed. All runtimes get the same number of threads, and are timed in turn.
conda-forge builds llama.cpp without AVX, so its speed is not what llama.cpp can do. For that,
name a folder whose `bin/` holds your own build.

The column "dB" compares the logits with those of KerasHub in float32, and higher is closer. It covers 24
steps through the cache after each of three prompts, and the worst prompt counts.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import flow2onnx
from flow2onnx.readers.preset.download import DESCRIPTIONS, WEIGHTS, local_folder
from flow2onnx.runtimes import genai

MODEL = "hf://HuggingFaceTB/SmolLM2-135M"
PROMPTS = [
    "The three primary colours are",
    "Zoë paid 12,50 € for two coffees.\nThen she",
    "def mean(values):",
]
STEPS = 24  # on which the error is measured
LENGTHS, NEW_TOKENS = (64, 900), 32  # of the timed prompts, and how many tokens are timed after each
OURS = {
    "portable": [],
    "opset-23": ["--opset", "23"],
    "onnxruntime": ["--target", "onnxruntime"],
    "onnxruntime-int4": ["--target", "onnxruntime", "--precision", "int4-weights", "--min-snr", "12"],
}
GGUF_TO_NPZ = (
    "import sys, gguf, numpy; tensors = gguf.GGUFReader(sys.argv[1]).tensors;"
    " numpy.savez(sys.argv[2], **{tensor.name: tensor.data for tensor in tensors})"
)


def run(*command, **environment):
    """Run a program and return what it prints. Its log is shown only if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def run_peer_python(options, *arguments):
    """Run the builder's Python, with the C++ library that conda-forge's PyTorch needs."""
    run(options.builder / "bin/python", *arguments, LD_LIBRARY_PATH=str(options.builder / "lib"))


class InGenai:
    """A folder that onnxruntime-genai runs."""

    def __init__(self, folder, options):
        self.genai = genai.library()
        self.size = sum(file.stat().st_size for file in folder.iterdir() if file.is_file())
        config = self.genai.Config(str(folder))
        threads = {"session_options": {"intra_op_num_threads": options.threads}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        self.model = self.genai.Model(config)

    def generator(self, length):
        settings = self.genai.GeneratorParams(self.model)
        settings.set_search_options(min_length=length, max_length=length, do_sample=False)
        return self.genai.Generator(self.model, settings)

    def logits(self, ids, text):
        """Return the logits of the last `STEPS` positions. The prompt goes in at once, and then each id."""
        generator, steps = self.generator(len(ids) + 1), []
        for tokens in [ids[: 1 - STEPS], *ids[1 - STEPS :, None]]:
            generator.append_tokens(tokens)
            steps.append(generator.get_logits().ravel().copy())
        return np.stack(steps)

    def timed(self, length):
        """Return the seconds to the first token after a prompt of this length, and then tokens a second."""
        generator = self.generator(length + NEW_TOKENS + 1)
        start = time.perf_counter()
        generator.append_tokens(np.random.default_rng(0).integers(100, 10_000, length, np.int32))
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
        return first - start, NEW_TOKENS / (time.perf_counter() - first)


class InLlamaCpp:
    """A GGUF file, which llama.cpp's own programs measure. Their times leave out choosing the token."""

    def __init__(self, file, options):
        self.file, self.options, self.size = file, options, file.stat().st_size

    def tool(self, name, *flags):
        return run(self.options.llama_cpp / "bin" / name, "-m", self.file, "-t", self.options.threads, *flags)

    def logits(self, ids, text):
        """Return the logits of the last `STEPS` positions of `ids`, with which `text` must begin."""
        results, arrays = (self.options.folder / f"results.{suffix}" for suffix in ("gguf", "npz"))
        self.tool("llama-results", "-p", text, "--no-escape", "--ubatch-size", 1, "-o", results)
        run_peer_python(self.options, "-c", GGUF_TO_NPZ, results, arrays)
        with np.load(arrays) as saved:
            tokens, logits = saved["tokens"], saved["logits"]  # the program takes a text, and no ids
        assert list(tokens[: len(ids)]) == list(ids), f"llama.cpp gives other ids for {text!r}"
        return logits.reshape(len(tokens), -1)[len(ids) - STEPS : len(ids)]

    def timed(self, length):
        once = ("-r", 1, "-o", "json")
        (prompt,) = json.loads(self.tool("llama-bench", "-p", length, "-n", 0, *once))
        (steps,) = json.loads(self.tool("llama-bench", "-p", 0, "-d", length, "-n", NEW_TOKENS, *once))
        return prompt["avg_ns"] / 1e9, steps["avg_ts"]


def our_folders(source, options):
    newest_code = max(file.stat().st_mtime for file in Path(flow2onnx.__file__).parent.rglob("*.py"))
    for name, flags in OURS.items():
        folder = options.folder / f"flow2onnx-{name}"
        config = folder / "genai_config.json"
        if not config.exists() or config.stat().st_mtime < newest_code:
            print(f"making {folder}", file=sys.stderr)
            run(
                sys.executable,
                "-m",
                "flow2onnx",
                source,
                "--task=text-generation",
                "-o",
                f"{folder}/",
                *flags,
            )
        yield f"flow2onnx `{' '.join(flags)}`" if flags else "flow2onnx", folder


def builder_folders(source, options):
    for precision in ("fp32", "int4"):
        folder = options.folder / precision
        if not (folder / "genai_config.json").exists():
            flags = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", options.folder / "cache"]
            run_peer_python(options, "-m", "onnxruntime_genai.models.builder", *flags)
        yield f"onnxruntime-genai's builder, {precision}", folder


def gguf_files(source, options):
    plain, small = (options.folder / f"{name}.gguf" for name in ("f32", "Q4_0"))
    if not plain.exists():
        run_peer_python(options, "-P", Path(__file__).with_name("gguf_file.py"), source, plain)
    if not small.exists():
        run(options.llama_cpp / "bin/llama-quantize", plain, small, small.stem)
    return [(f"llama.cpp, {file.stem}", file) for file in (plain, small)]


def source_rows(source, cache):
    """Continue each prompt greedily in KerasHub, or read the result from the file `cache`.

    A row has all ids but the last, the whole text, and the logits from which the new tokens were chosen.
    """
    if not cache.exists():
        from keras_hub.models import CausalLM

        model = CausalLM.from_preset(str(source), dtype="float32")
        tokenizer, model.preprocessor, rows = model.preprocessor.tokenizer, None, []
        for prompt in map(tokenizer, PROMPTS):
            ids = np.pad(np.asarray(prompt, np.int32), (0, STEPS))[None]
            for end in range(len(prompt), ids.shape[1]):
                logits = model.predict_on_batch({"token_ids": ids, "padding_mask": np.ones_like(ids)})[0]
                ids[0, end] = logits[end - 1].argmax()
            rows.append((ids[0, :-1], tokenizer.detokenize(ids[0].tolist()), logits[-STEPS - 1 : -1]))
        cache.write_bytes(pickle.dumps(rows))
    return pickle.loads(cache.read_bytes())


def decibels(actual, expected):
    """Return the ratio of signal to error. Each step's mean is taken out, since the softmax ignores it."""
    signal, result = (logits - logits.mean(-1, keepdims=True) for logits in (expected, actual))
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(result - signal))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--builder", type=Path, required=True, help="the environment with the builder")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the environment with llama.cpp")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many timings counts")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    source = local_folder(Path(MODEL), DESCRIPTIONS + WEIGHTS)
    rows = source_rows(source, options.folder / "source.pickle")
    folders = [*our_folders(source, options), *builder_folders(source, options)]
    models = {name: InGenai(folder, options) for name, folder in folders}
    models |= {name: InLlamaCpp(file, options) for name, file in gguf_files(source, options)}
    errors = {  # which also warms each model up
        name: min(decibels(model.logits(ids, text), expected) for ids, text, expected in rows)
        for name, model in models.items()
    }
    rounds = [
        [[model.timed(length) for length in LENGTHS] for model in models.values()]
        for _ in range(options.rounds)
    ]
    titles = [f"{title} after {length}" for title in ("Tokens/s", "First token, ms,") for length in LENGTHS]
    print(f"| Model | MB | dB | {' | '.join(titles)} |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for (name, model), figures in zip(models.items(), np.median(rounds, 0)):
        seconds, rates = figures.T
        cells = [model.size / 1e6, errors[name], *rates, *(1000 * seconds)]
        digits = (0, 1, 1, 1, 0, 0)
        print(f"| {name} | {' | '.join(f'{cell:.{n}f}' for cell, n in zip(cells, digits))} |")


if __name__ == "__main__":
    main()
