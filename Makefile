# Each target sets up what it needs in .venv, or with a script in COSPAN_ENVIRONMENTS.
PYTHON ?= python3
BIN := .venv/bin
SOAK_SECONDS ?= 600

.PHONY: demo test test-slow test-frameworks test-models test-architectures test-gpu benchmarks-gpu test-windows test-arm test-oldest lint soak benchmarks diagrams

demo: .venv/.library
	$(BIN)/cospan demo

test: .venv/.dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n auto --dist loadfile -m "not slow and not frameworks and not models"

test-slow: .venv/.dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n auto -m "slow and not frameworks and not models"

test-frameworks: .venv/.frameworks
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n auto --dist loadfile -m "frameworks and not models"

test-models: .venv/.frameworks
	$(BIN)/pytest -q -n auto --dist loadfile -m models

test-architectures: .venv/.frameworks
	$(BIN)/python -m tests.interop.pytorch.architectures $(ARCHITECTURES)

# These two install nothing: they use $(PYTHON), whose torch or JAX must see the GPU.
AS_IT_IS := HF_HUB_OFFLINE=1 PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON)

test-gpu:
	$(AS_IT_IS) -c 'import cospan as cs; print(cs.tanh.compile(cs.f32["n"], device="cuda"))'
	$(AS_IT_IS) -m pytest -q -rs -m gpu tests/backends/array_api

benchmarks-gpu:
	$(AS_IT_IS) -m benchmarks gpu-read gpu-write gpu-resnet50 gpu-train

test-windows test-arm:
	nice scripts/$@ -q $(PYTEST_ARGS)

test-oldest:
	nice scripts/$@ -q -n auto --dist loadfile $(PYTEST_ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	$(BIN)/python -m tests.random_programs.soak --seconds $(SOAK_SECONDS)
	$(BIN)/python -m tests.random_programs.flow $(SOAK_SECONDS)

benchmarks: .venv/.peers
	$(BIN)/python -m benchmarks $(WORKLOADS)

diagrams: .venv/.library
	$(BIN)/python diagrams/gallery.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.library: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/.frameworks: .venv/.dev
	$(BIN)/pip install -q torch==2.13.0 onnxscript jax transformers peft numba jupyterlab
	$(BIN)/pip install -q --no-deps timm  # It asks for torchvision, which tests/stand_ins spares us.
	touch $@

.venv/.peers: .venv/.frameworks benchmarks/requirements.txt
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip install -q --no-deps open-hypergraphs transformer-lens  # They pin an old NumPy and transformers, and run on ours.
	touch $@
