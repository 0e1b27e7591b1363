# Needs only make and Python 3.11 or later. Each target sets up what it uses.
# The newest Python gets the newest JAX, which is the fastest.
PYTHON ?= $(firstword $(foreach name,python3.14 python3.13 python3.12 python3.11,$(shell $(name) -c 'import ensurepip' 2>/dev/null && echo $(name))) python3)
VENV ?= .venv
BIN := $(VENV)/bin
# The peer of the benchmarks and of the slow tests has an environment of its own, so that nothing else installs PyTorch.
TORCH_PYTHON ?= python3
TORCH_VENV ?= .venv-torch
# So has JAX's CUDA plugin, which slows every start of JAX. Running on a GPU takes 6 GB of libraries.
# Compiling for one takes only ptxas, and cuDNN to ask for its version.
GPU_VENV ?= .venv-gpu
COMPILER_VENV ?= .venv-gpu-compiler
# So have the lower bounds of setup.cfg.
OLDEST_PYTHON ?= python3.11
OLDEST_VENV ?= .venv-3.11
# More environments to race, each made by `make install PYTHON=... VENV=...`.
BENCH_VENVS ?= $(VENV)
PEER = --torch $(TORCH_VENV)/bin/python
TRAIN_SPEED = $(BIN)/python benchmarks/train_speed.py --jax $(BENCH_VENVS:%=%/bin/python) $(PEER)
TEST_EXTRAS := dev,audio,constrained,eval,parquet,rag,tfds,s3
MORE_EXTRAS := harness,pandas,slurm,wandb
# Name uv to install with it in place of pip, as in: make test UV=uv
UV ?=
# More options for pytest, as in: make test-slow OPTIONS="--rotation=7 --shares=5"
OPTIONS ?=
PYTEST = pytest -n 2 --dist worksteal $(OPTIONS)
QUICK := not slow and not results and not tpu_compiler and not gpu_compiler and not gpu
# What differs between versions of JAX: Pallas, sharding, reading jaxprs and compiled programs, and stored numbers.
VERSION_TESTS := tests/kernels/test_tpu.py tests/kernels/test_hopper.py tests/kernels/test_ring.py tests/parallel \
	tests/planning tests/kernels/test_flops.py tests/training/test_flops.py tests/training/test_step.py tests/formats \
	tests/test_interface.py
# With those, these use every other library that has a lower bound. A slow one runs only if it is marked `oldest`.
BOUND_TESTS := tests/evaluation/test_metrics.py tests/rag/test_search.py tests/tokenization/test_tokenizers.py \
	tests/data/test_corpus.py::test_one_document_is_cut_once_at_its_tail \
	tests/data/test_corpus.py::test_tfds_sources \
	tests/data/test_layout.py::test_a_card_declares_the_splits \
	tests/data/test_media.py::test_any_rate_and_channels_give_the_same_wave \
	tests/data/test_media.py::test_every_mode_gives_the_same_upright_rgb \
	tests/data/test_media.py::test_parquet_holds_images \
	tests/data/test_readers.py::test_a_file_as_people_save_it_gives_the_clean_records \
	tests/data/test_readers.py::test_a_workbook_gives_the_one_sheet_that_has_the_columns \
	tests/defaults/test_data.py::test_a_file_gives_its_records_however_it_is_stored \
	tests/evaluation/test_harness.py::test_a_text_scores_the_same_whole_as_in_two_parts \
	tests/evaluation/test_tasks.py::test_similarity_needs_no_header_and_retrieval_reads_beir \
	tests/evaluation/test_tasks.py::test_written_outputs_meet_their_own_references \
	tests/inference/test_generate.py::test_200_constrained_samples_validate_or_say_that_they_were_cut_short \
	tests/inference/test_generate.py::test_tools_get_checked_arguments_and_the_loop_is_bounded \
	tests/pretrained/test_pretrained.py::test_a_truncated_file_is_named \
	tests/pretrained/test_pretrained.py::test_a_mirror_that_lists_a_commit_which_it_does_not_hold_still_serves_its_files \
	tests/rag/test_documents.py::test_dates_as_people_write_them \
	tests/rag/test_documents.py::test_tags_in_code_and_in_prose_hide_nothing \
	tests/rag/test_documents.py::test_what_is_left_out_is_said \
	tests/reporting/test_report.py::test_a_dataframe_gives_the_reports_means \
	tests/reporting/test_report.py::test_names_stay_text_in_every_form \
	tests/reporting/test_report.py::test_weights_and_biases_gets_the_log_offline \
	tests/sweeps/test_slurm.py::test_sbatch_gets_the_options_and_its_refusal_is_passed_on \
	tests/training/test_buckets.py::test_a_folder_has_the_same_splits_as_on_a_disk \
	tests/training/test_run.py::test_a_run_learns_and_records_what_it_did

# $(call create,VENV,PYTHON) and $(call install,VENV)
ifeq ($(UV),)
create = test -x $(1)/bin/pip || $(2) -m venv $(1)
install = $(1)/bin/pip install --quiet --disable-pip-version-check
else
create = test -x $(1)/bin/python || $(UV) venv --quiet --python $(2) $(1)
install = $(UV) pip install --quiet --python $(1)/bin/python
endif

.PHONY: quickstart install test test-versions test-slow test-tpu test-gpu-compiler test-all test-gpu lint format bench bench-all bench-memory bench-gpu results pins

quickstart: install
	$(BIN)/jaxformer sweep quickstart

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxformer needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(call create,$(VENV),$(PYTHON))
	$(call install,$(VENV)) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(call install,$(VENV)) -c constraints.txt -e '.[$(TEST_EXTRAS)]'
	touch $@

$(VENV)/.harness: $(VENV)/.dev
	$(call install,$(VENV)) -c constraints.txt -e '.[$(MORE_EXTRAS)]'
	touch $@

$(OLDEST_VENV)/.oldest: setup.cfg constraints-oldest.txt
	$(call create,$(OLDEST_VENV),$(OLDEST_PYTHON))
	$(call install,$(OLDEST_VENV)) -c constraints-oldest.txt -e '.[$(TEST_EXTRAS),$(MORE_EXTRAS)]'
	touch $@

# The TPU compiler, which runs only on Linux x86-64.
$(VENV)/.tpu: $(VENV)/.dev
	$(call install,$(VENV)) -c constraints.txt -e '.[tpu]'
	touch $@

$(GPU_VENV)/.installed: setup.cfg constraints.txt
	$(call create,$(GPU_VENV),$(PYTHON))
	$(call install,$(GPU_VENV)) -c constraints.txt -e '.[$(TEST_EXTRAS),cuda,tokamax]'
	touch $@

$(COMPILER_VENV)/.installed: setup.cfg constraints.txt
	$(call create,$(COMPILER_VENV),$(PYTHON))
	$(call install,$(COMPILER_VENV)) -c constraints.txt -e '.[$(TEST_EXTRAS),tokamax]' jax-cuda12-plugin nvidia-cuda-nvcc-cu12
	$(call install,$(COMPILER_VENV)) -c constraints.txt --no-deps nvidia-cudnn-cu12
	touch $@

$(TORCH_VENV)/.installed: Makefile
	$(call create,$(TORCH_VENV),$(TORCH_PYTHON))
	$(call install,$(TORCH_VENV)) torch==2.13.0 transformers==5.27.1 lm-eval==0.4.13 peft==0.22.0 x-transformers==2.35.29 \
		trl==1.21.0 sentence-transformers==6.3.0 accelerate pillow soundfile
	touch $@

test: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m '$(QUICK)'

test-versions: $(OLDEST_VENV)/.oldest
	$(OLDEST_VENV)/bin/$(PYTEST) -m '$(QUICK) or oldest' $(VERSION_TESTS) $(BOUND_TESTS)

test-slow: $(VENV)/.harness $(TORCH_VENV)/.installed
	TORCH_VENV=$(TORCH_VENV) $(BIN)/$(PYTEST) -m 'slow and not results and not tpu_compiler and not gpu_compiler'

test-tpu: $(VENV)/.tpu
	$(BIN)/$(PYTEST) -m tpu_compiler

test-gpu-compiler: $(COMPILER_VENV)/.installed
	$(COMPILER_VENV)/bin/$(PYTEST) -m 'gpu_compiler and not results'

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
	$(TRAIN_SPEED)
	$(BIN)/python benchmarks/adaptation.py speed $(PEER)
	$(BIN)/python benchmarks/senses_speed.py --parts inference $(PEER)
	$(BIN)/python benchmarks/inference_speed.py --parts generating $(PEER)
	$(BIN)/python benchmarks/sweeping.py speed $(PEER)
	$(BIN)/python benchmarks/roofline.py

bench-all: bench
	$(TRAIN_SPEED) --shapes S_bfloat16 M_bfloat16
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/recurrences.py $(PEER)
	$(BIN)/python benchmarks/record.py $(PEER)
	$(BIN)/python benchmarks/reinforcement.py speed $(PEER)
	$(BIN)/python benchmarks/inference_speed.py --parts scoring growth $(PEER)
	$(BIN)/python benchmarks/speculation.py
	$(BIN)/python benchmarks/predict_speed.py $(PEER)
	$(BIN)/python benchmarks/senses_speed.py --parts feeding
	$(BIN)/python benchmarks/grounding.py speed
	$(BIN)/python benchmarks/sweeping.py size
	$(BIN)/python benchmarks/data_speed.py
	$(BIN)/python benchmarks/generated_speed.py

bench-memory: install
	$(BIN)/python benchmarks/data_memory.py
	$(BIN)/python benchmarks/import_memory.py
	$(BIN)/python benchmarks/adaptation.py memory

bench-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/jaxformer bench machine

results: $(VENV)/.harness $(TORCH_VENV)/.installed $(COMPILER_VENV)/.installed
	$(BIN)/python benchmarks/published.py --torch $(TORCH_VENV)/bin/python
	$(BIN)/jaxformer sweep quickstart
	$(BIN)/jaxformer data prepare --config=nanogpt_cpu
	$(BIN)/jaxformer sweep --config=nanogpt_cpu --seeds=3
	TORCH_VENV=$(TORCH_VENV) $(BIN)/$(PYTEST) -m 'results and not gpu_compiler'
	$(COMPILER_VENV)/bin/$(PYTEST) -m 'results and gpu_compiler'
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/senses_learning.py
	$(BIN)/python benchmarks/grounding.py scifact fit handbook conflicts squad
	$(BIN)/python benchmarks/adaptation.py quantization tuning
	$(BIN)/python benchmarks/reinforcement.py tiny pretrained
	$(BIN)/python benchmarks/studies.py
	$(BIN)/python benchmarks/replications.py
	$(BIN)/python benchmarks/sweeping.py halving mup
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/copies.py

# Needs uv. The second file has each lower bound of setup.cfg, and the newest of the rest that goes with those.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --extra audio --extra constrained --extra cuda --extra eval --extra harness --extra parquet --extra pandas --extra rag --extra slurm --extra wandb --extra tfds --extra s3 --extra tokamax --extra tpu --no-header --no-annotate setup.cfg -o constraints.txt
	sed -nE '/^python_requires/d; s/^(.* = | +)([A-Za-z0-9_.-]+)(\[.*\])? >=([0-9.]+).*/\2==\4/p' setup.cfg | \
		uv pip compile --quiet --python-version 3.11 --constraints - --extra $(TEST_EXTRAS),$(MORE_EXTRAS) --no-header --no-annotate setup.cfg -o constraints-oldest.txt
