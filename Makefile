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
	tree=$$(mktemp -d) && mkdir $$tree/shardfx && \
	ln -s $(abspath $(wildcard shardfx/*.py) compiler passes runtime) $$tree/shardfx/ && \
	ln -s $(abspath benchmarks) $$tree/ && python=$$($(GPU_PYTHON) -c 'import sys; print(sys.executable)') && \
	cd $$tree && $$python -m benchmarks.gpu_check $(ARGS); status=$$?; rm -r $$tree; exit $$status

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir, so it reads the package through a tree of links.
types: $(READY)
	tree=$$(mktemp -d) && mkdir $$tree/shardfx && \
	ln -s $(abspath $(wildcard shardfx/*.py) compiler passes runtime) $$tree/shardfx/ && cd $$tree && \
	$(abspath $(BIN))/mypy --config-file $(abspath pyproject.toml) --cache-dir $(abspath .mypy_cache) -p shardfx; \
	status=$$?; rm -r $$tree; exit $$status
