PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup serve test check lint requirements

setup: .venv/.installed

# Compiling bytecode now takes half a minute off the first start.
.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e .
	touch $@

serve: setup
	$(BIN)/paceline serve

test: setup
	$(BIN)/pytest

check: lint
	$(BIN)/pytest -m "not engine" --ignore tests/actors/engine

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Pins what pyproject.toml newly asks for, and keeps the other pins.
requirements:
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --no-header --no-annotate -o requirements.txt
