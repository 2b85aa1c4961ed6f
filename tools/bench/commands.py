"""Time every command and every call of the API, on a small and a large MLP-Mixer.

    python -m tools.bench.commands FOLDER [WORD ...]

The figures are CPU time, of the process and all its children, so other load on the machine changes them
little. With words, only the rows that hold one of them are run. FOLDER keeps the models for the next run.
This process never imports TensorFlow, since a child's peak memory starts at its parent's.
"""

import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tools.bench.process_cost import adopt_orphans, compile_packages, cpu_seconds, reap_orphans, run_python

SIZES = {"small": (2, 32), "large": (12, 512)}  # the number of blocks, and their width
SIDE, PATCH, SAMPLES = 32, 8, 16
PRECISIONS = ("float16", "int8", "int8-weights", "int8-dynamic", "int4-weights", "auto")
FAILED = ("failed", "")


def mixer(blocks, width):
    """Return a Keras model that mixes the patches of an image and their channels in turn."""
    import keras
    from keras import layers

    def mlp(x):
        return layers.Dense(x.shape[-1])(layers.Dense(4 * x.shape[-1], "gelu")(x))

    keras.utils.set_random_seed(0)
    image = keras.Input([SIDE, SIDE, 3], name="image")
    x = layers.Reshape([-1, width])(layers.Conv2D(width, PATCH, PATCH)(image))
    for _ in range(blocks):
        x += layers.Permute([2, 1])(mlp(layers.Permute([2, 1])(layers.LayerNormalization()(x))))
        x += mlp(layers.LayerNormalization()(x))
    return keras.Model(image, layers.Dense(100)(layers.GlobalAvgPool1D()(x)))


def mixer_in_jax(weights):
    """Return the same network as a function of JAX, given the Keras model's weights."""
    import jax

    def mix(image):
        remaining = iter(weights)

        def dense(x):
            return x @ next(remaining).reshape(x.shape[-1], -1) + next(remaining)

        def normalized(x):
            return jax.nn.standardize(x, epsilon=1e-3) * next(remaining) + next(remaining)

        def mlp(x):
            return dense(jax.nn.gelu(dense(x), approximate=False))

        patches = image.reshape(-1, SIDE // PATCH, PATCH, SIDE // PATCH, PATCH * 3).swapaxes(2, 3)
        x = dense(patches.reshape(-1, (SIDE // PATCH) ** 2, PATCH * PATCH * 3))
        for _ in range(len(weights) // 12):  # a block has 12 arrays
            x += mlp(normalized(x).swapaxes(1, 2)).swapaxes(1, 2)
            x += mlp(normalized(x))
        return dense(x.mean(1))

    return mix


def save(folder, size):
    """Write the model in several formats, and samples for it."""
    import numpy as np
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = mixer(*SIZES[size])
    model.export(folder / "repository/mixer/1", verbose=False)
    model.save(folder / "mixer.keras")
    function = tf.function(model).get_concrete_function(tf.TensorSpec([1, SIDE, SIDE, 3], name="image"))
    frozen = convert_variables_to_constants_v2(function)
    (folder / "mixer.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    (folder / "mixer.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert())
    images = np.random.default_rng(0).standard_normal((SAMPLES, SIDE, SIDE, 3), np.float32)
    np.save(folder / "samples.npy", images)


def commands(folder):
    """Return the words of each command by its label. The first writes the ONNX file that others read."""
    model, onnx, out = folder / "repository/mixer/1", folder / "mixer.onnx", folder / "out"
    to_file = ["-o", out / "mixer.onnx"]
    lowering = [model, *to_file, "--sample-inputs", folder / "samples.npy", "--precision"]
    return {
        "`flow2onnx --no-verify`": [model, "-o", onnx, "--no-verify"],
        "`flow2onnx`": [model, *to_file],
        "`flow2onnx`, from a `.keras` file": [folder / "mixer.keras", *to_file],
        "`flow2onnx --test-data`": [model, *to_file, "--test-data", out / "data"],
        "`flow2onnx inspect`": ["inspect", model],
        "`flow2onnx optimize`": ["optimize", onnx, *to_file],
        "`flow2onnx verify`": ["verify", model, "--onnx", onnx],
        "`flow2onnx repository`": ["repository", folder / "repository", "-o", out / "triton"],
        **{f"`--precision {name}`": [*lowering, name] for name in PRECISIONS},
    }


def time_commands(folder, words):
    """Return the CPU time and the peak memory of each command that is asked for."""
    figures = {}
    for label, arguments in commands(folder).items():
        if is_wanted(label, words) or not (folder / "mixer.onnx").exists():
            shutil.rmtree(folder / "out", ignore_errors=True)
            start = cpu_seconds()
            cost = run_python("-m", "flow2onnx", *arguments)
            megabytes = max(reap_orphans(), cost.megabytes if cost else 0)
            figures[label] = (f"{cpu_seconds() - start:.1f}", f"{megabytes:.0f}") if cost else FAILED
            print(folder.name, label, *figures[label], file=sys.stderr)
    return figures


def time_calls(folder, words):
    """Return the CPU time of each call that is asked for, once the frameworks and the model are loaded."""
    import jax
    import keras
    import tensorflow as tf

    import flow2onnx

    model = keras.saving.load_model(folder / "mixer.keras")
    saved, onnx, shape = folder / "repository/mixer/1", folder / "mixer.onnx", (1, SIDE, SIDE, 3)
    in_jax, graph_def = mixer_in_jax(model.get_weights()), (folder / "mixer.pb").read_bytes()
    calls = {
        "`export`, of the Keras model": lambda: flow2onnx.export(model, folder / "out/mixer.onnx"),
        "`from_keras`": lambda: flow2onnx.from_keras(model),
        "`from_function`": lambda: flow2onnx.from_function(tf.function(model), [tf.TensorSpec(shape)]),
        "`from_jax`": lambda: flow2onnx.from_jax(in_jax, [jax.ShapeDtypeStruct(shape, "float32")]),
        "`from_file`, of the SavedModel": lambda: flow2onnx.from_file(saved),
        "`from_saved_model`": lambda: flow2onnx.from_saved_model(saved),
        "`from_graph_def`": lambda: flow2onnx.from_graph_def(graph_def, output_names=["Identity:0"]),
        "`from_tflite`": lambda: flow2onnx.from_tflite(folder / "mixer.tflite"),
        "`optimize_model`": lambda: flow2onnx.optimize_model(onnx),
    }
    figures = {}
    for label, call in calls.items():
        if is_wanted(label, words):
            start = cpu_seconds()
            call()
            figures[label] = f"{cpu_seconds() - start:.1f}", ""
            print(folder.name, label, *figures[label], file=sys.stderr)
    return figures


def is_wanted(label, words):
    return not words or any(word in label for word in words)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(root, *words):
    compile_packages("flow2onnx")
    adopt_orphans()
    columns = []
    for size in SIZES:
        folder = Path(root, size)
        if not (folder / "samples.npy").exists():
            in_new_process(save, folder, size)
        columns.append(time_commands(folder, words) | in_new_process(time_calls, folder, words))
    small, large = columns
    print("| Command or call | Small, s | Large, s | Large, MB |\n|---|--:|--:|--:|")
    for label in filter(large.__contains__, small):
        print(f"| {label} | {small[label][0]} | {' | '.join(large[label])} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
