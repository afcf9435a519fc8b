PYTHON ?= python3
BIN := .venv/bin

.PHONY: test check demo bench chaos

test: check
	$(BIN)/pytest

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: .venv/installed-embedded
	$(BIN)/jobledger demo

bench: .venv/installed-dev .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
