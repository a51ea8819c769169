PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup test lint types

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir, so it reads the package through a tree of links.
types: $(READY)
	tree=$$(mktemp -d) && mkdir $$tree/shardfx && \
	ln -s $(abspath $(wildcard shardfx/*.py) compiler passes runtime) $$tree/shardfx/ && cd $$tree && \
	$(abspath $(BIN))/mypy --config-file $(abspath pyproject.toml) --cache-dir $(abspath .mypy_cache) -p shardfx; \
	status=$$?; rm -r $$tree; exit $$status
