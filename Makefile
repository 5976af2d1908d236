PYTHON ?= python3
# The release that the figures in docs/ were measured on. Any torch>=2.11 works.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/package
	$(BIN)/stepdoctor run examples/cut_graph.py

test: .venv/dev
	$(BIN)/pytest -q -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/package
	$(BIN)/python docs/generate_rules.py

.venv/package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev: .venv/package
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
