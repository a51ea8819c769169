PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
GPU_PYTHON = $(if $(shell $(PYTHON) -c 'import torch' 2>/dev/null && echo found),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON)))

.PHONY: setup demo test test-pretrained bench gpu-check lint types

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
	$(BIN)/pytest -q

test-pretrained: $(READY)
	$(BIN)/pytest -q -m pretrained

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
