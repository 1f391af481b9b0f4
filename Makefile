# `make demo` and `make test` set up all that they need, in .venv.
PYTHON ?= python3
# Any release from 2.11 on works; choose the one that suits your driver.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN = $(VENV)/bin
KBENCH ?= $(BIN)/kbench

# For the leaderboard's targets. FLAGS goes to `kbench leaderboard`.
RUNS ?= runs
SITE ?= site
BASE ?= HEAD
CHANGE ?= FETCH_HEAD
LEADERBOARD = $(KBENCH) leaderboard --out '$(SITE)' $(FLAGS)

.PHONY: demo setup test lint compile
.PHONY: leaderboard site gate pull-request package workflows

demo: $(VENV)/installed
	@kind=$$($(BIN)/python -c 'from kbench.devices import cards; print("simple" if cards.gpus() else "cpu")'); \
	$(KBENCH) submit solutions/gated_delta_attention/$$kind/solution.py

setup: $(VENV)/installed

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs nvcc, but no GPU.
compile: $(VENV)/installed
	@for solution in $$(grep -lE 'cuda_sources|extra_cuda_cflags' solutions/*/*/solution.py); do \
		$(KBENCH) submit --compile-only $$solution || exit; \
	done

# Judge what is new or changed under solutions/, and write the site.
leaderboard: $(VENV)/installed
	$(LEADERBOARD) --runs '$(RUNS)'

# Write the site from the published verdicts, and judge nothing.
site: $(VENV)/installed
	$(LEADERBOARD) --runs runs/published --stored

# Fail if a solution in the working tree is worse than at BASE.
gate: $(VENV)/installed
	$(LEADERBOARD) --runs '$(RUNS)' --against '$(BASE)'

# The same for the commit CHANGE, merged into BASE. It is never checked out: only its solution
# files are read, from git's objects. Needs git 2.38.
pull-request: $(VENV)/installed
	@merged=$$(git merge-tree --write-tree '$(BASE)' '$(CHANGE)') || \
		{ echo '$(CHANGE) does not merge cleanly into $(BASE).' >&2; exit 2; }; \
	$(LEADERBOARD) --runs '$(RUNS)' --against '$(BASE)' "$$merged"

# Install a wheel and a git URL outside the checkout, and judge a bundled solution with each.
package: $(VENV)/installed
	tests/install.sh $(BIN)/python

workflows:
	actionlint .github/workflows/* template/.github/workflows/*

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	@touch $@
