PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find actnn/cpp_extension -name '*.h' -o -name '*.cpp')
# The versions that the project is developed on.
TORCH ?= torch==2.14.1
TORCHVISION ?= torchvision==0.29.1
DEVICE ?= cuda
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n logical --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all lint wheel gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/digits.py

test: $(VENV)/installed $(VENV)/test-tools
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed $(VENV)/test-tools
	$(PYTEST)

lint: $(VENV)/installed $(VENV)/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A manylinux wheel in dist/, built from the sdist. It needs a compiler and no torch.
wheel: | $(BIN)/python
	$(BIN)/python -m pip install -q build auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# Offline, with the Python and the torch that are there already.
gpu-check:
	$(PYTHON) experiments/gpu_check.py --device $(DEVICE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml setup.py actnn/cpp_extension/build.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e '.[demo]'
	touch $@

# Reads the extras from pyproject.toml, because installing them by name would compile again.
$(VENV)/test-tools: $(VENV)/installed
	$(BIN)/python -c "from importlib.metadata import requires; \
	print(*(line.split(';')[0] for line in requires('actnn')), sep='\n')" > $@.txt
	$(BIN)/python -m pip install $(TORCH) $(TORCHVISION) -r $@.txt
	touch $@
