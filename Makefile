# Each target first installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
UV := .venv/installer/bin/uv
NODE_MODULES := .venv/node_modules/@huggingface/transformers
export NODE_PATH := $(CURDIR)/.venv/node_modules

# Without cached bytecode, every start of the command compiles it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest releases lint bench

# Older releases of the runtimes, each alone in .venv/releases/NAME-VERSION, as a user's deployment would be.
packages.onnxruntime-1.18 := onnxruntime==1.18.0 numpy==1.26.4
packages.onnxruntime-1.20 := onnxruntime==1.20.0
packages.onnxruntime-1.23 := onnxruntime==1.23.0
packages.opencv-4.12 := opencv-python-headless==4.12.0.88
packages.openvino-2024.6 := openvino==2024.6.0
TESTED_RELEASES := onnxruntime-1.18 opencv-4.12 openvino-2024.6
RELEASES := $(TESTED_RELEASES) onnxruntime-1.20 onnxruntime-1.23

demo: .venv/has-tensorflow
	$(BIN)/python examples/demo_model.py build
	$(BIN)/flow2onnx build/demo --output build/demo.onnx --require-verified

test: .venv/has-test $(NODE_MODULES) $(TESTED_RELEASES:%=.venv/releases/%/ready)
	$(BIN)/pytest -n 2 --dist worksteal --opset 11,18,23

test-oldest: .venv/oldest/ready .venv/oldest-jax/ready .venv/oldest-hub/ready .venv/beside-tensorflow/ready $(NODE_MODULES)
	PYTHONPATH=src .venv/oldest/bin/pytest -p no:cacheprovider tests/test_common_models.py tests/common_tensorrt.py
	PYTHONPATH=src .venv/oldest-jax/bin/pytest -p no:cacheprovider tests/test_common_jax.py
	PYTHONPATH=src .venv/oldest-hub/bin/pytest -p no:cacheprovider tests/with_*.py
	.venv/beside-tensorflow/bin/pytest -p no:cacheprovider tests/beside_tensorflow.py

releases: $(RELEASES:%=.venv/releases/%/ready)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m tools.bench.converters

.venv/has-%: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# One command installs all, since npm removes what an earlier one has not saved.
$(NODE_MODULES): | .venv/pyvenv.cfg
	npm install --prefix .venv --no-save --no-package-lock --ignore-scripts --silent \
		@huggingface/transformers@4 @tensorflow/tfjs@4 onnxruntime-web@1 protobufjs@7

.venv/oldest/ready .venv/oldest-jax/ready .venv/oldest-hub/ready: pyproject.toml tools/generate/lowest_versions.py | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(PYTHON) -m tools.generate.lowest_versions $(findstring jax,$@)$(findstring hub,$@) > $(@D)/requirements.txt
	$(UV) pip install --quiet --python $(@D) pytest --requirements $(@D)/requirements.txt
	touch $@

# The README's command, run by pip where an old TensorFlow is installed already. It waits for has-test, since
# both write the project's metadata into src/.
.venv/beside-tensorflow/ready: pyproject.toml | $(UV) .venv/has-test
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D) pytest tensorflow==2.15.0
	$(BIN)/python -m pip --python $(@D) install --quiet --no-compile --editable ".[tensorflow,opencv]"
	touch $@

.venv/releases/%/ready: | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D) $(or $(packages.$*),$(error the Makefile has no packages.$*))
	touch $@

# uv installs several times as fast as pip, and stores a package once for all environments.
$(UV): | .venv/pyvenv.cfg
	$(PYTHON) -m venv .venv/installer
	.venv/installer/bin/python -m pip install --quiet uv

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
