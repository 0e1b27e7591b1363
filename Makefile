# Needs only make and Python 3.11 or later. Each target sets up what it uses.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The peer of the benchmarks and of the slow tests has an environment of its own, so that nothing else installs PyTorch.
TORCH_PYTHON ?= $(PYTHON)
TORCH_VENV ?= .venv-torch
# So has XLA's GPU compiler, which takes 6 GB and slows every start of JAX.
GPU_VENV ?= .venv-gpu
# More environments to race, each made by `make install PYTHON=... VENV=...`.
BENCH_VENVS ?= $(VENV)
TEST_EXTRAS := dev,audio,constrained,eval,parquet,rag,tfds,s3
PYTEST := $(BIN)/pytest -n 2

.PHONY: quickstart install test test-slow test-tpu test-gpu-compiler test-all test-gpu lint format bench bench-memory bench-gpu results pins

quickstart: install
	$(BIN)/jaxformer sweep quickstart

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxformer needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(TEST_EXTRAS)]'
	touch $@

$(VENV)/.harness: $(VENV)/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[harness,pandas,slurm,wandb]'
	touch $@

# The TPU compiler, which runs only on Linux x86-64.
$(VENV)/.tpu: $(VENV)/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[tpu]'
	touch $@

$(GPU_VENV)/.installed: setup.cfg constraints.txt
	test -x $(GPU_VENV)/bin/pip || $(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(TEST_EXTRAS),cuda,tokamax]'
	touch $@

$(TORCH_VENV)/.installed: Makefile
	$(TORCH_PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install --quiet --disable-pip-version-check torch==2.13.0 transformers==5.27.1 lm-eval==0.4.13 peft==0.22.0 accelerate pillow soundfile
	touch $@

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow and not results and not tpu_compiler and not gpu_compiler and not gpu'

test-slow: $(VENV)/.harness $(TORCH_VENV)/.installed
	TORCH_VENV=$(TORCH_VENV) $(PYTEST) --dist worksteal -m 'slow and not results and not tpu_compiler and not gpu_compiler'

test-tpu: $(VENV)/.tpu
	$(PYTEST) --dist worksteal -m tpu_compiler

test-gpu-compiler: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/pytest -n 2 --dist worksteal -m 'gpu_compiler and not results'

test-all: test test-slow test-gpu-compiler

test-gpu: $(GPU_VENV)/.installed
	JAX_PLATFORMS=cuda,cpu $(GPU_VENV)/bin/pytest -m gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python -c 'from jaxformer.cli.config_reference import as_markdown; print(as_markdown(), end="")' > docs/config.md
	$(BIN)/python -c 'from jaxformer.cli.reference import as_markdown; print(as_markdown(), end="")' > docs/commands.md

bench: $(VENV)/.dev $(TORCH_VENV)/.installed
	$(BIN)/python benchmarks/train_speed.py --jax $(BENCH_VENVS:%=%/bin/python) --torch $(TORCH_VENV)/bin/python
	$(BIN)/python benchmarks/record.py --torch $(TORCH_VENV)/bin/python
	$(BIN)/python benchmarks/inference_speed.py --torch $(TORCH_VENV)/bin/python
	$(BIN)/python benchmarks/senses_speed.py --torch $(TORCH_VENV)/bin/python
	$(BIN)/python benchmarks/adaptation.py speed --torch $(TORCH_VENV)/bin/python
	$(BIN)/python benchmarks/grounding.py speed
	$(BIN)/python benchmarks/sweeping.py speed size --torch $(TORCH_VENV)/bin/python
	$(BIN)/python benchmarks/data_speed.py
	$(BIN)/python benchmarks/hotspots.py

bench-memory: install
	$(BIN)/python benchmarks/data_memory.py
	$(BIN)/python benchmarks/import_memory.py
	$(BIN)/python benchmarks/adaptation.py memory

bench-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/jaxformer bench machine

results: $(VENV)/.harness $(TORCH_VENV)/.installed $(GPU_VENV)/.installed
	$(BIN)/python benchmarks/published.py --torch $(TORCH_VENV)/bin/python
	$(BIN)/jaxformer sweep quickstart
	$(BIN)/jaxformer data prepare --config=nanogpt_cpu
	$(BIN)/jaxformer sweep --config=nanogpt_cpu --seeds=3
	TORCH_VENV=$(TORCH_VENV) $(PYTEST) -m 'results and not gpu_compiler'
	$(GPU_VENV)/bin/pytest -n 2 -m 'results and gpu_compiler'
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/senses_learning.py
	$(BIN)/python benchmarks/grounding.py scifact answerers handbook squad
	$(BIN)/python benchmarks/adaptation.py quantization tuning
	$(BIN)/python benchmarks/studies.py
	$(BIN)/python benchmarks/sweeping.py halving mup

# Needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --extra audio --extra constrained --extra cuda --extra eval --extra harness --extra parquet --extra pandas --extra rag --extra slurm --extra wandb --extra tfds --extra s3 --extra tokamax --extra tpu --no-header --no-annotate setup.cfg -o constraints.txt
