"""Building, converting and checking one model. This runs in the worker process."""

import gc
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np
import onnxruntime
import tensorflow as tf

import flow2onnx
from flow2onnx.readers.frameworks import reason_of
from flow2onnx.runtimes.child_process import keep_idle_children
from keras_sweep.checking import compare
from tools.probe.keras_hub import catalog
from tools.probe.keras_hub.feeds import feed_for
from tools.probe.keras_hub.recipes import NoRecipe, build
from tools.probe.keras_hub.results import Entry, Outcome, Result, result_of_error
from tools.probe.keras_hub.weights import stir


class Worker:
    """Tries one model after another. The verifier's runtimes stay loaded between them."""

    def __init__(self, options: dict[str, Any], is_in_memory: bool) -> None:
        self._options = options
        self._is_in_memory = is_in_memory
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        keep_idle_children()
        gc.freeze()  # Each collection would otherwise go through all the objects of TensorFlow's modules.

    def entries(self) -> list[Entry]:
        return catalog.entries()

    def versions(self) -> str:
        return (
            f"KerasHub {keras_hub.__version__} on Keras {keras.__version__} and TensorFlow {tf.__version__}"
        )

    def attempt(self, entry: Entry) -> Result:
        """Build a model, save it as a preset, convert that, and compare the file with the model."""
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        try:
            trial = Trial(catalog.class_named(entry.class_name), self._options)
        except NoRecipe as error:
            return Result(Outcome.NO_RECIPE, str(error))
        except Exception as error:
            return Result(Outcome.BROKEN, reason_of(error))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            if self._is_in_memory:
                return trial.convert(trial.model, file)
            return trial.convert_as_preset(Path(folder, "preset"), file)


class Trial:
    """A tiny model, one input for it, and its outputs for that input in KerasHub."""

    def __init__(self, model_class: type, options: dict[str, Any]) -> None:
        self._options = options
        self.model = build(model_class)
        stir(self.model)
        self._feed = feed_for(self.model)
        self._expected = self._outputs_of(self.model)

    def convert_as_preset(self, preset: Path, file: Path) -> Result:
        """Save the model with `save_to_preset`, and convert that folder.

        If that fails and KerasHub itself cannot save or reload the preset, convert the model in memory.
        """
        try:
            self.model.save_to_preset(str(preset))
        except Exception as error:
            fault = f"saving fails: {reason_of(error)}"
        else:
            result = self.convert(preset, file)
            # An internal error is our fault even if the preset is broken, so it is not retried in memory.
            if result.outcome in (Outcome.VERIFIED, Outcome.ERROR):
                return result
            fault = self._fault_in_reloading(preset)
        return self.convert(self.model, file)._replace(why_in_memory=fault) if fault else result

    def convert(self, source: object, file: Path) -> Result:
        """Convert with the model's open dims. If the refusal asks for fixed sizes, give those of the feed."""
        result = self._convert_and_compare(source, file, None)
        if result.outcome is not Outcome.REFUSED or "--inputs" not in result.reason:
            return result
        shapes = [f"{name}{list(array.shape)}" for name, array in self._feed.items()]
        return self._convert_and_compare(source, file, shapes)._replace(why_fixed_sizes=result.reason)

    def _convert_and_compare(self, source: object, file: Path, inputs: list[str] | None) -> Result:
        """Convert with verification, and then compare the file with the model that was built here."""
        try:
            verification = flow2onnx.export(source, file, inputs=inputs, **self._options).verification
            if verification.status != Outcome.VERIFIED:
                return Result(Outcome.NOT_VERIFIED, verification.reason)
            found = self._outputs_of_file(file)
        except Exception as error:  # One model must not end the sweep.
            return result_of_error(error)
        if difference := self._difference(found):
            return Result(Outcome.MISMATCH, f"it is verified, but differs from the model: {difference}")
        return Result(Outcome.VERIFIED)

    def _fault_in_reloading(self, preset: Path) -> str:
        """Say why KerasHub does not get the model back from its preset, or return "" if it does."""
        is_task = isinstance(self.model, keras_hub.models.Task)
        arguments = {"preprocessor": None, "compile": False} if is_task else {}
        try:
            loaded = type(self.model).from_preset(str(preset), **arguments)
            difference = self._difference(self._outputs_of(loaded))
        except Exception as error:
            return f"loading fails: {reason_of(error)}"
        return difference and f"the loaded model differs: {difference}"

    def _outputs_of(self, model: keras.Model) -> list[np.ndarray]:
        """Run a model as `predict` does, which for a detector includes its decoder."""
        inputs = {name: tf.constant(array) for name, array in self._feed.items()}
        if not isinstance(model.input, dict):
            inputs = keras.tree.pack_sequence_as(model.input, list(inputs.values()))
        if isinstance(inputs, list):
            inputs = (inputs,)  # Keras would take a bare list for inputs, targets and weights.
        # A detector runs as a graph, since in eager mode its suppression keeps other boxes than in `predict`.
        is_detector = isinstance(model, keras_hub.models.ObjectDetector)
        outputs = (tf.function(model.predict_step) if is_detector else model.predict_step)(inputs)
        return [np.asarray(output) for output in tf.nest.flatten(outputs)]

    def _outputs_of_file(self, file: Path) -> list[np.ndarray]:
        session = onnxruntime.InferenceSession(file)
        names = [each.name for each in session.get_inputs()]
        # A lone input is fed by position, since Keras may number an unnamed one differently after loading.
        arrays = self._feed.values() if len(self._feed) == 1 else map(self._feed.get, names)
        return session.run(None, dict(zip(names, arrays)))

    def _difference(self, found: list[np.ndarray]) -> str:
        if len(found) != len(self._expected):
            return f"got {len(found)} outputs for {len(self._expected)}"
        return next(filter(None, map(compare, found, self._expected)), "")
