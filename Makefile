PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint generated

demo: .venv/.installed
	$(BIN)/asctool demo

test: .venv/.installed-dev
	$(BIN)/python -m compileall -q asctool
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerate the command reference and the shell completions from the CLI definitions.
generated: .venv/.installed-dev
	$(BIN)/python docs/generate.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/.installed
