PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-real lint reference bench

demo: .venv/.local  ## Catch a regression on a small local model, with no key
	@PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python examples/demo.py

test: .venv/.test  ## The tests that need no model, server or browser
	$(BIN)/pytest -q -n auto -m "not real"

test-real: .venv/.dev  ## The others; .ci/run installs the programs that they need
	$(BIN)/pytest -q -m real

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.test  ## Write the generated reference pages and the suite schema again
	$(BIN)/python docs/generate.py

bench: .venv/.test  ## Each front door beside its floor
	$(BIN)/python benchmarks/speed.py

# pip, since a `venv` that fails or is interrupted has already made bin/python.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'evalship needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.13' >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2> /dev/null || \
	  { echo '$(PYTHON) has no ensurepip, so it cannot make .venv. On Debian or Ubuntu: apt install python3-venv' >&2; exit 1; }
	$(PYTHON) -m venv .venv

# One stamp for each extra that is installed.
.venv/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing evalship[$*] into .venv"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
