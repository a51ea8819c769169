PYTHON ?= python3
BIN := .venv/bin
# Tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE
READY := .venv/.installed
# The tests of one file share models and a pool of ranks, so they stay in one process.
PYTEST := -m pytest -q --numprocesses 2 --dist loadfile
# Environments with the newest and the oldest supported torch. Set these to use ones that you have already.
CUDA_VENV ?= .venv-newest
OLDEST_VENV ?= .venv-oldest
CUDA_READY := $(filter .venv-newest/%,$(CUDA_VENV)/.installed)
# The tests of values that also run on those two versions.
QUICK := tests/compiler/capture/test_eager_meaning.py tests/compiler/capture/test_symbolic.py tests/runtime/transport \
	tests/runtime/model/test_optimizers.py tests/runtime/checkpoint/test_checkpoints.py \
	tests/shardfx/test_autograd.py tests/shardfx/test_training.py
GPU_PYTHON = $(if $(shell $(PYTHON) -c 'import torch' 2>/dev/null && echo found),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON)))

.PHONY: setup demo test test-slow test-weekly test-cuda test-newest test-oldest test-pretrained sweep bench gpu-check lint types

setup: $(READY)

# transformers imports torchao if it can, which prints warnings in every rank. So only its tests get to see it.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/torchao "torchao>=0.18"
	touch $@

# make demo [SPEC=FILE] [TEXT=FILE] [SCRATCH=1] [ARGS="--steps 50"]
demo: $(READY)
	@$(BIN)/python examples/demo.py $(if $(SPEC),--spec "$(SPEC)") $(if $(TEXT),--text "$(TEXT)") \
		$(if $(SCRATCH),--scratch) $(ARGS)

test: $(READY)
	$(BIN)/python $(PYTEST) $(ARGS)

test-slow: $(READY)
	$(BIN)/python $(PYTEST) -m "slow and not weekly" $(ARGS)

# The further models, specs and seeds of the widest tests, for which CI has no time.
test-weekly: $(READY)
	$(BIN)/python $(PYTEST) -m weekly $(ARGS)

# torch's CUDA build, on devices that only log.
test-cuda: $(CUDA_READY)
	$(CUDA_VENV)/bin/python $(PYTEST) tests/cuda $(ARGS)

test-newest: $(CUDA_READY)
	$(CUDA_VENV)/bin/python $(PYTEST) $(QUICK) $(ARGS)

test-oldest: $(filter .venv-oldest/%,$(OLDEST_VENV)/.installed)
	$(OLDEST_VENV)/bin/python $(PYTEST) $(QUICK) $(ARGS)

.venv-%/.installed: pyproject.toml requirements/%.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement requirements/$*.txt --editable ".[test]"
	touch $@

test-pretrained: $(READY)
	$(BIN)/pytest -q -m pretrained

# make sweep [ARGS="--specs tensor --suites language"]. It goes on from its file in build/.
sweep: $(READY)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

# make bench [ARGS="--parts steps --models small --modes eager"]
# The parts `offloading` and `null-devices` run on null devices.
bench: $(READY) $(if $(findstring --parts,$(ARGS)),$(if $(filter offloading null-devices,$(ARGS)),$(CUDA_READY)),$(CUDA_READY))
	CUDA_VENV=$(CUDA_VENV) $(BIN)/python -m benchmarks $(ARGS)

# With the Python at hand and no network, since a GPU machine often has neither our torch nor an index.
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(READY)
	$(BIN)/mypy -p shardfx
