PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON_VERSIONS := 3.11 3.12 3.13 3.14

CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)

.PHONY: setup serve test test-kuberay check lint tools generate requirements check-requirements

setup: $(VENV)/.installed

# Compiling bytecode now takes half a minute off the first start.
$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e .
	touch $@

serve: setup
	$(BIN)/paceline serve

# Two processes, between which tests/conftest.py shares the tests out.
test: setup tools
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# The chart under KubeRay's own operator, which must be on PATH. See tests/README.md.
test-kuberay: setup tools .tools/node/bin/kube-proxy
	$(BIN)/pytest --exitfirst tests/kuberay

check: lint
	$(BIN)/pytest --numprocesses 2 -m "not engine" \
		--ignore tests/actors/engine --ignore tests/benchmarks/modelled_gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The programs that tests/deploy runs. Where one cannot be installed, its tests skip and name it.
tools: .tools/conda/bin/helm .tools/debian/usr/bin/promtool .tools/image-python/bin/python3

FROM_CONDA := $(CONDA) create --quiet --yes --override-channels --channel conda-forge --prefix

.tools/conda/bin/helm:
	-$(FROM_CONDA) "$(CURDIR)/.tools/conda" etcd kubernetes-server kubernetes-helm

.tools/node/bin/kube-proxy:
	-$(FROM_CONDA) "$(CURDIR)/.tools/node" kubernetes-node bubblewrap

# The Python of the image's base.
.tools/image-python/bin/python3:
	-$(FROM_CONDA) "$(CURDIR)/.tools/image-python" python=3.14

# conda-forge's Prometheus lacks promtool. Unpacking Debian's needs no root, and starts no service.
.tools/debian/usr/bin/promtool:
	mkdir -p .tools/debian
	-cd .tools/debian && for package in prometheus promtool; do \
		test -e usr/bin/$$package || { apt-get -qq download $$package && dpkg -x $${package}_*.deb .; }; \
	done

# The dashboards, the chart's schema, and its copy of the alert rules.
generate: setup
	$(BIN)/python -m deploy

RESOLVE := $(BIN)/uv pip compile --quiet pyproject.toml --all-extras --no-header --no-annotate

# Pins what pyproject.toml newly asks for, and keeps the other pins. One file serves every supported
# Python: where versions need different pins, each line has a marker.
requirements:
	$(RESOLVE) --universal --python-version $(firstword $(PYTHON_VERSIONS)) -o requirements.txt

# Fails if, under any supported Python, the pins conflict, lack a wheel or leave a package out.
check-requirements: setup
	@for version in $(PYTHON_VERSIONS); do \
		echo "Resolving requirements.txt for Python $$version"; \
		needed=$$($(RESOLVE) --python-version $$version --only-binary :all: -c requirements.txt) || exit 1; \
		pinned=$$($(BIN)/uv pip compile --quiet requirements.txt --no-deps --no-header --no-annotate \
			--python-version $$version) || exit 1; \
		if echo "$$needed" | grep -vxF "$$pinned"; then \
			echo "These are not pinned. Run make requirements."; exit 1; \
		fi; \
	done
