PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt

.PHONY: demo serve test test-install test-modal bench-model lint lint-workflow docs constraints

demo: .venv/demo-ready
	cd examples/bin_packing && ../../$(BIN)/python main.py --evolve --proposer builtin --iterations 2000 --seed 2

# The demo, live on the page. Ctrl-C ends both.
serve: .venv/serve-ready
	cd examples/bin_packing && mkdir -p .evolve && { \
		trap 'kill $$run 2>/dev/null; wait' EXIT; trap : INT; \
		../../$(BIN)/python main.py --evolve --proposer builtin --iterations 5000 --quiet & run=$$!; \
		../../$(BIN)/evolve serve $(FLAGS); }

# A sandbox writes no bytecode, nor does any process under PYTHONDONTWRITEBYTECODE. Without the first line, each would
# compile Evolve and its libraries anew. It ignores errors, since some libraries ship files for other Pythons.
# The second line does the same for the tests and for pytest's plugins, which pytest compiles in its own way.
test: .venv/dev-ready
	-$(BIN)/python -m compileall -qq -j 0 -x /tests/ src .venv/lib
	-PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --collect-only > /dev/null
	$(BIN)/python -m pytest -q -n auto --dist worksteal

# Tries the wheel alone on the oldest and the newest Python, which uv finds or downloads, and then each extra alone.
test-install: .venv/dev-ready
	$(BIN)/python -m pytest -q .ci/test_install.py

# Runs the executor's contract suite on the real Modal, with your credentials and at your cost.
test-modal: .venv/dev-ready
	EVOLVE_TEST_REAL_MODAL=1 $(BIN)/python -m pytest -q tests/executor/modal/test_real.py

# Evolves two examples with a real model, with your key and at your cost. FLAGS are Evolve's.
bench-model: .venv/dev-ready
	$(BIN)/python benchmarks/model_search.py $(FLAGS)

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry src

# Builds the manual into build/site. A warning, such as a broken link, is an error.
docs: .venv/dev-ready
	$(BIN)/mkdocs build --strict

# Points the sample at this checkout, so that its inputs are checked against action.yml too. Needs actionlint.
lint-workflow:
	mkdir -p build/action/.git build/action/.github/workflows
	cp action.yml build/action
	sed 's|OWNER/evolve@COMMIT|./|' deploy/github-workflow.yml > build/action/.github/workflows/evolve.yml
	cd build/action && actionlint

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra examples --extra redis --extra ray --extra swerex --extra serve --extra mcp --extra otel --extra plans --extra github --group dev --universal --python-version 3.10 \
		--no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/serve-ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[serve]'
	touch $@

.venv/dev-ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[examples,redis,ray,swerex,serve,mcp,otel,plans,github]' --group dev
	touch $@
