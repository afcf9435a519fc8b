PYTHON ?= python3
# The tests mostly wait, so there are more workers than cores.
WORKERS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < 7 ? n + 2 : 8)))

# Each other interpreter gets an environment of its own.
SUFFIX := $(if $(filter python3,$(PYTHON)),,-$(notdir $(PYTHON)))
VENV := .venv$(SUFFIX)
LOWEST := .venv-lowest$(SUFFIX)
BIN := $(VENV)/bin
INSTALL := install --quiet --disable-pip-version-check

.PHONY: test test-lowest check demo bench chaos

test: check
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -n $(WORKERS) $(ARGS)

check: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(VENV)/installed-embedded
	$(BIN)/jobledger demo

bench: $(VENV)/installed-dev $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

$(BIN)/pip $(LOWEST)/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

# One stamp for each extra, so that the demo does not wait for the test tools.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --editable '.[$*]'
	touch $@

# Use Python 3.11: the oldest releases have no wheels for the newest.
$(LOWEST)/installed: pyproject.toml .ci/lowest_pins.py | $(LOWEST)/bin/pip
	$(LOWEST)/bin/python .ci/lowest_pins.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip $(INSTALL) --constraint $(LOWEST)/pins.txt --editable '.[dev]'
	touch $@
