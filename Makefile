PYTHON ?= python3
BIN := .venv/bin

# A machine without uv gets a private copy, which pip installs into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

# uv ignores pip's variables, which may name a mirror or a CPU build of torch.
SOURCES := $(addprefix --default-index ,$(PIP_INDEX_URL)) $(addprefix --find-links ,$(PIP_FIND_LINKS))
INSTALL := $(UV) pip install --python $(BIN)/python $(SOURCES)

# The built-in experiment, with steered text for one concept. ARGS=... replaces these options.
ARGS ?= --generate --only sentiment

# One worker a core. Each takes a run of neighbouring tests, which share their fixtures. Every
# worker must import torch and collect the tests, so more than four gain little.
WORKERS ?= -n auto --maxprocesses 4 --dist worksteal

.PHONY: run test lint test-rest test-newest lock

run: .venv/installed
	$(BIN)/geomhooks run $(ARGS)

test: .venv/installed
	$(BIN)/pytest -q $(WORKERS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that `make test` leaves out: they need downloads, Chromium and the paper's data.
test-rest: .venv/installed
	$(BIN)/pytest -q $(WORKERS) -m 'pretrained or reference or browser or package'

# The hook and generation tests on the newest transformers, which TransformerLens may not allow
# yet. It is installed into a directory that takes precedence over .venv.
test-newest: .venv/installed
	$(INSTALL) --target .venv/newest --upgrade --quiet transformers
	GEOMHOOKS_SKIP_BRIDGE=1 PYTHONPATH=$(CURDIR)/.venv/newest \
		$(BIN)/pytest -q $(WORKERS) tests/hooks tests/generation

# Pins the latest releases that install together. The libraries that depend on the build of torch
# are left out, so that each machine gets those that its build needs: none, for a CPU build.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --no-annotate --quiet \
		--custom-compile-command 'make lock' \
		| grep -Ev '^(nvidia-|cuda-|triton)' | sed -E 's/(==[^ +]+)\+[^ ]+/\1/' > requirements.new
	test -s requirements.new && mv requirements.new requirements.txt

.venv/installed: pyproject.toml requirements.txt .python-version | $(UV)
	$(UV) venv --clear --quiet .venv
	$(INSTALL) --constraints requirements.txt --editable '.[dev]'
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv
