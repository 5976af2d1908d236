PYTHON ?= python3
# The release that the figures in docs/ were measured on.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# pip would compile on one core. Like pip, this passes over a package's files that do not compile.
INSTALL := $(BIN)/pip install -q --no-compile
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
UV ?= uv
# By file, so that only one worker sets up a file's costly fixtures.
TESTS ?= -n 2 --dist loadfile
OLDEST_TORCH ?= torch==2.6.0
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.13

.PHONY: demo test test-versions test-oldest test-newest gpu-check lint docs

demo: .venv/package
	$(BIN)/stepdoctor run examples/cut_graph.py

# Compiled first: under PYTHONDONTWRITEBYTECODE each of the tests' processes would do that again.
test: .venv/dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q $(TESTS)

test-versions: test-oldest test-newest

# Every dependency at its lower bound.
test-oldest:
	$(UV) venv -q --clear --python $(OLDEST_PYTHON) .venv-oldest
	echo '$(OLDEST_TORCH)' | $(UV) pip compile -q --python .venv-oldest --resolution lowest-direct \
		--no-deps --extra scipy pyproject.toml - > .venv-oldest/bounds.txt
	$(UV) pip install -q --python .venv-oldest --compile-bytecode -c .venv-oldest/bounds.txt -e '.[dev]'
	.venv-oldest/bin/pytest -q $(TESTS)

test-newest:
	$(UV) venv -q --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install -q --python .venv-newest --compile-bytecode -e '.[dev]'
	.venv-newest/bin/pytest -q $(TESTS)

gpu-check: .venv/dev
	$(BIN)/python benchmarks/gpu_check.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/package
	$(BIN)/python docs/generate_rules.py

.venv/package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) '$(TORCH)'
	$(INSTALL) -e .
	$(COMPILE)
	touch $@

.venv/dev: .venv/package
	$(INSTALL) -e '.[dev]'
	$(COMPILE)
	touch $@
