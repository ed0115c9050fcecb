PYTHON ?= python3
BIN := .venv/bin
# Two processes of tests fill two cores, and idle BLAS threads would spin beside them.
# Many tests start Python again, which is quicker from cached bytecode.
PYTEST := OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n2 --dist loadfile \
	--no-loadscope-reorder

.PHONY: test quick wine lint wheel docs demo bench

test: .venv/.dev .venv/.docs
	$(MAKE) --jobs 2 lint wheel docs
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not slow"

wine:
	tests/wine.sh -n2 --dist loadfile -m "not slow"
	tests/wine.sh "tests/test_docs.py::test_page[README.md]"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: build/bare/.ready
	rm -rf dist
	build/bare/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	build/bare/bin/python -m pip install --quiet --no-deps --force-reinstall dist/*.whl
	build/bare/bin/python -I tests/wheel_check.py

# From nothing, since Sphinx repeats no warning about a page that it has already read.
docs: .venv/.docs
	rm -rf build/site docs/site/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site . build/site
	@echo "Open build/site/index.html"

demo: .venv/.base
	$(BIN)/python examples/digits.py

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ONLY)

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/.docs: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	touch $@

# An environment with no extras.
build/bare/.ready: pyproject.toml
	$(PYTHON) -m venv --clear build/bare
	build/bare/bin/python -m pip install --quiet .
	touch $@
