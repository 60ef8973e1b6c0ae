PYTHON ?= python3
BIN := .venv/bin
PARALLEL ?= --numprocesses 2 --dist loadgroup
# Quoted as a YAML list, so that the path may hold spaces or a colon.
DEMO_CORPUS := $(if $(CORPUS),--set 'corpus=["$(CORPUS)"]')

.PHONY: demo test test-fast test-slow test-cluster test-gpu lint format docs install

demo: .venv/.with-demo
	$(BIN)/keystitch run demo --out runs/demo $(DEMO_CORPUS)

test: .venv/.with-dev
	$(BIN)/pytest $(PARALLEL) -m "not slow"

test-slow: .venv/.with-dev
	$(BIN)/pytest -m slow --ignore tests/cluster

test-cluster: .venv/.with-dev
	$(BIN)/python tests/cluster/launch.py

test-gpu: .venv/.with-dev
	$(BIN)/python benchmarks/gpu.py

test-fast: .venv/.with-dev
	$(BIN)/pytest $(PARALLEL) -m "not engines and not hub and not slow"

# mypy and import-linter cannot follow setuptools' package-dir, so they read a folder of links that has its shape.
lint: .venv/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .cache/lint && mkdir -p .cache/lint/keystitch
	ln -s "$(CURDIR)"/keystitch/* "$(CURDIR)"/pipelines "$(CURDIR)"/training "$(CURDIR)"/inference .cache/lint/keystitch
	ln -s "$(CURDIR)"/benchmarks .cache/lint
	cd .cache/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy keystitch benchmarks
	cd .cache/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

format: .venv/.with-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/.with-dev
	$(BIN)/python docs/reference/generate.py

install: .venv/.with-dev .venv/.with-benchmarks

.venv/.with-%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "keystitch needs Python 3.11 or later. Name one with PYTHON=.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[$*]'
	touch $@
