# `make demo` and `make test` set up all that they need, in .venv.
PYTHON ?= python3
# Any release from 2.11 to 2.13 works; choose the one that suits your driver.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN = $(VENV)/bin
KBENCH ?= $(BIN)/kbench

.PHONY: demo setup test lint compile

demo: $(VENV)/installed
	@kind=$$($(BIN)/python -c 'from kbench import cards; print("simple" if cards.gpus() else "cpu")'); \
	$(KBENCH) submit solutions/add_rmsnorm/$$kind/solution.py

setup: $(VENV)/installed

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs nvcc, but no GPU.
compile: $(VENV)/installed
	@for solution in $$(grep -l cuda_sources solutions/*/*/solution.py); do \
		$(KBENCH) submit --compile-only $$solution || exit; \
	done

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	@touch $@
