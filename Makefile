PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BIOME := @biomejs/biome@2.6.13
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo lab test test-quick lint bench docs constraints

demo: $(VENV)/.demo
	$(BIN)/agsdk run notebooks/01-quickstart.ipynb

lab: $(VENV)/.demo
	$(BIN)/jupyter lab notebooks/01-quickstart.ipynb --ServerApp.root_dir=.

test: $(VENV)/.test
	$(PYTEST)

test-quick: $(VENV)/.test
	$(PYTEST) -m "not (kernel or browser or model or slow)"

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes $(BIOME) ci --indent-style=space --line-width=120 --error-on-warnings agsdk_notebook/*/*.js

# DATA is the directory of the public data sets, which docs/performance.md lists.
bench: $(VENV)/.test
	$(BIN)/python -m benchmarks --write $(if $(DATA),--data $(DATA))

docs: $(VENV)/.demo
	$(BIN)/python docs/magics.py

# Pin the newest versions that pyproject.toml allows, for every platform and every supported Python.
constraints:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group constraints --universal --python-version 3.11 \
		--upgrade --no-annotate --quiet --custom-compile-command "make constraints" --output-file constraints.txt

# One stamp per extra in pyproject.toml.
# The build backend is constrained by PIP_CONSTRAINT in older versions of pip, and by PIP_BUILD_CONSTRAINT in newer.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
