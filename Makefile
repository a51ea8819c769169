PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The tests of one file share models and a pool of ranks, so they stay in one process.
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile
CUDA_VENV ?= .venv-cuda
GPU_PYTHON = $(if $(shell $(PYTHON) -c 'import torch' 2>/dev/null && echo found),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON)))

.PHONY: setup demo test test-slow test-cuda test-pretrained sweep bench gpu-check lint types

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# make demo [SPEC=FILE] [TEXT=FILE] [SCRATCH=1] [ARGS="--steps 50"]
demo: $(READY)
	@$(BIN)/python examples/demo.py $(if $(SPEC),--spec "$(SPEC)") $(if $(TEXT),--text "$(TEXT)") \
		$(if $(SCRATCH),--scratch) $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

# torch's CUDA build, on devices that only log. CUDA_VENV=FOLDER takes an environment that has it already.
test-cuda: $(if $(filter .venv-cuda,$(CUDA_VENV)),.venv-cuda/.installed)
	$(CUDA_VENV)/bin/python -m pytest -q tests/cuda $(ARGS)

.venv-cuda/.installed: pyproject.toml
	test -x .venv-cuda/bin/python || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet torch==2.14.1 pytest pytest-timeout --editable ".[examples]"
	touch $@

test-pretrained: $(READY)
	$(BIN)/pytest -q -m pretrained

# make sweep [ARGS="--specs tensor --suites language"]. It goes on from its file in build/.
sweep: $(READY)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

# make bench [ARGS="--parts steps --models small --modes eager"]
bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# With the Python at hand and no network, since a GPU machine often has neither our torch nor an index.
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(READY)
	$(BIN)/mypy -p shardfx
