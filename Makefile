PYTHON ?= python3
BIN := .venv/bin

CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)

.PHONY: setup serve test check lint tools generate requirements

setup: .venv/.installed

# Compiling bytecode now takes half a minute off the first start.
.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e .
	touch $@

serve: setup
	$(BIN)/paceline serve

test: setup tools
	$(BIN)/pytest

check: lint
	$(BIN)/pytest -m "not engine" --ignore tests/actors/engine

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The programs that tests/deploy runs. Where one cannot be installed, its tests skip and name it.
tools: .tools/conda/bin/helm .tools/debian/usr/bin/promtool

.tools/conda/bin/helm:
	-$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.tools/conda" --override-channels \
		--channel conda-forge etcd kubernetes-server kubernetes-helm

# conda-forge's Prometheus lacks promtool. Unpacking Debian's needs no root, and starts no service.
.tools/debian/usr/bin/promtool:
	mkdir -p .tools/debian
	-cd .tools/debian && for package in prometheus promtool; do \
		test -e usr/bin/$$package || { apt-get -qq download $$package && dpkg -x $${package}_*.deb .; }; \
	done

# The dashboards, the chart's schema, and its copy of the alert rules.
generate: setup
	$(BIN)/python -m deploy

# Pins what pyproject.toml newly asks for, and keeps the other pins.
requirements:
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --no-header --no-annotate -o requirements.txt
