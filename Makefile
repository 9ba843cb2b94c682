PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
BIN := .venv/bin

# Without bytecode, every engine process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help serve install test test-full lint python
.NOTPARALLEL:

help:
	@echo 'make serve      Install what serving needs into .venv and serve MODEL, with flags ARGS'
	@echo 'make install    Install every package and the development tools into .venv'
	@echo 'make test       Run all but the slowest tests, with pytest flags ARGS'
	@echo 'make test-full  Run every test'
	@echo 'make lint       Check style, types and the direction of imports'

serve: python
	@$(PYTHON) -m tools.install serve
	exec $(BIN)/graftwork serve --model-path "$(MODEL)" $(ARGS)

install: python
	@$(PYTHON) -m tools.install dev

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not full" -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-full: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Graftwork needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...'; exit 1; }
